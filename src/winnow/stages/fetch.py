"""The fetch stages download models and rows. They run on the submitting host, and no later stage needs a network."""

from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path

from winnow.data.sources.hub import explaining_dataset
from winnow.data.sources.spec import Source
from winnow.model import hub
from winnow.model.resolved import Model, Original
from winnow.progress import terminal
from winnow.stages.base.job import Job, open_whole
from winnow.stages.base.stage import Artifact, Stage
from winnow.stages.base.subject import ModelSource
from winnow.store.checksums import record_checksums
from winnow.store.files import write_lines, write_record


@dataclass(frozen=True, eq=False)
class FetchModel(ModelSource):
    """What the stages that download a model into the Hub's cache have in common."""

    model: Model

    tag = "fetch"

    @property
    def label(self) -> str:
        return self.model.short_name

    @property
    def weights_key(self) -> str:
        return self.model.weights

    @property
    def folder(self) -> Path:
        return self.model.folder()

    def decided_by(self) -> list[object]:
        return [self.model.weights, self.model.companions]

    def is_stale(self) -> bool:
        return self.model.commit is not None and not hub.is_fetched(self.model.name, self.model.commit)

    def _fetch(self, companions: bool, weights: bool) -> dict[str, object]:
        """Download those of the model's files, and return its record."""
        name, commit = self.model.name, self.model.commit
        if commit and companions:
            hub.fetch_companions(name, commit)
        if commit and weights:
            with redirect_stderr(terminal()):  # the Hub's client draws the progress bar
                hub.fetch_weights(name, commit)
        return {"model": name, "commit": commit}


@dataclass(frozen=True, eq=False)
class FetchCompanions(FetchModel):
    """Downloads the original's files that hold no weights, such as its tokenizer."""

    model: Original

    name = "fetch_companions"
    output = "fetched/{key}.companions.json"

    def is_stale(self) -> bool:
        return FetchWeights(self.host, self.model).exists() and super().is_stale()

    def make(self, job: Job) -> None:
        write_record(self.path, self._fetch(companions=True, weights=False))


@dataclass(frozen=True, eq=False)
class FetchWeights(FetchModel):
    """Downloads the original's weights."""

    model: Original

    name = "fetch_weights"
    output = "fetched/{key}.weights.json"

    def make(self, job: Job) -> None:
        write_record(self.path, self._fetch(companions=False, weights=True))


@dataclass(frozen=True, eq=False)
class FetchCompared(FetchModel):
    """Downloads one of the models in `compare`, and records its size."""

    name = "fetch_compared"
    output = "fetched/{key}.compared.json"

    def make(self, job: Job) -> None:
        from winnow.model.checkpoint.damage import check_checkpoint

        record, stored = self._fetch(companions=True, weights=True), open_whole(self.model)
        check_checkpoint(self.folder)  # transformers or a server will read it, and neither looks for damage
        write_record(self.path, record | {"parameters": stored.parameters, "size_bytes": stored.size_bytes})


@dataclass(frozen=True, eq=False)
class Rows(Artifact):
    """Rows of a Hub source: all, which serve any draw, or a pool for one draw if it is larger than max_download_gb."""

    source: Source
    pool: tuple[int, int, int, float] | None  # the draw's sequences, seq_len and seed, and max_download_gb

    name = "rows"
    output = "fetched/{key}.rows.jsonl"
    tag = "fetch"

    @property
    def label(self) -> str:
        return self.source.short_name

    def decided_by(self) -> list[object]:
        return [self.source.spec.label, self.source.content, *([self.pool] if self.pool else [])]


@dataclass(frozen=True, eq=False)
class FetchRows(Stage):
    """Copies a Hub source's rows into the results folder, so that sampling needs no network and no `datasets`."""

    source: Source
    sequences: int
    seq_len: int
    seed: int

    name = "fetch_rows"
    output = "fetched/{key}.rows.json"
    tag = "fetch"

    @property
    def label(self) -> str:
        return self.source.short_name

    def decided_by(self) -> list[object]:
        return self.rows(is_whole=False).decided_by()

    def rows(self, is_whole: bool) -> Rows:
        pool = (self.sequences, self.seq_len, self.seed, self.source.max_download_gb)
        return Rows(self.host, self.source, None if is_whole else pool)

    def side_outputs(self) -> list[Rows]:
        return [self.rows(is_whole=True), self.rows(is_whole=False)]

    def is_stale(self) -> bool:
        return not any(rows.exists() for rows in self.side_outputs())

    def make(self, job: Job) -> None:
        from winnow.data.sources.hub_rows import HubSplit, pooled_lines

        spec, limit_gb = self.source.spec, self.source.max_download_gb
        with explaining_dataset(spec):
            split = HubSplit.find(spec, self.source.content)
            size_bytes = split.size_up_to(limit_gb * 1e9)
            pool = split.pool(self.seed, limit_gb * 1e9) if size_bytes is None else {}
            if not (rows := self.rows(is_whole=not pool)).exists():
                write_lines(rows.path, pooled_lines(pool, self.sequences, self.seq_len) if pool else split.all_lines())
                record_checksums(self.host.results, rows.path)
        source = {"source": spec.label, "commit": self.source.content, "size_bytes": size_bytes}
        shards = {"shards": len(split.files), "pooled_shards": len(pool)}
        write_record(self.path, {"is_whole": not pool, **shards, **source, "max_download_gb": limit_gb})
