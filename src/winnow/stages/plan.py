"""plan: which experts stay or merge, for one method and ratio."""

from functools import cache, partial
from typing import TYPE_CHECKING

from winnow.checkpoint.plan import ALIGNMENTS
from winnow.methods.evidence import ProbedLayer
from winnow.methods.planner import PlanOptions, plan_model
from winnow.observe.store import read_probe, read_routed, read_statistics
from winnow.pipeline.job import Job
from winnow.runtime.experts import all_outputs
from winnow.tensors.files import write_tensors

if TYPE_CHECKING:
    from winnow.formats.weights import Weights
    from winnow.runtime.runner import LayerRunner


def plan(job: Job) -> None:
    artifacts, settings = job.artifacts, job.artifacts.settings
    variant, weights = artifacts.variant(job.key), artifacts.source_weights.items()
    observations = {artifacts.path("statistics", artifacts.statistics[key]): weight for key, weight in weights}

    @cache
    def runner() -> "LayerRunner":
        from winnow.stages.machine import runner_for  # transformers takes longer to import than a score to compute

        return runner_for(job, job.model_folder, needs_float64=True)

    @cache
    def source() -> "Weights":
        from winnow.stages.machine import weights_for

        return weights_for(job, job.model_folder)  # not the runner's, since this job may have been given no device

    def probed(index: int) -> ProbedLayer:
        layer, probe = runner().build_layer(index), read_probe(observations, index).to(runner().compute.device)
        return ProbedLayer(
            probe, runner().weights.architecture.weights_of(layer), partial(all_outputs, runner().experts_of(layer))
        )

    made, alignments = plan_model(
        variant.method,
        variant.groups,
        artifacts.run.model.layout,
        PlanOptions(settings.protect, settings.merge_keep_router, settings.mtp, settings.seed),
        statistics=partial(read_statistics, observations),
        routed=partial(read_routed, observations),
        probed=probed,
        source=source,
    )
    if alignments:
        write_tensors(job.output.with_name(ALIGNMENTS), {str(index): own for index, own in alignments.items()})
    made.save(job.output)
