"""The fingerprints that format version 1 gave its artifacts. Users' results are found by them, so they never change.

A new stage needs nothing here: its key derives from its description. When an older stage declares a new setting or
input, that joins its fingerprint too. Each recipe names those that it already covers, itself or through a key upstream.
"""

from collections.abc import Callable
from typing import Any

from winnow.data.paths import data_format
from winnow.evaluate.options import EVALPLUS_CAP
from winnow.stages.fetch import AllRows, FetchCompanions, FetchCompared, FetchRows, FetchWeights, PooledRows
from winnow.stages.fidelity import Fidelity, FidelityReference
from winnow.stages.generate import Generate
from winnow.stages.grade import Grade
from winnow.stages.harness import FetchHarnessData, Harness, TaskScores
from winnow.stages.observe import ObserveSources, Statistics
from winnow.stages.pipeline.artifact import Artifact
from winnow.stages.pipeline.keys import KeyRecipe
from winnow.stages.plan import PlanVariant
from winnow.stages.refit import Refit
from winnow.stages.report import History
from winnow.stages.sample import DescribeSamples, SampleCalibration, SampleHeldout, Sampling, all_samples
from winnow.stages.step import VariantStage, steps_of
from winnow.stages.subjects import model_source
from winnow.stages.write import WriteCheckpoint

RECIPES: dict[type[Artifact], KeyRecipe] = {}

Parts = Callable[[Any], list[object]]


def _recipe(*kinds: type[Artifact], tag: str, covers: str = "") -> Callable[[Parts], Parts]:
    def register(parts: Parts) -> Parts:
        RECIPES.update(dict.fromkeys(kinds, KeyRecipe(tag, frozenset(covers.split()), parts)))
        return parts

    return register


@_recipe(FetchCompanions, FetchWeights, tag="fetch")
def _original(stage: Artifact) -> list[object]:
    return [stage.run.model.weights, stage.run.model.companions]


@_recipe(FetchCompared, tag="fetch")
def _compared(stage: FetchCompared) -> list[object]:
    return [stage.model.weights, stage.model.companions]


@_recipe(AllRows, tag="fetch")
def _all_rows(rows: AllRows) -> list[object]:
    return [rows.source.spec.label, rows.source.content]


@_recipe(FetchRows, PooledRows, tag="fetch", covers="batch_size seq_len seed")
def _pooled_rows(rows: FetchRows | PooledRows) -> list[object]:
    settings, source = rows.settings, rows.source
    pool = (source.spec.count * settings.batch_size, settings.seq_len, settings.seed, source.max_download_gb)
    return [source.spec.label, source.content, pool]


@_recipe(FetchHarnessData, tag="fetch", covers="lm_eval_folder")
def _harness_data(stage: FetchHarnessData) -> list[object]:
    return [stage.run.harness]


_SAMPLING = "batch_size seq_len packing seed text_rows tokenizer rows"


def _draw(stage: Sampling, sequences: int | None) -> list[object]:
    settings, source, spec = stage.settings, stage.source, stage.source.spec
    formats = sorted({str(data_format(file)) for file in source.files})
    reading = (source.columns, formats, settings.text_rows if "text" in formats else None)
    hub = (spec.repository, spec.subset, spec.split, source.max_download_gb) if source.kind == "hub" else None
    drawing = (sequences, settings.seq_len, settings.packing, settings.seed)
    return [(source.kind, source.content, reading, hub), drawing, stage.run.model.tokenizer]


@_recipe(SampleCalibration, tag="sample", covers=f"{_SAMPLING} decontaminate")
def _calibration(stage: SampleCalibration) -> list[object]:
    return [*_draw(stage, stage.sequences), stage.source.decontaminate]


@_recipe(SampleHeldout, tag="heldout", covers=f"{_SAMPLING} heldout calibration")
def _heldout(stage: SampleHeldout) -> list[object]:
    return [*_draw(stage, stage.sequences), _keys(stage, "calibration"), bool(stage.count_setting)]


@_recipe(DescribeSamples, tag="report", covers="samples")
def _described(stage: DescribeSamples) -> list[object]:
    return [[(sample.key, sample.source.spec.label) for sample in all_samples(stage.pipeline)]]


