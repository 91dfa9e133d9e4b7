"""The sample stages write a token file for each calibration source and each held-out source, and describe them."""

import math
import os
from collections.abc import Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from winnow.data.files.paths import data_format
from winnow.data.sources.spec import Source
from winnow.errors import WinnowError
from winnow.progress import tell
from winnow.report.files import FEWEST_TO_CHOOSE_BY, SampleFiles
from winnow.stages.base.job import Job
from winnow.stages.base.resources import Hardware, Resources
from winnow.stages.base.stage import Stage, keys, where_set
from winnow.stages.fetch import FetchCompanions, FetchRows
from winnow.stages.fetch_tasks import TaskSets
from winnow.stages.generate_rows import GenerateRows
from winnow.store.files import read_record, read_records, read_tensor_record

if TYPE_CHECKING:
    from winnow.data.sources.corpus import Corpus
    from winnow.prune.methods.calibration import Weighted

# Raise it when some sources may give other tokens or labels. Stored token files are then drawn again and compared,
# where raising a stage's version would cost every user their observation.
SAMPLING_REVISION = 2

# Unless `heldout` is set, a source's held-out sequences are a share of its calibration sequences, up to a limit.
_FEWEST_HELDOUT = 4
_HELDOUT_SHARE, _MOST_HELDOUT = 1 / 8, 128
_ROWS_PER_SEQUENCE = 4  # without packing, this many times as many sequences hold about as many rows
_HARNESS_BYTES = 2e9  # for lm-eval, and the runs of words in its tasks


@dataclass(frozen=True, eq=False)
class Sampling(Stage):
    """What calibration and held-out samples have in common."""

    source: Source
    tokenizer: FetchCompanions
    rows: FetchRows | None  # of a Hub source
    generated: GenerateRows | None  # of `self-generated`
    sequences: int
    seq_len: int
    packing: bool
    seed: int
    text_rows: str

    @property
    def label(self) -> str:
        return self.source.short_name

    @property
    def title(self) -> str:
        return self.source.spec.label

    @property
    def most_tokens(self) -> int:
        return self.sequences * self.seq_len

    @property
    def needs_weights(self) -> bool:
        return self.generated is not None

    @property
    def files(self) -> SampleFiles:
        """What the report reads of it."""
        return SampleFiles(self.title, self.key, self.path, True, left_out=tuple(self.source.left_out))

    def data_files(self) -> set[Path]:
        return set(self.source.files)

    def stored_bytes(self) -> float:
        return 25 * self.most_tokens

    def resources(self, hardware: Hardware) -> Resources:
        return Resources(host_bytes=1e9 + 250 * self.most_tokens, minutes=self.most_tokens * 2e-6, cores=4)

    def make(self, job: Job) -> None:
        os.environ["RAYON_NUM_THREADS"] = str(job.threads)  # the tokenizer's
        self.draw(self.path)

    def draw(self, path: Path) -> None:
        """Write its token file to that path."""
        raise NotImplementedError

    def _decided_by(self, *own: object) -> list[object]:
        """Return the parts of a key. A source's name and path are not among them."""
        source, spec = self.source, self.source.spec
        formats = sorted({str(data_format(file)) for file in source.files})
        reading = (source.columns, formats, self.text_rows if "text" in formats else None)
        hub = (spec.repository, spec.subset, spec.split, source.max_download_gb) if source.kind == "hub" else None
        drawing = (self.sequences, self.seq_len, self.packing, self.seed)
        generated = where_set({"<generated": self.generated and [self.generated.key]})
        return [(source.kind, source.content, reading, hub), drawing, self.tokenizer.model.tokenizer, *own, *generated]

    def _draw(self, path: Path, count_setting: str | None, kept_out: TaskSets, used_rows: Set[str] | None) -> None:
        """Write the token file. `count_setting` is the key that gave the count; without one, fewer will do."""
        from winnow.data.chat.render import load_tokenizer
        from winnow.data.sampling.sample import Drawing, draw
        from winnow.data.sampling.token_file import padded_tokens, require_all, write_token_file

        model, spec = self.tokenizer.model, self.source.spec
        drawing = Drawing(self.sequences, self.seq_len, self.packing, self.seed, kept_out.overlap(), used_rows)
        corpus, warnings = self._corpus()
        tokenizer = load_tokenizer(model.folder(), model.trust_remote_code, model.chat_template)
        sample = draw(corpus, tokenizer, drawing)
        if count_setting:
            require_all(f"{count_setting}={spec}", sample, drawing)
        elif not sample.sequences:
            raise WinnowError(
                f"dataset={spec}: calibration uses every row, which leaves none to measure fidelity on. "
                "Lower the count, name other text in `heldout`, or set fidelity=false."
            )
        tokens = padded_tokens(spec.label, sample, tokenizer, self.seq_len, model.layout.vocabulary)
        write_token_file(path, tokens, sample, tokenizer, len(corpus), warnings + corpus.warnings, SAMPLING_REVISION)

    def _corpus(self) -> tuple["Corpus", list[str]]:
        """Return the source's rows, and warnings about how they were read."""
        from winnow.data.sources import general_text, stdlib
        from winnow.data.sources.corpus import Corpus, ListedRows, open_file

        source, warnings = self.source, []
        if source.kind == "stdlib":
            return Corpus([ListedRows(stdlib.NAME, list(stdlib.stdlib_rows()))]), []
        if source.kind == "general":
            listed = ListedRows(source.spec.name, general_text.general_rows(source.spec.name))
            return Corpus([listed], skips_faults=True), []  # such as a template that wants a system turn
        if self.generated:
            rows = [record["row"] for record in read_records(self.generated.path)]
            return Corpus([ListedRows(source.spec.name, rows)]), []
        files = [open_file(path, self.text_rows, source.columns) for path in source.files]
        if self.rows:
            fetched = read_record(self.rows.path)
            files = [open_file(self.rows.rows(fetched["is_whole"]).path)]
            files[0].name, files[0].unit = source.spec.label, "row"
            if not fetched["is_whole"]:
                warnings.append(
                    f"It is larger than max_download_gb={source.max_download_gb:g}, so it was sampled from runs of "
                    f"rows in {fetched['pooled_shards']} of its {fetched['shards']} shards, and not uniformly"
                )
        corpus = Corpus(files, source.columns, columns_optional=source.columns_optional, skips_faults=bool(self.rows))
        if lacked := ", ".join(sorted(corpus.lacked_columns)):
            warnings.append(f"Rows without the `columns` {lacked} were read by their shape")
        return corpus, warnings


