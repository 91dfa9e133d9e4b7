"""Draw the page's figures, as SVG."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec

import matplotlib as mpl
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogFormatter, MaxNLocator

from winnow.report.model_results import ModelResult
from winnow.report.statistics import Score

P = ParamSpec("P")

LOGARITHMIC = "answer KL"  # a panel whose title or unit begins so has a log axis, and so no original

_STYLE = {
    "svg.fonttype": "none",  # the browser draws the text, so any script shows
    "svg.hashsalt": "winnow",
    "text.parse_math": False,  # a name may hold dollar signs
    "image.composite_image": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}
_WIDTH, _PANELS_PER_ROW = 11, 4
_MARKERS = "osv^<>Ph"
_CROSS = np.pad(np.eye(5) + np.eye(5)[::-1], 2).clip(max=1)


def _svg(draw: Callable[P, Figure]) -> Callable[P, str]:
    @wraps(draw)
    def text(*arguments: P.args, **options: P.kwargs) -> str:
        file = io.StringIO()
        with mpl.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # of glyphs that its font lacks
            draw(*arguments, **options).savefig(
                file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
            )
        return "<svg" + file.getvalue().partition("<svg")[2]

    return text


class _MinorLabels(LogFormatter):
    """Writes 0.02 in place of 2e-02, on the ticks that matplotlib would label."""

    def __call__(self, value: float, place: int | None = None) -> str:
        return super().__call__(value, place) and f"{value:g}"


def _is_ladder(members: Sequence[ModelResult]) -> bool:
    return all(member.subject.stored_as.fills_budget for member in members)


def _series(model_results: Sequence[ModelResult]) -> list[tuple[str, list[ModelResult], dict[str, Any]]]:
    """Return each method's models, with a look that is the same in every figure."""
    groups: dict[str, list[ModelResult]] = {}
    for result in model_results:
        subject = result.subject
        name = subject.label if not subject.variant else subject.method if subject.variant.steps else "all experts"
        groups.setdefault(name, []).append(result)
    looks = [{"color": "black", "marker": "*", "markersize": 11}]
    looks += [{"color": f"C{n % 10}", "marker": _MARKERS[n % len(_MARKERS)]} for n in range(len(groups))]
    return [(name, members, look) for (name, members), look in zip(groups.items(), looks, strict=False)]


@_svg
def against_size(
    model_results: Sequence[ModelResult], panels: Mapping[str, Callable[[ModelResult], Score | None]], unit: str = ""
) -> Figure:
    """Draw a panel for each measure, with a line from the original for each method, or with formats named."""
    columns = min(len(panels), _PANELS_PER_ROW)
    rows = -(-len(panels) // columns)
    figure = Figure((min(_WIDTH, 2 + 3.5 * columns), 2.6 * rows + 0.5), layout="constrained")
    legend = {}
    is_quantised = any(result.subject.variant and result.subject.variant.is_quantised for result in model_results)
    for place, (title, measure) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=title, xlabel="size (GB)", ylabel=unit)
        origin = [(model_results[0].size_gb, score.value)] if (score := measure(model_results[0])) else []
        if (unit or title).startswith(LOGARITHMIC):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
            axes.yaxis.set_minor_formatter(_MinorLabels(labelOnlyBase=False, minor_thresholds=(2, 0.5)))
        for name, members, look in _series(model_results):
            measured = ((member.size_gb, score) for member in members if member.size_gb and (score := measure(member)))
            points = sorted(measured, key=lambda point: point[0])
            if not points:
                continue
            sizes, values = [size for size, _ in points], [score.value for _, score in points]
            if is_quantised and members[0] is model_results[0]:  # as a point, it would crowd the others into a corner
                legend[f"original, {sizes[0]:.3g} GB"] = axes.axhline(values[0], color="black", linestyle="--", lw=1)
                continue
            if members[0].subject.variant and (not is_quantised or _is_ladder(members)):
                axes.plot(
                    *zip(*zip(sizes, values, strict=True), *origin, strict=True), color=look["color"], linewidth=1
                )
            (legend[name],) = axes.plot(sizes, values, linestyle="none", **look)
            for size, score in points:
                if score.low is not None and score.high is not None:
                    axes.vlines(size, score.low, score.high, color=look["color"], alpha=0.45, linewidth=2.5)
        for result in model_results if is_quantised else ():
            if (variant := result.subject.variant) and result.size_gb and (score := measure(result)):
                label, point = variant.label.replace(" experts", ""), (result.size_gb, score.value)
                offset, side = (6, "left") if variant.steps else (-6, "right")  # rivals have about one size
                axes.annotate(label, point, (offset, 2), textcoords="offset points", fontsize=7, ha=side)
        axes.grid(alpha=0.2)
        if is_quantised:  # room for the names, and so that near-equal sizes don't look far apart
            left, right = axes.get_xlim()
            axes.set_xlim(0.9 * left, 1.15 * right)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=min(5, len(legend)) or 1, frameon=False)
    return figure


@_svg
def expert_usage(counts: np.ndarray, layers: Sequence[int], marks: dict[str, np.ndarray]) -> Figure:
    """Draw routed tokens [layers, experts]. Each mask of `marks` is an overlay of crosses, with its key as its id."""
    experts = counts.shape[1]
    cell = min(0.2, (_WIDTH - 1.6) / experts)
    figure = Figure((max(4, experts * cell + 1.6), max(1.8, len(layers) * cell + 0.7)), layout="constrained")
    axes = figure.add_subplot(xlabel="expert", ylabel="layer")
    shares = counts / np.maximum(counts.mean(1, keepdims=True), 1e-9)
    extent = (-0.5, experts - 0.5, len(layers) - 0.5, -0.5)
    image = axes.imshow(
        shares.clip(1 / 8, 8), cmap="Blues", norm=LogNorm(1 / 8, 8), interpolation="none", aspect="auto"
    )
    for name, mask in marks.items():
        overlay = np.kron(mask, _CROSS)[..., None] * np.array([0.85, 0.15, 0.1, 1.0])
        axes.imshow(overlay, extent=extent, interpolation="none", aspect="auto", gid=name)
    step = -(-len(layers) // 12)
    axes.set_yticks(range(0, len(layers), step), list(map(str, layers[::step])))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    bar = figure.colorbar(image, label="tokens, against an even share")
    bar.set_ticks([1 / 8, 1, 8], labels=["1/8", "1", "8"])
    bar.minorticks_off()
    return figure
