"""inspect: show the expert layout and what each ratio leaves. Both are checked while the workflow is parsed."""

from winnow.pipeline.job import Job
from winnow.storage import write_text


def inspect(job: Job) -> None:
    model = job.artifacts.run.model
    layout, routing = model.layout, model.layout.routing
    kept = {variant.ratio: variant.groups for variant in job.artifacts.variants}
    lines = [
        f"{model.name}: {layout.model_type}, {layout.parameters:,} parameters, {layout.size_bytes / 1e9:.2f} GB"
        f" in {layout.quantisation or layout.dtype}",
        f"{len(layout.moe_layers)} layers of {layout.experts} experts in {routing.groups} group(s), "
        f"{routing.top_k} per token; {len(layout.mtp_layers)} more for multi-token prediction",
        *(f"ratio={ratio} keeps {experts} experts per layer" for ratio, experts in kept.items()),
    ]
    write_text(job.output, "\n".join(lines) + "\n")
    print(*lines, sep="\n")