@dataclass(frozen=True, eq=False)
class SampleCalibration(Sampling):
    """Draws one source's calibration tokens, leaving out rows that overlap a benchmark's tasks.

    Its key names the source's `decontaminate`, but not the tasks that it avoids because the run scores them. So scoring
    more redoes only a sample that holds such tasks, which `run/stored_tasks.py` renames.
    """

    decontaminate: dict[str, Path]  # the task files that the source names
    scored_tasks: TaskSets = field(compare=False)
    lets_tasks_in: bool = field(compare=False)  # as decontaminate=[] asks

    name = "sample_calibration"
    output = "tokens/{key}.safetensors"
    tag = "sample"

    @property
    def mode(self) -> str:
        """The reason for which its key may be replaced. Runs of the other mode keep their own."""
        return "with tasks" if self.lets_tasks_in else "without tasks"

    @cached_property
    def key(self) -> str:
        return self.host.renames.current(super().key, self.mode)

    def decided_by(self) -> list[object]:
        return self._decided_by({name: path.name for name, path in self.decontaminate.items()})

    def resources(self, hardware: Hardware) -> Resources:
        usual = super().resources(hardware)
        return replace(usual, host_bytes=usual.host_bytes + _HARNESS_BYTES * bool(self.scored_tasks.harness))

    def draw(self, path: Path) -> None:
        scored, count_setting = self.scored_tasks, None if self.source.is_added else "dataset"
        self._draw(path, count_setting, replace(scored, files=self.decontaminate | scored.files), None)


class Calibration(dict[SampleCalibration, float]):
    """The calibration samples that count, each with its source's weight."""

    @property
    def most_tokens(self) -> int:
        return sum(sample.most_tokens for sample in self)

    @property
    def seq_len(self) -> int:
        return max((sample.seq_len for sample in self), default=1)

    @property
    def seed(self) -> int:
        return max((sample.seed for sample in self), default=0)

    def load(self) -> list["Weighted"]:
        """Read the tokens, with how much each counts."""
        from winnow.prune.methods.calibration import load_weighted

        return load_weighted({sample.path: weight for sample, weight in self.items()})


@dataclass(frozen=True, eq=False)
class SampleHeldout(Sampling):
    """Draws the tokens that fidelity is measured on, from rows that calibration did not use."""

    calibration: list[SampleCalibration]
    count_setting: str | None  # the key that names this source and its count, unless it is held out by default

    name = "sample_heldout"
    output = "heldout/{key}.safetensors"
    version = 2
    tag = "heldout"

    @staticmethod
    def default_sequences(calibration_sequences: int, packing: bool, share_of_choice: float) -> int:
        """Return a source's count. `share_of_choice` is its part in choosing a budget's model, or 0 without one."""
        usual = (1 if packing else _ROWS_PER_SEQUENCE) * min(_HELDOUT_SHARE * calibration_sequences, _MOST_HELDOUT)
        return max(_FEWEST_HELDOUT, math.ceil(share_of_choice * FEWEST_TO_CHOOSE_BY), int(usual))

    @property
    def needs_weights(self) -> bool:
        return any(sample.generated for sample in (self, *self.calibration))

    @property
    def files(self) -> SampleFiles:
        return replace(super().files, is_calibration=False, is_off_calibration=self.count_setting == "off_calibration")

    def decided_by(self) -> list[object]:
        return self._decided_by(keys(self.calibration), bool(self.count_setting))

    def resources(self, hardware: Hardware) -> Resources:
        return Resources(host_bytes=super().resources(hardware).host_bytes)

    def draw(self, path: Path) -> None:
        used_rows = {row for sample in self.calibration for row in read_tensor_record(sample.path)["rows"]}
        self._draw(path, self.count_setting, TaskSets(), used_rows)


@dataclass(frozen=True, eq=False)
class DescribeSamples(Stage):
    """Writes `data.csv` and `data.md`. Its output marks which run they describe."""

    samples: list[Sampling]

    name = "describe_samples"
    output = "runs/{key}.described"
    version = 2
    tag = "report"
    is_result = False

    @property
    def label(self) -> str:
        return "data"

    def decided_by(self) -> list[object]:
        left_out = [text for sample in self.samples for text in sample.source.left_out]
        return [[(sample.key, sample.title) for sample in self.samples], *where_set({"left_out": left_out})]

    def is_stale(self) -> bool:
        return not all((self.host.results / name).exists() for name in ("data.csv", "data.md"))

    def make(self, job: Job) -> None:
        from winnow.report.data import write_data_tables

        self.remove_all_outputs()
        for warning in write_data_tables(self.host.results, [sample.files for sample in self.samples]):
            tell(f"Warning: {warning}")
        self.path.touch()
