"""The fetch stages download models and rows. They run on the submitting host, and no later stage needs a network."""

from contextlib import redirect_stderr
from dataclasses import dataclass
from typing import Self

from winnow.data.source import Source
from winnow.model import hub
from winnow.model.resolved import Model
from winnow.progress import terminal
from winnow.stages.machine import open_any_model
from winnow.stages.pipeline.artifact import Artifact, Inputs, Stage
from winnow.stages.pipeline.graph import Pipeline
from winnow.stages.pipeline.job import Job
from winnow.store.checksums import record_checksums
from winnow.store.files import write_lines, write_record


@dataclass(frozen=True)
class FetchCompanions(Stage):
    """Downloads the original's files that hold no weights, such as its tokenizer."""

    name = "fetch_companions"
    output = "fetched/{key}.companions.json"

    def is_stale(self) -> bool:
        return FetchWeights(self.pipeline).is_stale()

    def make(self, job: Job) -> None:
        model = self.run.model
        if model.commit:
            hub.fetch_companions(model.name, model.commit)
        write_record(self.path, {"model": model.name, "commit": model.commit})


@dataclass(frozen=True)
class FetchWeights(Stage):
    """Downloads the original's weights into the Hub's cache."""

    name = "fetch_weights"
    output = "fetched/{key}.weights.json"

    def waits_for(self) -> Inputs:
        return {"companions": [FetchCompanions(self.pipeline)], "checks": self.pipeline.early_checks}

    def is_stale(self) -> bool:
        return self.exists() and _has_left_cache(self.run.model)

    def make(self, job: Job) -> None:
        model = self.run.model
        _fetch_weights(model)
        write_record(self.path, {"model": model.name, "commit": model.commit})


@dataclass(frozen=True)
class FetchCompared(Stage):
    """Downloads one of the models in `compare`, and records its size."""

    model: Model

    name = "fetch_compared"
    output = "fetched/{key}.compared.json"

    @classmethod
    def wanted(cls, pipeline: Pipeline) -> list[Self]:
        return [cls(pipeline, model) for model in pipeline.run.compared.values()]

    @property
    def label(self) -> str:
        return self.model.short_name

    def waits_for(self) -> Inputs:
        return {"checks": self.pipeline.early_checks}

    def is_stale(self) -> bool:
        return self.exists() and _has_left_cache(self.model)

    def make(self, job: Job) -> None:
        from winnow.model.checkpoint.damage import check_checkpoint

        model = self.model
        if model.commit:
            hub.fetch_companions(model.name, model.commit)
        _fetch_weights(model)
        stored = open_any_model(model.folder(), model.trust_remote_code)
        check_checkpoint(model.folder())  # transformers or a server will read it, and neither looks for damage
        sizes = {"parameters": stored.parameters, "size_bytes": stored.size_bytes}
        write_record(self.path, {"model": model.name, "commit": model.commit, **sizes})


@dataclass(frozen=True)
class AllRows(Artifact):
    """Every row of a Hub source. They serve any draw."""

    source: Source

    name = "all_rows"
    output = "fetched/{key}.rows.jsonl"

    @property
    def label(self) -> str:
        return self.source.short_name


@dataclass(frozen=True)
class PooledRows(AllRows):
    """Some rows of a Hub source that is larger than max_download_gb. They serve one draw."""

    name = "pooled_rows"
    setting_names = ("batch_size", "seq_len", "seed")


@dataclass(frozen=True)
class FetchRows(Stage):
    """Copies a Hub source's rows into the results folder, so that sampling needs no network and no `datasets`."""

    source: Source

    name = "fetch_rows"
    output = "fetched/{key}.rows.json"
    setting_names = PooledRows.setting_names

    @property
    def label(self) -> str:
        return self.source.short_name

    def rows(self, is_whole: bool) -> Artifact:
        return (AllRows if is_whole else PooledRows)(self.pipeline, self.source)

    def side_outputs(self) -> list[Artifact]:
        return [self.rows(is_whole=True), self.rows(is_whole=False)]

    def is_stale(self) -> bool:
        return not any(rows.exists() for rows in self.side_outputs())

    def make(self, job: Job) -> None:
        from winnow.data.hub_rows import HubSplit, pooled_lines

        settings, spec, limit_gb = self.settings, self.source.spec, self.source.max_download_gb
        with hub.explaining_dataset(spec):
            split = HubSplit.find(spec, self.source.content)
            size_bytes = split.size_up_to(limit_gb * 1e9)
            pool = split.pool(settings.seed, limit_gb * 1e9) if size_bytes is None else {}
            if not (rows := self.rows(is_whole=not pool)).exists():
                sequences = spec.count * settings.batch_size
                write_lines(rows.path, pooled_lines(pool, sequences, settings.seq_len) if pool else split.all_lines())
                record_checksums(self.pipeline.results, rows.path)
        source = {"source": spec.label, "commit": self.source.content, "size_bytes": size_bytes}
        shards = {"shards": len(split.files), "pooled_shards": len(pool)}
        write_record(self.path, {"is_whole": not pool, **shards, **source, "max_download_gb": limit_gb})


def _fetch_weights(model: Model) -> None:
    if model.commit:
        with redirect_stderr(terminal()):  # the Hub's client draws the progress bar
            hub.fetch_weights(model.name, model.commit)


def _has_left_cache(model: Model) -> bool:
    return model.commit is not None and not hub.is_fetched(model.name, model.commit)
