"""Say what each method kept and why, and whether calibration saw enough of the experts to tell."""

from collections.abc import Iterator

from winnow.evaluate.subjects import Variant
from winnow.prune.checkpoint.plan import LayerPlan, Plan
from winnow.report.tables import Row

COLUMNS = ["method", "ratio", "layer", "expert", "routed_tokens", "score", "fate", "group", "weight"]

_FEW_TOKENS = 100  # a mean over this many is still uncertain by about a tenth
_THIN_SHARE = 0.25  # of a layer's experts; a few rare ones are normal


def expert_rows(variant: Variant, plan: Plan) -> Iterator[Row]:
    for layer, layer_plan in (plan.layers | plan.mtp_layers).items():
        merged = {
            member: {"group": " ".join(map(str, group)), "weight": weight}
            for group, weights in zip(layer_plan.groups or [], layer_plan.weights or [], strict=True)
            for member, weight in zip(group, weights, strict=True)
            if len(group) > 1
        }
        for expert, score in enumerate(layer_plan.scores or []):
            yield {
                "method": variant.method,
                "ratio": variant.ratio,
                "layer": layer,
                "expert": expert,
                "routed_tokens": layer_plan.routed[expert] if layer_plan.routed else None,
                "score": score,
                "fate": "merged" if expert in merged else _fate(layer_plan, expert),
                **merged.get(expert, {"group": None, "weight": None}),
            }


def _fate(plan: LayerPlan, expert: int) -> str:
    if expert in (plan.protected or []):
        return "protected"
    return "kept" if expert in plan.keep else "removed"


def coverage_notes(plan: Plan) -> list[str]:
    routed = {layer: layer_plan.routed or [] for layer, layer_plan in plan.layers.items()}
    unused = {layer: [str(e) for e, count in enumerate(counts) if not count] for layer, counts in routed.items()}
    listed = "; ".join(f"layer {layer}: {', '.join(ids)}" for layer, ids in unused.items() if ids)
    notes = [f"Experts never routed to in calibration: {listed or 'none'}."]
    thin = sum(sum(count < _FEW_TOKENS for count in counts) > _THIN_SHARE * len(counts) for counts in routed.values())
    if thin:
        notes.append(
            f"Warning: calibration is too thin to rank the experts. In {thin} of {len(routed)} layers, over "
            f"{_THIN_SHARE:.0%} of them saw fewer than {_FEW_TOKENS} tokens. Raise the counts in `dataset`."
        )
    return notes
