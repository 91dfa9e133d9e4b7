"""Resolve a run into its stages. This is the one place where a stage is given its inputs and its settings."""

from dataclasses import fields, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from winnow.data.sources.spec import Source
from winnow.evaluate.code.benchmarks import RELEASES, GenerationOptions
from winnow.evaluate.harness.options import TaskOptions
from winnow.evaluate.subjects import Subject, Variant
from winnow.model.resolved import Model
from winnow.prune.methods.catalog import find_method
from winnow.quantise.formats import GGUF
from winnow.run.config.settings import HARNESS_OPTIONS, Settings
from winnow.run.recipe import recipe
from winnow.run.resolve.run import Run
from winnow.run.resolve.task_files import task_folder
from winnow.run.resolve.variants import unchanged_variant
from winnow.stages.base.host import Host
from winnow.stages.base.stage import Stage
from winnow.stages.base.subject import ModelSource
from winnow.stages.base.variant import Step
from winnow.stages.fetch import FetchCompanions, FetchCompared, FetchRows, FetchWeights
from winnow.stages.fetch_gguf import FetchGguf
from winnow.stages.fetch_tasks import FetchHarnessData, TaskSets
from winnow.stages.fidelity import Fidelity, FidelityReference
from winnow.stages.generate import Generate
from winnow.stages.generate_rows import GenerateRows
from winnow.stages.gguf import ConvertGguf, Importance, QuantiseGguf
from winnow.stages.grade import Grade
from winnow.stages.harness import Harness
from winnow.stages.observe import ObserveSources
from winnow.stages.plan import PlanVariant
from winnow.stages.quantise import Quantise
from winnow.stages.refit import Refit
from winnow.stages.round_gguf import RoundGguf
from winnow.stages.sample import Calibration, DescribeSamples, SampleCalibration, SampleHeldout
from winnow.stages.sensitivity import Sensitivity
from winnow.stages.write import Checkpoint, WriteCheckpoint


