"""plan: which experts stay or merge, for one method and ratio."""

from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from winnow.checkpoint.plan import ALIGNMENTS, Plan
from winnow.methods.evidence import Evidence, ProbedLayer
from winnow.methods.planner import plan_layer, plan_unobserved_layer
from winnow.methods.protect import protected_experts
from winnow.models.experts import all_outputs
from winnow.models.weights import Weights
from winnow.observe.store import read_probe, read_statistics
from winnow.pipeline.job import Job
from winnow.progress import progress
from winnow.tensor_files import write_tensors

if TYPE_CHECKING:
    from winnow.models.runner import LayerRunner


def plan(job: Job) -> None:
    artifacts, settings = job.artifacts, job.artifacts.settings
    variant, weights = artifacts.variant(job.key), Weights(job.model_folder)
    layout = weights.layout
    observations = [artifacts.path("statistics", key) for key in artifacts.statistics.values()]
    statistics = {index: read_statistics(observations, index) for index in layout.moe_layers}
    largest = {index: layer.max_activation for index, layer in statistics.items()}
    protected = protected_experts(largest, weights.config["num_hidden_layers"], settings.protect)

    @cache
    def runner() -> "LayerRunner":
        from winnow.stages.machine import runner_for  # transformers takes longer to import than a score to compute

        return runner_for(job, job.model_folder)

    layers, alignments = {}, {}
    with progress(f"plan {variant.method} {variant.ratio}", len(statistics)) as bar:
        for index in layout.moe_layers:
            evidence = Evidence(
                statistics[index],
                layout.routing,
                protected[index],
                (settings.seed, index),
                partial(lambda index: _probed_layer(runner(), observations, index), index),
            )
            layers[index], orders = plan_layer(variant.method, evidence, variant.groups, not variant.is_smaller)
            if orders is not None:
                alignments[str(index)] = orders
            bar.update()
    mtp = variant.settings.get("mtp", "prune")
    mtp_layers = {
        index: plan_unobserved_layer(weights.experts(index), layout.routing, variant.experts)
        for index in (layout.mtp_layers if mtp == "prune" else [])
    }
    if alignments:
        write_tensors(job.output.with_name(ALIGNMENTS), alignments)
    Plan(experts=variant.experts, layers=layers, aligned=bool(alignments), mtp=mtp, mtp_layers=mtp_layers).save(
        job.output
    )


def _probed_layer(runner: "LayerRunner", observations: list[Path], index: int) -> ProbedLayer:
    layer = runner.build_layer(index)
    state = layer.state_dict()
    weights = {role: state[tensor.loaded] for role, tensor in runner.weights.layout.family.tensors.items()}
    probe = read_probe(observations, index).to(runner.compute.device)
    return ProbedLayer(probe, weights, partial(all_outputs, runner.experts_of(layer)))
