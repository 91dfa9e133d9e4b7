"""The sample stages write a token file for each calibration source and each held-out source, and describe them."""

import os
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from winnow.data.source import Source
from winnow.errors import WinnowError
from winnow.evaluate.benchmarks import RELEASES
from winnow.progress import tell
from winnow.report.files import SampleFiles
from winnow.stages.fetch import FetchCompanions, FetchRows, FetchWeights
from winnow.stages.generate_rows import GenerateRows
from winnow.stages.pipeline.artifact import Artifact, Inputs, Stage
from winnow.stages.pipeline.graph import Pipeline
from winnow.stages.pipeline.job import Job
from winnow.stages.pipeline.resources import Hardware, Resources
from winnow.stages.scored_tasks import TaskSets
from winnow.store.files import read_record, read_records, read_tensor_record
from winnow.store.kept_out import KeptOut
from winnow.store.sample_keys import SAMPLING_REVISION, SampleKeys

if TYPE_CHECKING:
    from winnow.data.corpus import Corpus
    from winnow.prune.methods.calibration import Weighted

# Unless `heldout` is set, a source's held-out sequences are a share of its calibration sequences, up to a limit.
_FEWEST_HELDOUT = 4
_HELDOUT_SHARE, _MOST_HELDOUT = 1 / 8, 128
_ROWS_PER_SEQUENCE = 4  # without packing, this many times as many sequences hold about as many rows
_HARNESS_BYTES = 2e9  # for lm-eval, and the runs of words in its tasks


@dataclass(frozen=True)
class Sampling(Stage):
    """What calibration and held-out samples have in common."""

    source: Source

    setting_names: ClassVar[tuple[str, ...]] = ("batch_size", "seq_len", "packing", "seed", "text_rows")

    @classmethod
    def early_checks(cls, pipeline: Pipeline) -> list[Self]:
        weights = FetchWeights(pipeline)  # their download waits for the checks, so none of those can need them
        return [sample for sample in cls.wanted(pipeline) if not sample.depends_on(weights)]

    @property
    def label(self) -> str:
        return self.source.short_name

    @property
    def title(self) -> str:
        return self.source.spec.label

    @property
    def sequences(self) -> int:
        return self.source.spec.count * self.settings.batch_size

    @property
    def most_tokens(self) -> int:
        return self.sequences * self.settings.seq_len

    def inputs(self) -> Inputs:
        rows = [FetchRows(self.pipeline, self.source)] if self.source.kind == "hub" else []
        generated = [self._generated] if self.source.kind == "generated" else []
        return {"tokenizer": [FetchCompanions(self.pipeline)], "rows": rows, "generated": generated}

    @property
    def _generated(self) -> GenerateRows:
        return GenerateRows(self.pipeline, self.source.content, self.sequences, isinstance(self, SampleHeldout))

    def input_files(self) -> set[Path]:
        return super().input_files() | set(self.source.files)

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

    def _new_key(self) -> str:
        return SampleKeys(self.pipeline.results).current(super()._new_key())

    def _draw(self, path: Path, count_setting: str | None, kept_out: TaskSets, used_rows: Set[str] | None) -> None:
        """Write the token file. `count_setting` is the key that gave the count; without one, fewer will do."""
        from winnow.data.render import load_tokenizer
        from winnow.data.sample import Drawing, draw
        from winnow.data.token_file import padded_tokens, require_all, write_token_file

        settings, model, spec = self.settings, self.run.model, self.source.spec
        overlap = kept_out.overlap()
        drawing = Drawing(self.sequences, settings.seq_len, settings.packing, settings.seed, overlap, used_rows)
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
        tokens = padded_tokens(spec.label, sample, tokenizer, settings.seq_len, model.layout.vocabulary)
        write_token_file(path, tokens, sample, tokenizer, len(corpus), warnings + corpus.warnings, SAMPLING_REVISION)

    def _corpus(self) -> tuple["Corpus", list[str]]:
        """Return the source's rows, and warnings about how they were read."""
        from winnow.data import stdlib
        from winnow.data.corpus import Corpus, ListedRows, open_file

        source, warnings = self.source, []
        if source.kind == "stdlib":
            return Corpus([ListedRows(stdlib.NAME, list(stdlib.stdlib_rows()))]), []
        if source.kind == "generated":
            rows = [record["row"] for record in read_records(self._generated.path)]
            return Corpus([ListedRows(source.spec.name, rows)]), []
        files = [open_file(path, self.settings.text_rows, source.columns) for path in source.files]
        if source.kind == "hub":
            fetch = FetchRows(self.pipeline, source)
            fetched = read_record(fetch.path)
            files = [open_file(fetch.rows(fetched["is_whole"]).path)]
            files[0].name, files[0].unit = source.spec.label, "row"
            if not fetched["is_whole"]:
                warnings.append(
                    f"It is larger than max_download_gb={source.max_download_gb:g}, so it was sampled from runs of "
                    f"rows in {fetched['pooled_shards']} of its {fetched['shards']} shards, and not uniformly"
                )
        is_hub = source.kind == "hub"
        corpus = Corpus(files, source.columns, columns_optional=source.columns_optional, skips_faults=is_hub)
        if lacked := ", ".join(sorted(corpus.lacked_columns)):
            warnings.append(f"Rows without the `columns` {lacked} were read by their shape")
        return corpus, warnings


