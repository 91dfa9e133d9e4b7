"""Draw the README's plot from the table in gguf.md: `python docs/make_plot.py`."""

import re
from pathlib import Path
from statistics import geometric_mean

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

DOCS = Path(__file__).parent
ROW = re.compile(
    r"^\| `(\w+)` \| (Stock|By rule|AutoRound|Winnow)(?: `(\w+)`)? \| ([\d.]+) \|((?: [\d.]+ \|){6})", re.MULTILINE
)
LOOKS = {
    "Stock": {"label": "llama-quantize, with an importance matrix", "color": "#6b7280", "marker": "s"},
    "By rule": {"label": "The same, with a layout for MoE models", "color": "#c2700a", "marker": "^"},
    "AutoRound": {"label": "AutoRound", "color": "#15803d", "marker": "x"},
    "Winnow": {"label": "Winnow", "color": "#1d5fbf", "marker": "o"},
}


def figure() -> Figure:
    drawn = Figure((6.4, 3.6), layout="constrained")
    axes = drawn.add_subplot(xlabel="GB", ylabel="answer KL (lower is better)", yscale="log")
    rows = ROW.findall((DOCS / "gguf.md").read_text(encoding="utf-8"))
    for maker, look in LOOKS.items():
        own = [(mix or size, gb, kl.split("|")[:-1]) for size, file, mix, gb, kl in rows if file == maker]
        points = {name: (float(gb), geometric_mean(map(float, kl))) for name, gb, kl in own}
        axes.plot(*zip(*points.values(), strict=True), linewidth=1, **look)
        for name, point in points.items() if maker == "Stock" else ():
            axes.annotate(name, point, (0, 7), textcoords="offset points", fontsize=8, ha="center")
    axes.set_title("Granite 3.1 1B-A400M as GGUF, over six kinds of text", fontsize=10)
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.margins(0.1)
    axes.grid(alpha=0.25, which="both")
    axes.legend(frameon=False, fontsize=9)
    return drawn


if __name__ == "__main__":
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "winnow"}):
        figure().savefig(DOCS / "gguf.svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