class Graph:
    """A graph holds the stages of one run, in the order in which they feed each other."""

    def __init__(self, settings: Settings, run: Run, host: Host) -> None:
        self.settings, self.run, self.host = settings, run, host
        self.checks: list[Stage] = []  # the jobs that can refuse a user's input, for which the costly ones wait
        after_checks = {"checks": self.checks}

        self.tokenizer = FetchCompanions(host, run.model)
        self.weights = FetchWeights(host, run.model, waits_for={"companions": [self.tokenizer], **after_checks})
        self.harness_data = FetchHarnessData(
            host, run.harness, settings.lm_eval_folder, settings.lm_eval_metric, self._lacks_scores
        )

        # Sorted, so that the order of a spec changes nothing, not even rounding.
        self.samples = sorted(map(self._calibration_sample, run.sources), key=lambda sample: sample.key)
        self.named_samples = [sample for sample in self.samples if not sample.source.is_added]
        self.calibration = self._weighted(self.named_samples)
        self.heldout = [self._heldout(source, "heldout" if settings.heldout else None) for source in run.heldout]
        self.heldout += [self._heldout(source, "off_calibration") for source in run.off_calibration]
        self.checks += [self.harness_data] if run.harness else []
        self.checks += [sample for sample in (*self.samples, *self.heldout) if not sample.needs_weights]
        self._data_checks = self.checks.copy()
        # Only its download shows that a file on the Hub is cut short. A local one has been checked already.
        self.checks += [self._fetch_gguf(model) for model in run.compared.values() if model.gguf_files and model.commit]

        self.statistics = ObserveSources(
            host, self.weights, self.samples, settings.dtype, settings.probe_tokens, waits_for=after_checks
        )
        self.checkpoints = {variant: self._checkpoint(variant) for variant in run.variants}
        self.importance = self._published_importance()

        reference = FidelityReference(host, self.weights, self.heldout, settings.dtype)
        self.fidelities = [self._fidelity(subject, reference) for subject in run.subjects[1:] if run.heldout]
        self.answers = [self._answers(subject, name) for subject in run.scored_subjects for name in run.benchmarks]
        self.grades = [Grade(host, answers) for answers in self.answers]
        self.harnesses = [self._harness(subject) for subject in run.scored_subjects if run.harness]

    @cached_property
    def wanted(self) -> list[Stage]:
        """The jobs whose results the report shows. The others run because these need them."""
        samples = [*self.samples, *self.heldout]
        plans = dict.fromkeys(self.steps(variant)[0] for variant in self.run.variants if variant.steps)
        models = [self.model(subject) for subject in self.run.subjects[1:]]
        scores = [*self.answers, *(self.grades if self.run.can_grade else ()), *self.harnesses]
        matrices = [self.importance] if self.importance and len(self.run.budgets) > 1 else []
        return [*samples, DescribeSamples(self.host, samples), *plans, *models, *matrices, *self.fidelities, *scores]

    def steps(self, variant: Variant) -> list[Step]:
        """Return a pruned variant's plan, and what follows it."""
        host, settings, samples = self.host, self.settings, self._samples_of(variant)
        tokens, observed = self._weighted(samples), replace(self.statistics, tokens=samples)
        options = self._settings("source_weights", "protect", "multiple_of", "mtp", "merge_keep_router")
        options["waits_for"] = {"statistics": [self.statistics]}  # in place of `observed`: one job serves all methods
        plan = PlanVariant(host, variant.first_steps(1), self.weights, observed, tokens, **options)
        if "refit" not in variant.steps:
            return [plan]
        refitted = variant.first_steps(2)
        return [plan, Refit(host, refitted, self.weights, plan, tokens, settings.dtype, settings.refit_tokens)]

    def model(self, subject: Subject) -> ModelSource:
        """Return the stage whose output stands for a model's weights."""
        if subject.variant:
            return self.checkpoints[subject.variant]
        if subject.model.gguf_files:
            return self._fetch_gguf(subject.model)
        if subject.method == "compare":
            return FetchCompared(self.host, subject.model, waits_for={"checks": self.checks})
        return self.weights

    def _samples_of(self, variant: Variant) -> list[SampleCalibration]:
        """Return the samples of a pruned variant's plan and refit."""
        return self.samples if find_method(variant.method).reads_added_text else self.named_samples

    def _weighted(self, samples: list[SampleCalibration]) -> Calibration:
        named = {sample: self.settings.source_weights.get(sample.title, 1.0) for sample in self.named_samples}
        usual = fmean(filter(None, named.values()))  # for the added text, so that only the weights' ratios matter
        weights = {sample: named.get(sample, usual) for sample in samples}
        return Calibration({sample: weight for sample, weight in weights.items() if weight})

    def _fetch_gguf(self, model: Model) -> FetchGguf:
        return FetchGguf(self.host, model, self.tokenizer, waits_for={"checks": self._data_checks})

    def _calibration_sample(self, source: Source) -> SampleCalibration:
        chosen, folder = self.settings.decontaminate, task_folder(self.host.results)
        settled = source.decontaminate if chosen is None else RELEASES
        files = {name: folder / file for name, file in self.run.benchmarks.items() if name not in settled}
        scored = TaskSets() if chosen == [] else TaskSets(files, self.harness_data if self.run.harness else None)
        return SampleCalibration(
            **self._drawing(source, source.spec.count * self.settings.batch_size, is_heldout=False),
            decontaminate={name: folder / file for name, file in source.decontaminate.items()},
            scored_tasks=scored,
            lets_tasks_in=chosen == [],
            waits_for={"tasks": [scored.harness] if scored.harness else []},
        )

    def _heldout(self, source: Source, count_setting: str | None) -> SampleHeldout:
        sequences = source.spec.count * self.settings.batch_size
        if not count_setting:
            share_of_choice = self.settings.has_budget / len(self.run.heldout)
            sequences = SampleHeldout.default_sequences(sequences, self.settings.packing, share_of_choice)
        drawing = self._drawing(source, sequences, is_heldout=True)
        return SampleHeldout(**drawing, calibration=self.named_samples, count_setting=count_setting)

    def _drawing(self, source: Source, sequences: int, is_heldout: bool) -> dict[str, Any]:
        """Return the fields that both kinds of sample have."""
        host, settings, rows, generated = self.host, self.settings, None, None
        options = self._settings("seq_len", "packing", "seed")
        if source.is_added or (is_heldout and source.kind == "general"):  # each of their few rows is a sequence
            sequences, options["packing"] = source.spec.count, False
        if source.kind == "hub":
            rows = FetchRows(host, source, source.spec.count * settings.batch_size, settings.seq_len, settings.seed)
        if source.kind == "generated":
            draw = (source.content, sequences, is_heldout)
            generated = GenerateRows(host, self.weights, *draw, dtype=settings.dtype, **options)
        inputs = {"host": host, "source": source, "tokenizer": self.tokenizer, "rows": rows, "generated": generated}
        return inputs | options | {"sequences": sequences, "text_rows": settings.text_rows}

    def _checkpoint(self, variant: Variant) -> Checkpoint:
        host, settings, weights, plain = self.host, self.settings, self.weights, variant.unquantised
        if not variant.is_quantised:
            return self._unquantised(plain)
        source = self._unquantised(plain) if variant.steps else None
        tokens = self.calibration if variant.stored_as.reads_data else Calibration()
        described = recipe(settings, self.run.model, list(tokens))
        sensitivity = Sensitivity(host, weights, tokens, settings.dtype)

        if variant.stored_as.container is not GGUF:
            most_tokens = settings.refit_tokens if tokens else 0
            rounding = (tokens, most_tokens, settings.dtype, sensitivity if variant.stored_as.fills_budget else None)
            return Quantise(host, variant, weights, source, *rounding, recipe=described)
        if variant.stored_as.is_allocated(settings.quantiser):
            options = (tokens, settings.refit_tokens, settings.dtype, list(settings.tensor_types.items()))
            return RoundGguf(host, variant, weights, source, sensitivity, *options, recipe=described)
        converted = ConvertGguf(host, plain, weights, source)
        importance = Importance(host, plain, weights, source, tokens, settings.dtype) if tokens else None
        return QuantiseGguf(host, variant, weights, source, converted, importance, recipe=described)

    def _published_importance(self) -> Importance | None:
        """Return the original's importance matrix, if a checkpoint is made with it or the run is a GGUF ladder."""
        variant = unchanged_variant(self.run.model.layout, self.settings)
        matrix = Importance(self.host, variant, self.weights, None, self.calibration, self.settings.dtype)
        is_ladder = len(self.run.budgets) > 1 and self.settings.runtime in GGUF.runtimes
        is_used = any(isinstance(job, QuantiseGguf) and job.importance == matrix for job in self.checkpoints.values())
        return matrix if is_used or (is_ladder and self.checkpoints) else None

    def _unquantised(self, variant: Variant) -> WriteCheckpoint:
        is_for_vllm = any("vllm" in other.stored_as.container.runtimes for other in self.run.variants)
        described = recipe(self.settings, self.run.model, self._samples_of(variant))
        return WriteCheckpoint(self.host, variant, self.weights, self.steps(variant), is_for_vllm, recipe=described)

    def _fidelity(self, subject: Subject, reference: FidelityReference) -> Fidelity:
        fidelity = Fidelity(self.host, subject, self.model(subject), reference, self.heldout)
        return fidelity if fidelity.has_originals_head else replace(fidelity, waits_for={"original": [self.weights]})

    def _answers(self, subject: Subject, benchmark: str) -> Generate:
        return Generate(
            **self._scoring(subject),
            benchmark=benchmark,
            task_file=task_folder(self.host.results) / self.run.benchmarks[benchmark],
            options=GenerationOptions(**self._settings(*(option.name for option in fields(GenerationOptions)))),
            benchmarks=len(self.run.benchmarks),
        )

    def _harness(self, subject: Subject) -> Harness:
        given = self.settings.model_dump(include=set(HARNESS_OPTIONS), exclude_none=True)
        by_task = {name.removeprefix("lm_eval_"): values for name, values in given.items()}
        options = {task: TaskOptions.of(task, self.settings.thinking, **by_task) for task in self.run.harness}
        return Harness(**self._scoring(subject), tasks=self.harness_data, options=options)

    def _scoring(self, subject: Subject) -> dict[str, Any]:
        """Return the fields that the stages which score a model have."""
        return self._settings("limit", "dtype", "server_command") | {
            "host": self.host,
            "subject": subject,
            "model": self.model(subject),
            "original": self.run.model,
            "has_gguf_models": any(other.is_gguf for other in self.run.subjects),
            "waits_for": {"checks": self.checks, "original": [] if subject.in_engine else [self.weights]},
        }

    def _lacks_scores(self) -> bool:
        return any(harness.is_stale() for harness in self.harnesses)

    def _settings(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self.settings, name) for name in names}
