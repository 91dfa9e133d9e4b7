"""Compare Winnow's GGUF files with llama-quantize's and with a layout by rule, and print the table of docs/gguf.md.

    python benchmarks/compare_quantisers.py format=IQ2_XXS,Q2_K,Q3_K_M,Q4_K_M --stock IQ2_M IQ3_S

Arguments are config keys, which override config/granite-gguf.yaml. Every file and measurement in the results folder is
used again, so run it again to go on after an interruption.
"""

import argparse
import os
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import pandas as pd
from compare_methods import RESAMPLES, Recipe, answer_sums, given_keys, pipeline_of, run

from winnow.quantise.llama_cpp.convert import override_options
from winnow.quantise.llama_cpp.outline import read_outline
from winnow.quantise.llama_cpp.sizes import stock_types, tensor_bytes
from winnow.quantise.llama_cpp.tools import find_program, run_tool
from winnow.stages.base.job import Job, open_weights
from winnow.stages.gguf import QuantiseGguf

RECIPE = Recipe("granite-gguf.yaml", {})
# By the type that the stock mix gives the experts: that of attention, and the experts' next.
RULES = {"IQ2_XXS": ("Q4_K", "IQ2_S"), "Q2_K": ("Q5_K", "Q3_K"), "Q3_K": ("Q6_K", "Q4_K"), "Q4_K": ("Q6_K", "Q5_K")}
BY_RULE = ("IQ2_XXS", "Q2_K", "Q3_K_M", "Q4_K_M")


@dataclass(frozen=True, eq=False)
class ByRule(QuantiseGguf):
    """Runs llama-quantize with the kind of layout that publishers make for MoE models, in no fewer bytes than stock's.

    Attention gets more bits. What is left goes to the experts, down projections and outer layers first.
    """

    tag = f"by rule {RULES}"

    def _write(self, job, path, repairs):
        pins = [word for name, kind in self._types().items() for word in ("--tensor-type", f"{name}={kind}")]
        files = ["--imatrix", self.importance.path, self.converted.path, path]
        overrides = override_options(repairs(self.converted.path))
        words = [find_program("llama-quantize"), *overrides, *pins, *files, self.variant.format]
        run_tool([*words, str(job.threads)], "llama-quantize failed.")
        return {}

    def _types(self):
        folder, experts, format = self.unquantised_folder, self.variant.experts, self.variant.format
        outline = read_outline(open_weights(self.original, folder).map, self.host.gguf_converter, folder)
        stock = stock_types(outline, [experts], [format])[format][experts]
        routed = [tensor for tensor in outline.tensors if tensor.role.endswith("_exps")]
        attention = [tensor for tensor in outline.tensors if tensor.role.startswith("attn") and len(tensor.shape) == 2]
        plain, last = stock[routed[-1].name.replace(routed[-1].role, "ffn_up_exps")], routed[-1].layer
        if plain not in RULES:
            raise SystemExit(f"This model's experts get {plain}, for which there is no rule. Give --by-rule no size.")
        types = {tensor.name: plain for tensor in routed} | {tensor.name: RULES[plain][0] for tensor in attention}
        routed.sort(
            key=lambda item: ("down" not in item.role, "up" not in item.role, min(item.layer, last - item.layer))
        )
        for tensor in routed:
            if tensor_bytes(outline, stock | types, experts) < tensor_bytes(outline, stock, experts):
                types[tensor.name] = RULES[plain][1]
        return types


def measured_by_rule(stock):
    """Return the fidelity of the layout by rule, given that of the stock mix."""
    model = ByRule(**{field.name: getattr(stock.model, field.name) for field in fields(stock.model)})
    fidelity = replace(stock, model=model)
    for stage in (model.converted, model, fidelity) if not fidelity.exists() else ():
        if not stage.exists():
            job = Job(stage.host, stage.name, stage.key, int(os.environ.get("OMP_NUM_THREADS", os.cpu_count())))
            job.log.parent.mkdir(parents=True, exist_ok=True)
            stage.make(job)
    return fidelity


def share(ours, theirs):
    """Return the geometric mean of the sources' ratios, with an interval from resampling the same rows of both."""
    generator, logs = np.random.default_rng(0), []
    for (mine, _), (other, _) in zip(ours, theirs, strict=True):
        draws = np.vstack([np.arange(len(mine)), generator.integers(len(mine), size=(RESAMPLES, len(mine)))])
        logs.append(np.log(mine[draws].sum(1) / other[draws].sum(1)))
    mean, *resampled = np.exp(np.mean(logs, 0))
    return "{:.2f} ({:.2f} to {:.2f})".format(mean, *np.quantile(resampled, [0.025, 0.975]))


def table_rows(ours, rivals):
    """Yield a row for each rival, and then one for Winnow's file."""
    mine = [answer_sums(ours, sample) for sample in ours.heldout]
    for name, fidelity in (rivals | {"Winnow": ours}).items():
        sums = {Path(sample.title).stem: answer_sums(fidelity, sample) for sample in ours.heldout}
        yield (
            {"Size of": ours.subject.variant.format, "File": name}
            | {"GB": f"{fidelity.model.served_path.stat().st_size / 1e9:.4f}"}
            | {source: f"{kl.sum() / tokens.sum():.3f}" for source, (kl, tokens) in sums.items()}
            | {"Winnow's share": "" if fidelity is ours else share(mine, sums.values())}
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="*", help="such as format=Q3_K_M results=elsewhere")
    parser.add_argument("--stock", nargs="+", default=[], help="more stock types, shown at each size that they fit")
    parser.add_argument("--by-rule", nargs="*", choices=BY_RULE, default=BY_RULE, help="the sizes that get that rival")
    options = parser.parse_args()
    config = given_keys(parser, options.config)
    run(RECIPE, ours := config | {"quantiser": "winnow"})
    files = sorted(pipeline_of(RECIPE, ours).fidelities, key=lambda job: job.subject.variant.predicted_bytes)
    formats = dict.fromkeys([*(job.subject.variant.format for job in files), *options.stock])
    run(RECIPE, theirs := config | {"quantiser": "llama.cpp", "format": ",".join(formats)})
    stock, rows = {job.subject.variant: job for job in pipeline_of(RECIPE, theirs).fidelities}, []
    for job in files:
        size = job.subject.variant
        more = [other for other in stock if other.format in options.stock]
        fitting = [*(other for other in more if other.predicted_bytes <= size.predicted_bytes), size]
        rivals = {f"Stock `{variant.format}`": stock[variant] for variant in fitting}
        if size.format in options.by_rule:
            rivals["By rule"] = measured_by_rule(stock[size])
        rows += table_rows(job, rivals)
    print("", pd.DataFrame(rows).to_markdown(index=False, disable_numparse=True), sep="\n")


if __name__ == "__main__":
    main()
