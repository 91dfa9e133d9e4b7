"""The keys and paths of one run's artifacts."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from winnow.architecture.feasibility import kept_experts
from winnow.config import EVALPLUS_CAP
from winnow.data.paths import data_format
from winnow.methods.catalog import REFIT, find_method
from winnow.pipeline.keys import PATHS, new_key, shard_keys, split_key
from winnow.pipeline.subjects import Evaluation, Harness, Subject, Variant
from winnow.resolve.run import Model, Run, Source, results_folder
from winnow.resolve.task_files import task_folder


def _folder_name(model: Model) -> str:
    return Path(model.name).expanduser().resolve().name


def _short_name(source: Source) -> str:
    return Path(source.spec.label).stem if source.kind == "local" else source.spec.label


class Artifacts:
    def __init__(self, run: Run) -> None:
        self.run, self.settings = run, run.settings
        self.results = results_folder(run.settings)
        settings, model = run.settings, run.model
        self.model_name = _folder_name(model)
        self.model = new_key(self.model_name, "fetch", model.weights, model.companions)
        self.layout = new_key(self.model_name, "inspect", model.weights, settings.ratio, settings.multiple_of)

        # Sorted, so that the order of a spec changes nothing, not even rounding.
        self.tokens = dict(sorted((self._sample_key("sample", s, s.decontaminate), s) for s in run.sources))
        self.heldout = {
            self._sample_key("heldout", s, list(self.tokens), bool(settings.heldout)): s for s in run.heldout
        }
        observing = (model.weights, settings.dtype, settings.probe_tokens)
        self.statistics = {key: new_key(_short_name(s), "observe", key, *observing) for key, s in self.tokens.items()}
        self.manifest = new_key(self.model_name, "observe", list(self.statistics.values()))
        weights = {key: settings.source_weights.get(source.spec.label, 1.0) for key, source in self.tokens.items()}
        self.source_weights = {key: weight for key, weight in weights.items() if weight}  # by token key
        self.described = new_key("data", "report", [(key, s.spec.label) for key, s in self.sampled.items()])
        self.reference = new_key(f"{self.model_name}-original", "reference", *observing[:2], sorted(self.heldout))
        self.variants = [self._variant(method, ratio) for method in settings.method for ratio in settings.ratio]
        self.subjects = self._subjects()
        scored = self.subjects[0 if settings.baseline else 1 :]
        self.evaluations = [self._evaluation(subject, name) for subject in scored for name in run.benchmarks]
        self.harness_data = new_key("tasks", "fetch", run.harness)
        self.harnesses = [self._harness(subject) for subject in scored if run.harness]
        labels = [source.spec.label for source in run.heldout]
        shown = ([subject.name for subject in self.subjects], settings.ratio, labels)
        self.report = new_key("summary", "report", shown, run.notices, self._needed())
        self.history = new_key("run", "report", sorted(key for kind, key in self._needed() if kind != "grades"))

    def pattern(self, kind: str) -> str:
        """The path of a kind of artifact, with Snakemake's wildcard for the key."""
        return str(self.results / PATHS[kind])

    def path(self, kind: str, key: str) -> Path:
        return self.results / PATHS[kind].format(key=key)

    def paths(self, kind: str, keys: Iterable[str | None]) -> list[Path]:
        return [self.path(kind, key) for key in keys if key]

    def stored(self, kind: str) -> list[Path]:
        """Those of any run."""
        return list(self.results.glob(PATHS[kind].format(key="*")))

    def forget(self, kind: str) -> None:
        """Remove every run's mark that the tables describe it."""
        for marker in self.stored(kind):
            marker.unlink()

    def log(self, rule: str) -> str:
        return str(self.results / "logs" / rule / "{key}.log")

    def shards(self, kind: str, key: str) -> list[Path]:
        """The parts that the artifact `key` is joined from, if it is."""
        count = self.settings.shards
        return self.paths(kind, shard_keys(key, count) if count > 1 else [])

    def whole(self, output: Path) -> Path:
        """The artifact that a job's output stands for: its folder, if it has its own."""
        return output.parent if len(output.relative_to(self.results).parts) > 2 else output

    def everything(self) -> list[Path]:
        """Every file or folder that the run needs stored, on the way or at its end."""
        outputs = [self.path(*own) for own in self._needed() if own[0] != "described"] + self.samples()
        outputs += [self.path(kind, self.model) for kind in ("companions", "weights")]
        outputs += [*self.paths("statistics", self.statistics.values()), self.path("manifest", self.manifest)]
        outputs += [self.path("reference", self.reference)] if self.settings.fidelity else []
        for variant in self.variants:
            outputs += [self.path("plan", variant.plan), *self.paths("refit", [variant.refit])]
        for harness in self.harnesses:
            outputs += [*self.paths("harness", harness.scores.values()), self.path("harness_data", self.harness_data)]
        for source in (own for own in self.sampled.values() if own.kind == "hub"):
            outputs += [*self.fetched_rows(source), *(self.fetched_lines(source, own) for own in (True, False))]
        return list(dict.fromkeys(map(self.whole, outputs)))

    def fetched_rows(self, source: Source) -> list[Path]:
        return [self.path("rows", self.rows_key(source))] if source.kind == "hub" else []

    def task_file(self, name: str) -> Path:
        return task_folder(self.settings) / name

    def rows_key(self, source: Source) -> str:
        settings = self.settings
        pool = (source.spec.count * settings.batch_size, settings.seq_len, settings.seed, settings.max_download_gb)
        return new_key(_short_name(source), "fetch", source.spec.label, source.content, pool)

    def fetched_lines(self, source: Source, is_whole: bool) -> Path:
        """A Hub source's rows. All of them serve any draw; a pool serves one."""
        whole = new_key(_short_name(source), "fetch", source.spec.label, source.content)
        return self.path("rows", whole if is_whole else self.rows_key(source)).with_suffix(".jsonl")

    @property
    def sampled(self) -> dict[str, Source]:
        """By key, every source that the run draws from."""
        return self.tokens | (self.heldout if self.settings.fidelity else {})

    def sample_path(self, key: str) -> Path:
        return self.path("tokens" if key in self.tokens else "heldout", key)

    def variant(self, key: str) -> Variant:
        """The variant that a plan, refit, checkpoint or fidelity key belongs to."""
        return next(v for v in self.variants if key in (v.plan, v.refit, v.checkpoint, v.fidelity))

    def evaluation(self, key: str) -> Evaluation:
        return next(e for e in self.evaluations if split_key(key)[0] in (e.answers, e.grades))

    def harness(self, key: str) -> Harness:
        return next(harness for harness in self.harnesses if harness.key == key)

    def compared(self, key: str) -> Subject:
        return next(subject for subject in self.subjects if subject.source == ("compared", key))

    def early_checks(self) -> list[Path]:
        """What heavy jobs wait for, so that bad input is refused first."""
        return self.samples() + self.paths("harness_data", [self.harness_data] if self.run.harness else [])

    def report_inputs(self) -> list[Path]:
        plans = self.paths("plan", [variant.plan for variant in self.variants])
        return [*(self.path(kind, key) for kind, key in self._needed()), *self.samples(), *plans]

    def samples(self) -> list[Path]:
        return list(map(self.sample_path, self.sampled))

    def _needed(self) -> list[tuple[str, str]]:
        needed = [("described", self.described)]
        needed += [("checkpoint", variant.checkpoint) for variant in self.variants]
        needed += [("fidelity", variant.fidelity) for variant in self.variants if self.settings.fidelity]
        needed += [subject.source for subject in self.subjects if subject.method == "compare"]
        needed += [("harnessed", harness.key) for harness in self.harnesses]
        needed += [("answers", evaluation.answers) for evaluation in self.evaluations]
        return needed + [("grades", evaluation.grades) for evaluation in self.evaluations if self.run.can_grade]

    def _sample_key(self, stage: str, source: Source, *parts: object) -> str:
        settings, spec = self.settings, source.spec
        formats = sorted({str(data_format(file)) for file in source.files})
        reading = (source.columns, formats, settings.text_rows if "text" in formats else None)
        hub = (spec.repository, spec.subset, spec.split, settings.max_download_gb) if source.kind == "hub" else None
        rows = (source.kind, source.content, reading, hub)
        # The default held-out draw has a size of its own.
        sequences = spec.count * settings.batch_size if stage == "sample" or settings.heldout else None
        drawing = (sequences, settings.seq_len, settings.packing, settings.seed)
        return new_key(_short_name(source), stage, rows, drawing, self.run.model.tokenizer, *parts)

    def _variant(self, method: str, ratio: float) -> Variant:
        settings, model = self.settings, self.run.model
        groups = experts = kept_experts(model.layout, ratio, settings.multiple_of)
        planner = method.removesuffix(REFIT)
        deciding: dict[str, Any] = {"method": planner, "ratio": ratio, "protect": settings.protect}
        if settings.multiple_of > 1:
            deciding["multiple_of"] = settings.multiple_of
        if model.layout.has_mtp:
            deciding["mtp"] = settings.mtp
        if find_method(method).kind == "merge":
            deciding["merge_keep_router"] = settings.merge_keep_router
            experts = model.layout.experts if settings.merge_keep_router else groups
        weights = {} if list(self.source_weights.values()) == [1] * len(self.tokens) else self.source_weights
        plan = new_key(f"{self.model_name}-{planner}-{ratio}", "plan", self.manifest, deciding, weights)
        if weights:
            deciding["source_weights"] = settings.source_weights
        name, refit = f"{self.model_name}-{method}-{ratio}", None
        if method != planner:
            deciding |= {"method": method, "refit_tokens": settings.refit_tokens}
            refit = new_key(name, "refit", plan, settings.refit_tokens)
        checkpoint = new_key(name, "write", refit or plan, model.companions)
        fidelity = new_key(name, "fidelity", refit or plan, self.reference)
        return Variant(method, ratio, groups, experts, deciding, plan, refit, checkpoint, fidelity)

    def _subjects(self) -> list[Subject]:
        model, name = self.run.model, self.model_name
        subjects = [Subject("baseline", model.name, model, None, f"{name}-original", ("weights", self.model))]
        for own in self.variants:
            stem = f"{name}-{own.method}-{own.ratio}"
            subjects.append(Subject(own.method, model.name, model, own, stem, ("checkpoint", own.checkpoint)))
        for given, other in self.run.compared.items():
            key = new_key(_folder_name(other), "fetch", other.weights, other.companions)
            subjects.append(Subject("compare", given, other, None, _folder_name(other), ("compared", key)))
        return subjects

    def _evaluation(self, subject: Subject, benchmark: str) -> Evaluation:
        settings, name = self.settings, f"{subject.stem}-{benchmark}"
        cap = settings.max_new_tokens or (EVALPLUS_CAP if settings.prefills else None)
        asking: list[object] = [self.run.benchmarks[benchmark], settings.limit, cap, settings.dtype]
        # The usual way of asking adds nothing, so answers that were stored before these keys existed are found.
        if not settings.prefills:
            asking += [settings.thinking, settings.server_command]
        if settings.temperature:
            asking.append(settings.model_dump(include={"temperature", "top_p", "samples", "seed"}))
        answers = new_key(name, "generate", *subject.identity, *asking)
        return Evaluation(subject, benchmark, answers, new_key(name, "grade", answers))

    def _harness(self, subject: Subject) -> Harness:
        asking = (subject.identity, self.settings.limit, self.settings.dtype, self.settings.server_command)
        scores = {
            name: new_key(f"{subject.stem}-{name}", "harness", name, own, asking)
            for name, own in self.run.harness.items()
        }
        return Harness(subject, new_key(subject.stem, "harness", scores), scores)