_OBSERVING = "dtype probe_tokens seed seq_len weights tokens"


@_recipe(Statistics, tag="observe", covers=_OBSERVING)
def _statistics(statistics: Statistics) -> list[object]:
    settings = statistics.settings
    return [statistics.sample.key, statistics.run.model.weights, settings.dtype, settings.probe_tokens]


@_recipe(ObserveSources, tag="observe", covers=_OBSERVING)
def _observed(stage: ObserveSources) -> list[object]:
    return [[statistics.key for statistics in stage.side_outputs()]]


@_recipe(
    PlanVariant, tag="plan", covers=f"{_OBSERVING} statistics protect multiple_of mtp merge_keep_router source_weights"
)
def _plan(stage: PlanVariant) -> list[object]:
    return [*_keys(stage, "statistics"), stage.method_settings(), stage.unequal_weights()]


@_recipe(Refit, tag="refit", covers=f"{_OBSERVING} plan refit_tokens source_weights")
def _refit(stage: Refit) -> list[object]:
    return [stage.previous.key, stage.settings.refit_tokens]


@_recipe(WriteCheckpoint, tag="write", covers=f"{_OBSERVING} steps batch_size packing columns text_rows")
def _checkpoint(stage: WriteCheckpoint) -> list[object]:
    return [_last_step_key(stage), stage.run.model.companions]


@_recipe(FidelityReference, tag="reference", covers="dtype seq_len weights heldout")
def _reference(stage: FidelityReference) -> list[object]:
    return [stage.run.model.weights, stage.settings.dtype, sorted(_keys(stage, "heldout"))]


@_recipe(Fidelity, tag="fidelity", covers="seq_len model heldout reference")
def _fidelity(stage: Fidelity) -> list[object]:
    return [_scored_model(stage)[:2], *_keys(stage, "reference")]


_SCORING = "limit dtype server_command model"


@_recipe(Generate, tag="generate", covers=f"{_SCORING} prefill thinking max_new_tokens temperature top_p samples seed")
def _answers(stage: Generate) -> list[object]:
    settings, prefills = stage.settings, stage.options.prefills
    cap = settings.max_new_tokens or (EVALPLUS_CAP if prefills else None)
    parts = [*_scored_model(stage), stage.run.benchmarks[stage.benchmark], settings.limit, cap, settings.dtype]
    if not prefills:
        parts += [settings.thinking, settings.server_command]
    if settings.temperature:
        parts.append(stage.setting_values("temperature", "top_p", "samples", "seed"))
    return parts


@_recipe(Grade, tag="grade", covers="limit samples max_new_tokens answers")
def _grades(stage: Grade) -> list[object]:
    return [stage.answers.key]


@_recipe(TaskScores, tag="harness", covers=" ".join([_SCORING, *TaskScores.option_names]))
def _task_scores(scores: TaskScores) -> list[object]:
    settings = scores.settings
    scoring = (_scored_model(scores), settings.limit, settings.dtype, settings.server_command)
    return [scores.task, scores.run.harness[scores.task], scoring]


@_recipe(Harness, tag="harness", covers=_SCORING)
def _harness(stage: Harness) -> list[object]:
    return [{scores.task: scores.key for scores in stage.side_outputs()}]


@_recipe(History, tag="report", covers="results")
def _history(history: History) -> list[object]:
    implied = (Sampling, PlanVariant, Grade)  # by the keys of the others
    return [sorted(job.key for job in history.inputs()["results"] if not isinstance(job, implied))]


def _keys(artifact: Artifact, name: str) -> list[str]:
    return [item.key for item in artifact.inputs()[name]]


def _last_step_key(stage: VariantStage) -> str:
    return steps_of(stage.pipeline, stage.variant)[-1].key


def _scored_model(artifact: Fidelity | Generate | TaskScores) -> list[object]:
    model, variant = artifact.subject.model, artifact.subject.variant
    if variant and variant.is_quantised:
        return [model_source(artifact.pipeline, artifact.subject).key, model.tokenizer, model.generation]
    weights = steps_of(artifact.pipeline, variant)[-1].key if variant else model.weights
    return [weights, model.tokenizer, model.generation]
