"""The inspect stage shows the model's experts, what each ratio leaves, and what each stage will need."""

from dataclasses import dataclass
from typing import Self

from winnow.stages.pipeline.artifact import Stage
from winnow.stages.pipeline.forecast import models_table, needs_table, run_warnings
from winnow.stages.pipeline.graph import Pipeline
from winnow.stages.pipeline.job import Job
from winnow.store.files import write_text


@dataclass(frozen=True)
class DescribeLayout(Stage):
    """Prints the layout. The model and the ratios were already checked when the workflow was parsed."""

    name = "describe_layout"
    output = "layouts/{key}.txt"
    is_result = False

    @classmethod
    def wanted(cls, pipeline: Pipeline) -> list[Self]:
        return [cls(pipeline)]

    def facts(self) -> dict[str, object]:
        return {"weights": self.run.model.weights}

    def is_stale(self) -> bool:
        return True  # it is asked for to be read, and the hardware may have changed

    def make(self, job: Job) -> None:
        model, hardware = self.run.model, self.pipeline.hardware()
        layout, routing = model.layout, model.layout.routing
        kept = {variant.ratio: variant.groups for variant in self.run.variants if variant.steps}
        lines = [
            f"{model.name}: {layout.model_type}, {layout.parameters:,} parameters, {layout.size_bytes / 1e9:.2f} GB"
            f" in {layout.quantisation or layout.dtype}",
            f"{len(layout.moe_layers)} layers of {layout.experts} experts in {routing.groups} group(s), "
            f"{routing.top_k} per token; {len(layout.mtp_layers)} more for multi-token prediction",
            *(f"ratio={ratio} keeps {experts} experts per layer" for ratio, experts in kept.items()),
            "",
            models_table(self.pipeline),
            "",
            needs_table(self.pipeline, hardware),
            *(f"Warning: {warning}" for warning in run_warnings(self.pipeline.jobs(), hardware)),
        ]
        write_text(self.path, "\n".join(lines) + "\n")
        print(*lines, sep="\n", flush=True)
