"""plan: which experts stay or merge, for one method and ratio."""

from functools import cache, partial
from typing import TYPE_CHECKING

from winnow.checkpoint.plan import ALIGNMENTS, Plan
from winnow.methods.evidence import Evidence, ProbedLayer
from winnow.methods.planner import plan_layer, plan_unobserved_layer
from winnow.methods.protect import protected_experts
from winnow.models.experts import all_outputs
from winnow.observe.store import SourceFiles, read_probe, read_routed, read_statistics
from winnow.pipeline.job import Job
from winnow.progress import progress
from winnow.tensor_files import write_tensors

if TYPE_CHECKING:
    from winnow.models.runner import LayerRunner


def plan(job: Job) -> None:
    artifacts, settings = job.artifacts, job.artifacts.settings
    variant, layout = artifacts.variant(job.key), artifacts.run.model.layout
    weights = artifacts.source_weights.items()
    observations = {artifacts.path("statistics", artifacts.statistics[key]): weight for key, weight in weights}
    largest = {index: read_statistics(observations, index).max_activation for index in layout.moe_layers}
    protected = protected_experts(largest, layout.depth, settings.protect)

    @cache
    def runner() -> "LayerRunner":
        from winnow.stages.machine import runner_for  # transformers takes longer to import than a score to compute

        return runner_for(job, job.model_folder, needs_float64=True)

    layers, alignments = {}, {}
    with progress(f"plan {variant.method} {variant.ratio}", len(layout.moe_layers)) as bar:
        for index in layout.moe_layers:
            evidence = Evidence(
                read_statistics(observations, index),
                layout.routing,
                protected[index],
                (settings.seed, index),
                partial(lambda index: _probed_layer(runner(), observations, index), index),
            )
            own, orders = plan_layer(variant.method, evidence, variant.groups, not variant.is_smaller)
            layers[index] = own.model_copy(update={"routed": read_routed(observations, index)})
            if orders is not None:
                alignments[str(index)] = orders
            bar.update()
    mtp = variant.settings.get("mtp", "prune")
    mtp_layers = {
        index: plan_unobserved_layer(runner().weights, index, variant.experts)
        for index in (layout.mtp_layers if mtp == "prune" else [])
    }
    if alignments:
        write_tensors(job.output.with_name(ALIGNMENTS), alignments)
    Plan(experts=variant.experts, layers=layers, aligned=bool(alignments), mtp=mtp, mtp_layers=mtp_layers).save(
        job.output
    )


def _probed_layer(runner: "LayerRunner", observations: SourceFiles, index: int) -> ProbedLayer:
    layer = runner.build_layer(index)
    weights = runner.weights.architecture.weights_of(layer)
    probe = read_probe(observations, index).to(runner.compute.device)
    return ProbedLayer(probe, weights, partial(all_outputs, runner.experts_of(layer)))
