"""plan: which experts stay, for one method and ratio."""

from winnow.checkpoint.plan import Plan
from winnow.methods.planner import plan_layer, plan_unobserved_layer
from winnow.models.weights import Weights
from winnow.observe.store import read_statistics
from winnow.pipeline.job import Job


def plan(job: Job) -> None:
    artifacts, settings = job.artifacts, job.artifacts.settings
    variant, weights = artifacts.variant(job.key), Weights(job.model_folder)
    layout = weights.layout
    observations = [artifacts.path("statistics", key) for key in artifacts.statistics.values()]
    layers = {
        index: plan_layer(variant.method, read_statistics(observations, index), layout.routing, variant.experts)
        for index in layout.moe_layers
    }
    mtp = variant.settings.get("mtp", "prune")
    mtp_layers = {
        index: plan_unobserved_layer(weights.experts(index), layout.routing, variant.experts)
        for index in (layout.mtp_layers if settings.mtp == "prune" else [])
    }
    Plan(experts=variant.experts, layers=layers, mtp=mtp, mtp_layers=mtp_layers).save(job.output)
