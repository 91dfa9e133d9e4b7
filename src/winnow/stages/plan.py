"""The plan stage decides which experts stay or merge, for one method and ratio."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal

from winnow.prune.memory import planning_needs
from winnow.prune.methods.catalog import Method, find_method
from winnow.stages.base.job import Job, open_weights
from winnow.stages.base.resources import Hardware, Resources, on_device
from winnow.stages.base.stage import where_set
from winnow.stages.base.variant import Step
from winnow.stages.observe import ObserveSources
from winnow.stages.sample import Calibration

if TYPE_CHECKING:
    from winnow.model.checkpoint.weights import Weights
    from winnow.prune.checkpoint.apply import PlannedExperts


@dataclass(frozen=True, eq=False)
class PlanVariant(Step):
    """Writes a plan, which a method shares with its +refit."""

    statistics: ObserveSources
    tokens: Calibration
    source_weights: dict[str, float]
    protect: Literal["none", "super", "outliers"]
    multiple_of: int
    mtp: Literal["prune", "drop"]
    merge_keep_router: bool

    name = "plan_variant"
    output = "plans/{key}/plan.json"
    tag = "plan"
    weighting_version = 3  # not the stage's version, so that the published methods' plans keep their keys

    @property
    def method(self) -> Method:
        return find_method(self.variant.method)

    def decided_by(self) -> list[object]:
        weighting = where_set({"method version": self.method.weights_answers and self.weighting_version})
        return [self.statistics.key, self._method_settings(), self._unequal_weights(), *weighting]

    def resources(self, hardware: Hardware) -> Resources:
        layout = self.layout
        if self.method.kind == "score" and not self.method.reroutes:  # the statistics are enough
            return Resources(host_bytes=layout.size_bytes / len(layout.moe_layers) if layout.mtp_layers else 0)
        tokens = sum(min(self.statistics.probe_tokens, sample.most_tokens) for sample in self.tokens)
        needs = planning_needs(layout, hardware.machine, probe_tokens=tokens)
        return on_device(
            hardware, needs, hardware.forward_minutes(layout, tokens * layout.experts / layout.routing.top_k)
        )

    def recorded_settings(self) -> dict[str, Any]:
        settings = self._method_settings()
        if self.method.reads_added_text:
            settings["add_general_text"] = any(sample.source.is_added for sample in self.tokens)
        return settings | ({"source_weights": self.source_weights} if self._unequal_weights() else {})

    def experts(self, original: "Weights") -> "PlannedExperts":
        from winnow.prune.checkpoint.apply import PlannedExperts

        return PlannedExperts.load(original, self.path)

    def make(self, job: Job) -> None:
        from winnow.engine.devices import free_device_bytes
        from winnow.engine.experts import all_outputs
        from winnow.model.tensors.files import write_tensors
        from winnow.prune.checkpoint.plan import ALIGNMENTS
        from winnow.prune.methods.calibration import weights_in_probe
        from winnow.prune.methods.evidence import ProbedLayer
        from winnow.prune.methods.planner import PlanOptions, plan_model
        from winnow.prune.observe.store import read_probe, read_routed, read_statistics

        observed, seed, in_probe = self.statistics, self.tokens.seed, None
        observations = {observed.of(sample).path: weight for sample, weight in self.tokens.items()}
        # Most methods need neither, and transformers takes longer to import than a score takes to compute.
        source = cache(lambda: open_weights(self.original))
        runner = cache(lambda: job.runner(source(), observed.dtype, self.tokens.seq_len, needs_float64=True))
        if self.method.weights_answers:
            in_probe = weights_in_probe(self.tokens.load(), observed.probe_tokens, seed)

        def probed(index: int) -> ProbedLayer:
            compute = runner().compute
            layer, probe = runner().build_layer(index), read_probe(observations, index)
            probe = (replace(probe, weight=in_probe.in_layer(index)) if in_probe else probe).to(compute.device)
            weights = source().architecture.weights_of(layer)
            free_bytes = free_device_bytes(compute.device, compute.memory_bytes)
            return ProbedLayer(probe, weights, partial(all_outputs, runner().experts_of(layer)), free_bytes)

        plan, alignments = plan_model(
            self.variant.method,
            self.variant.groups,
            self.layout,
            PlanOptions(self.protect, self.merge_keep_router, self.mtp, seed),
            statistics=partial(read_statistics, observations),
            routed=partial(read_routed, observations),
            probed=probed,
            source=source,
        )
        if alignments:
            write_tensors(self.path.with_name(ALIGNMENTS), {str(index): order for index, order in alignments.items()})
        plan.save(self.path)

    def _method_settings(self) -> dict[str, Any]:
        """Return the method, the ratio, and those of their options that apply to this model."""
        applying = {
            "protect": True,
            "multiple_of": self.multiple_of > 1,
            "mtp": self.layout.has_mtp,
            "merge_keep_router": self.method.kind == "merge",
        }
        options = {name: getattr(self, name) for name, applies in applying.items() if applies}
        return {"method": self.variant.method, "ratio": self.variant.ratio, **options}

    def _unequal_weights(self) -> dict[str, float]:
        """Return the sources' weights by the keys of their tokens, or nothing if every source counts once."""
        weights = {sample.key: weight for sample, weight in self.tokens.items()}
        return {} if list(weights.values()) == [1] * len(self.statistics.tokens) else weights
