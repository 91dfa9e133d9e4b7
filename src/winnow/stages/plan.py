"""The plan stage decides which experts stay or merge, for one method and ratio."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Self

from winnow.engine.memory import planning_needs
from winnow.prune.methods.catalog import find_method
from winnow.stages.fetch import FetchWeights
from winnow.stages.machine import open_weights, runner_for
from winnow.stages.observe import ObserveSources, Statistics
from winnow.stages.pipeline.artifact import Inputs
from winnow.stages.pipeline.graph import Pipeline
from winnow.stages.pipeline.job import Job
from winnow.stages.pipeline.resources import Hardware, Resources, forward_minutes, on_device
from winnow.stages.sample import load_samples, weighted_samples
from winnow.stages.step import Step

if TYPE_CHECKING:
    from winnow.model.checkpoint.weights import Weights
    from winnow.prune.checkpoint.apply import PlannedExperts
    from winnow.prune.methods.calibration import ProbeWeights


@dataclass(frozen=True)
class PlanVariant(Step):
    """Writes a plan, which a method shares with its +refit."""

    name = "plan_variant"
    step = "plan"
    output = "plans/{key}/plan.json"
    weighting_version = 3  # not the stage's version, so that the published methods' plans keep their keys
    setting_names = (
        *("protect", "multiple_of", "mtp", "merge_keep_router", "source_weights"),
        *("dtype", "probe_tokens", "seed", "seq_len"),
    )

    @classmethod
    def wanted(cls, pipeline: Pipeline) -> list[Self]:
        planned = (variant.first_steps(1) for variant in pipeline.run.variants if variant.steps)
        return [cls(pipeline, variant) for variant in dict.fromkeys(planned)]

    def inputs(self) -> Inputs:
        return {"weights": [FetchWeights(self.pipeline)], "statistics": [ObserveSources(self.pipeline)]}

    def facts(self) -> dict[str, object]:
        return {"method version": self.weighting_version} if find_method(self.variant.method).weights_answers else {}

    def resources(self, hardware: Hardware) -> Resources:
        layout, method = self.run.model.layout, find_method(self.variant.method)
        if method.kind == "score" and not method.reroutes:  # the statistics are enough
            return Resources(host_bytes=layout.size_bytes / len(layout.moe_layers) if layout.mtp_layers else 0)
        tokens = sum(min(self.settings.probe_tokens, sample.most_tokens) for sample in weighted_samples(self))
        needs = planning_needs(layout, hardware.machine, probe_tokens=tokens)
        return on_device(hardware, needs, forward_minutes(layout, tokens * layout.experts / layout.routing.top_k))

    def method_settings(self) -> dict[str, Any]:
        """Return the method, the ratio, and those of their options that apply to this model."""
        settings = self.settings
        applying = {
            "protect": True,
            "multiple_of": settings.multiple_of > 1,
            "mtp": self.run.model.layout.has_mtp,
            "merge_keep_router": find_method(self.variant.method).kind == "merge",
        }
        options = self.setting_values(*(name for name, applies in applying.items() if applies))
        return {"method": self.variant.method, "ratio": self.variant.ratio, **options}

    def unequal_weights(self) -> dict[str, float]:
        """Return the sources' weights by the keys of their tokens, or nothing if every source counts once."""
        weights = {sample.key: weight for sample, weight in weighted_samples(self).items()}
        return {} if list(weights.values()) == [1] * len(self.run.sources) else weights

    def recorded_settings(self) -> dict[str, Any]:
        return self.method_settings() | (self.setting_values("source_weights") if self.unequal_weights() else {})

    def experts(self, original: "Weights") -> "PlannedExperts":
        from winnow.prune.checkpoint.apply import PlannedExperts

        return PlannedExperts.load(original, self.path)

    def make(self, job: Job) -> None:
        from winnow.engine.device_memory import free_device_bytes
        from winnow.engine.experts import all_outputs
        from winnow.model.tensors.files import write_tensors
        from winnow.prune.checkpoint.plan import ALIGNMENTS
        from winnow.prune.methods.evidence import ProbedLayer
        from winnow.prune.methods.planner import PlanOptions, plan_model
        from winnow.prune.observe.store import read_probe, read_routed, read_statistics

        settings, model = self.settings, self.run.model
        weighted = weighted_samples(self).items()
        observations = {Statistics(self.pipeline, sample).path: weight for sample, weight in weighted}
        # Most methods need neither, and transformers takes longer to import than a score takes to compute.
        runner = cache(lambda: runner_for(self, job, settings.dtype, needs_float64=True))
        source = cache(lambda: open_weights(model.folder(), model.trust_remote_code))  # needs no device
        in_probe = self._weights_in_probe() if find_method(self.variant.method).weights_answers else None

        def probed(index: int) -> ProbedLayer:
            compute = runner().compute
            layer, probe = runner().build_layer(index), read_probe(observations, index)
            probe = (replace(probe, weight=in_probe.in_layer(index)) if in_probe else probe).to(compute.device)
            weights = runner().weights.architecture.weights_of(layer)
            free_bytes = free_device_bytes(compute.device, compute.memory_bytes)
            return ProbedLayer(probe, weights, partial(all_outputs, runner().experts_of(layer)), free_bytes)

        plan, alignments = plan_model(
            self.variant.method,
            self.variant.groups,
            model.layout,
            PlanOptions(settings.protect, settings.merge_keep_router, settings.mtp, settings.seed),
            statistics=partial(read_statistics, observations),
            routed=partial(read_routed, observations),
            probed=probed,
            source=source,
        )
        if alignments:
            write_tensors(self.path.with_name(ALIGNMENTS), {str(index): order for index, order in alignments.items()})
        plan.save(self.path)

    def _weights_in_probe(self) -> "ProbeWeights":
        from winnow.prune.methods.calibration import weights_in_probe

        return weights_in_probe(load_samples(weighted_samples(self)), self.settings.probe_tokens, self.settings.seed)