@dataclass(frozen=True)
class SampleCalibration(Sampling):
    """Draws one source's calibration tokens, leaving out rows that overlap a benchmark's tasks."""

    name = "sample_calibration"
    output = "tokens/{key}.safetensors"
    setting_names = (*Sampling.setting_names, "decontaminate")

    @classmethod
    def wanted(cls, pipeline: Pipeline) -> list[Self]:
        # Sorted, so that the order of a spec changes nothing, not even rounding.
        return sorted((cls(pipeline, source) for source in pipeline.run.sources), key=lambda sample: sample.key)

    @property
    def scored_tasks(self) -> TaskSets:
        """The tasks that it avoids because the run scores them. Its key does not name them."""
        chosen, run = self.settings.decontaminate, self.run
        if chosen == []:
            return TaskSets(self.pipeline, {}, {})
        settled = self.source.decontaminate if chosen is None else RELEASES
        files = {name: file for name, file in run.benchmarks.items() if name not in settled}
        return TaskSets(self.pipeline, files, run.harness)

    def kept_out(self) -> KeptOut:
        return KeptOut(self.pipeline.results, keeps_tasks_out=self.settings.decontaminate != [])

    def waits_for(self) -> Inputs:
        return {"tasks": self.scored_tasks.fetches()}

    def resources(self, hardware: Hardware) -> Resources:
        usual = super().resources(hardware)
        return replace(usual, host_bytes=usual.host_bytes + _HARNESS_BYTES * bool(self.scored_tasks.harness))

    def draw(self, path: Path) -> None:
        scored = self.scored_tasks
        self._draw(path, "dataset", replace(scored, files=self.source.decontaminate | scored.files), None)

    def _new_key(self) -> str:
        key, kept_out = super()._new_key(), self.kept_out()
        while later := kept_out.successor(key):
            key = SampleKeys(self.pipeline.results).current(later)
        return key


@dataclass(frozen=True)
class SampleHeldout(Sampling):
    """Draws the tokens that fidelity is measured on, from rows that calibration did not use."""

    name = "sample_heldout"
    output = "heldout/{key}.safetensors"
    version = 2
    setting_names = (*Sampling.setting_names, "heldout")

    @classmethod
    def wanted(cls, pipeline: Pipeline) -> list[Self]:
        return [cls(pipeline, source) for source in (*pipeline.run.heldout, *pipeline.run.off_calibration)]

    @property
    def is_off_calibration(self) -> bool:
        return self.source in self.run.off_calibration

    @property
    def count_setting(self) -> str | None:
        """The key that names this source and its count, unless it is held out by default."""
        return "off_calibration" if self.is_off_calibration else "heldout" if self.settings.heldout else None

    @property
    def sequences(self) -> int:
        if self.count_setting:
            return super().sequences
        scale = 1 if self.settings.packing else _ROWS_PER_SEQUENCE
        return max(_FEWEST_HELDOUT, int(scale * min(_HELDOUT_SHARE * super().sequences, _MOST_HELDOUT)))

    def inputs(self) -> Inputs:
        return super().inputs() | {"calibration": SampleCalibration.wanted(self.pipeline)}

    def resources(self, hardware: Hardware) -> Resources:
        return Resources(host_bytes=super().resources(hardware).host_bytes)

    def draw(self, path: Path) -> None:
        used_rows = {row for sample in self.inputs()["calibration"] for row in read_tensor_record(sample.path)["rows"]}
        self._draw(path, self.count_setting, TaskSets(self.pipeline, {}, {}), used_rows)


@dataclass(frozen=True)
class DescribeSamples(Stage):
    """Writes `data.csv` and `data.md`. Its output marks which run they describe."""

    name = "describe_samples"
    output = "runs/{key}.described"
    version = 2
    is_result = False

    @classmethod
    def wanted(cls, pipeline: Pipeline) -> list[Self]:
        return [cls(pipeline)]

    @property
    def label(self) -> str:
        return "data"

    def inputs(self) -> Inputs:
        return {"samples": all_samples(self.pipeline)}

    def facts(self) -> dict[str, object]:
        left_out = [text for sample in all_samples(self.pipeline) for text in sample.source.left_out]
        return {"left_out": left_out} if left_out else {}

    def is_stale(self) -> bool:
        return not all((self.pipeline.results / name).exists() for name in ("data.csv", "data.md"))

    def make(self, job: Job) -> None:
        from winnow.report.data import write_data_tables

        self.remove_all_outputs()
        for warning in write_data_tables(self.pipeline.results, sample_files(self.pipeline)):
            tell(f"Warning: {warning}")
        self.path.touch()


def all_samples(pipeline: Pipeline) -> list[Sampling]:
    return [*SampleCalibration.wanted(pipeline), *SampleHeldout.wanted(pipeline)]


def sample_files(pipeline: Pipeline) -> list[SampleFiles]:
    return [
        SampleFiles(
            sample.source.spec.label,
            sample.key,
            sample.path,
            is_calibration=isinstance(sample, SampleCalibration),
            is_off_calibration=isinstance(sample, SampleHeldout) and sample.is_off_calibration,
            left_out=tuple(sample.source.left_out),
        )
        for sample in all_samples(pipeline)
    ]


def weighted_samples(reader: Artifact) -> dict[SampleCalibration, float]:
    """Return the calibration samples that count, with their weights. `reader` must declare `source_weights`."""
    weights = reader.settings.source_weights
    samples = SampleCalibration.wanted(reader.pipeline)
    return {sample: weight for sample in samples if (weight := weights.get(sample.source.spec.label, 1.0))}


def load_samples(samples: Mapping[SampleCalibration, float]) -> list["Weighted"]:
    """Read the tokens of `weighted_samples`, with how much each token counts."""
    from winnow.prune.methods.calibration import load_weighted

    return load_weighted({sample.path: weight for sample, weight in samples.items()})
