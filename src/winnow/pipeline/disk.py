"""How much disk a run still needs, for a dry run to say."""

import shutil

from winnow import hub
from winnow.pipeline.artifacts import Artifacts


def disk_forecast(artifacts: Artifacts) -> str:
    """The large artifacts only."""
    model, settings = artifacts.run.model, artifacts.settings
    layout, variants = model.layout, artifacts.variants

    def missing(kind: str, key: str | None) -> bool:
        return key is not None and not artifacts.path(kind, key).exists()

    unwritten = [own for own in variants if missing("checkpoint", own.checkpoint)]
    probe_bytes = 4 * settings.probe_tokens * (layout.width + layout.experts) * len(layout.moe_layers)
    is_observing = any(missing("plan", own.plan) for own in unwritten)
    parts = {
        "checkpoints": sum(
            layout.size_bytes - layout.expert_bytes * (layout.experts - own.experts) for own in unwritten
        ),
        # Of an expert's three matrices, one is refitted.
        "refits": sum(layout.expert_bytes * own.experts / 3 for own in unwritten if missing("refit", own.refit)),
        "statistics": is_observing
        * probe_bytes
        * sum(missing("statistics", key) for key in artifacts.statistics.values()),
    }
    listed = ", ".join(f"{name} {size / 1e9:.3g}" for name, size in parts.items() if size)
    free = shutil.disk_usage(artifacts.results).free
    text = f"Disk: about {sum(parts.values()) / 1e9:.3g} GB more in {artifacts.results}"
    text += f"{f' ({listed})' if listed else ''}, where {free / 1e9:,.1f} GB are free."
    if parts["statistics"]:
        tokens = sum(own.spec.count for own in artifacts.tokens.values()) * settings.batch_size * settings.seq_len
        stream = 2 * tokens * layout.width  # in 16 bits; it is spilled, saved, and saved again beside the last save
        text += f" Observing a layer at a time takes up to {3 * stream / 1e9:.3g} GB more while it lasts."
    if model.commit and not hub.is_fetched(model.name, model.commit):
        text += f" The model's download takes {layout.size_bytes / 1e9:.3g} GB in the Hub's cache."
    return text
