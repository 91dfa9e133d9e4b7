"""Judge the check's results, and write them as a section of docs/support.md."""

import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "support.md"
HEADING = "\n## In vLLM\n"
FORMATS = ("source", "int4", "nvfp4", "fp8", "mixed")
# In nats, for three tokens in four. The rest may be routed otherwise, where two experts are nearly tied.
TOLERANCES = {"float32": 0.002, "bfloat16": 0.04}
FIRST = """
    qwen3_moe granitemoe glm4_moe deepseek_v3 mixtral qwen3_5_moe_text gpt_oss gemma4_text qwen3_next kimi_linear
    minimax_m2 nemotron_h glm4_moe_lite qwen2_moe olmoe granitemoeshared ernie4_5_moe deepseek_v2 lfm2_moe llama4_text
"""
_RANKS = ("fails", "loads", "differs", "matches")


def families():
    """Return each `model_type` that Winnow supports, the most used first."""
    passing = re.findall(r"^\| `(\S+)` \| Passes", PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    return list(dict.fromkeys([*FIRST.split(), *passing]))


def is_fault(cells, format):
    """Return whether an output does worse in vLLM than the original, which is run only where `source` is no match."""
    outcome, original = cells[format]["outcome"], cells.get("original", {"outcome": "matches"})["outcome"]
    return outcome in _RANKS and _RANKS.index(outcome) < _RANKS.index(original)


def is_unusable(cells):
    """Return whether vLLM has loaded neither the original nor anything that was made of it."""
    return "original" in cells and {cell["outcome"] for cell in cells.values()} <= {"fails", "not offered"}


def faults(results):
    found = [
        f"{model_type} in {format} {cells[format]['outcome']}: {cells[format]['error']}"
        for model_type, cells in results["families"].items()
        for format in FORMATS
        if format in cells and is_fault(cells, format)
    ]
    if results.get("control", {}).get("outcome") != "differs":
        found.append("Nothing was shown: no pruned model matches, or one with its routers reversed does not differ.")
    return found


def section(results):
    about, rows, unoffered, unusable = results["about"], [], [], []
    for model_type, cells in sorted(results["families"].items()):
        if cells.get("source", {}).get("outcome") == "not offered":
            unoffered.append(model_type)
        elif is_unusable(cells):
            unusable.append(model_type)
        elif cells:
            dtype = cells["source"].get("dtype", about["dtype"])
            name = f"`{model_type}`" + f", in {dtype}" * (dtype != about["dtype"])
            rows.append(f"| {name} | {' | '.join(_cell(cells, format) for format in FORMATS)} |")
    kernels = (
        "That hardware has no quantised kernels, so `--decode-kernels` replaced them by decoding and a product. vLLM's "
        "own code still read the config, chose each layer's scheme and loaded the tensors."
        if about["decode_kernels"]
        else "The kernels were vLLM's own."
    )
    lists = {
        "Winnow does not offer vLLM, which has no class for them": unoffered,
        "Not checked, since this vLLM fails on the random original too (no kernel, or another config)": unusable,
        "Not run": sorted(name for name in families() if not results["families"].get(name)),
    }
    paragraphs = [
        f"Each family's random model was pruned, written in each format, and loaded in vLLM {about['version']} on one "
        f"device (`{about['device']}`), in {about['dtype']}. {kernels}",
        "*Matches* means that three quarters of the tokens' log-probabilities are within "
        f"{TOLERANCES['float32']} of Winnow's, or {TOLERANCES['bfloat16']} in bfloat16. *Loads* means that vLLM took "
        "the tensors, and could not run the model. An asterisk means that the original did no better, and a dash that "
        "Winnow does not offer vLLM for it.",
    ]
    return "\n\n".join(
        [
            f"{HEADING}\n    python benchmarks/vllm_check VLLM_ENVIRONMENT/bin/python FOLDER --write-page",
            *(_wrapped(paragraph) for paragraph in paragraphs),
            "\n".join([f"| `model_type` | `{'` | `'.join(FORMATS)}` |", "|---" * (1 + len(FORMATS)) + "|", *rows]),
            *(_wrapped(f"{title}: `{'`, `'.join(names)}`.") for title, names in lists.items() if names),
        ]
    )


def write_page(results):
    before = PAGE.read_text(encoding="utf-8").partition(HEADING)[0]
    PAGE.write_text(f"{before}{section(results)}\n", encoding="utf-8")


def _cell(cells, format):
    outcome = cells.get(format, {"outcome": "not run"})["outcome"]
    is_excused = outcome in _RANKS[:-1] and not is_fault(cells, format)
    return "-" if outcome == "not offered" else outcome.capitalize() + r"\*" * is_excused


def _wrapped(text):
    return textwrap.fill(text, 120, break_on_hyphens=False)
