"""Run the recipes of docs/methods.md over several seeds, and print that page's table and scores.

    python benchmarks/compare_methods.py benchmark_data=FOLDER lm_eval_folder=FOLDER

Arguments are config keys, which apply to every recipe; `--recipes mix` runs one. Each seed has a results folder, so run
it again to go on after an interruption.
"""

import argparse
import subprocess
import sys
from collections import defaultdict
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import yaml

from winnow.data.kinds import Kind
from winnow.prune.methods.catalog import BEST_METHOD
from winnow.report.bootstrap import mean_over_rows
from winnow.report.fidelity import Divergence
from winnow.run.config.arguments import parse_pair
from winnow.run.config.settings import load_settings
from winnow.run.pipeline import Pipeline
from winnow.run.resolve.resolver import resolve

RESAMPLES = 2000


class Recipe(NamedTuple):
    file: str  # in config/
    scoring: dict[str, object]  # the config keys that score the first seed's best method

    @property
    def path(self):
        return Path(__file__).parents[1] / "config" / self.file

    @property
    def config(self):
        return yaml.safe_load(self.path.read_text(encoding="utf-8"))

    @property
    def compares_methods(self):
        return self.config.get("fidelity", True)


RECIPES = {
    "code": Recipe("granite-code.yaml", {"benchmarks": "humaneval"}),
    "mix": Recipe("granite-methods.yaml", {"benchmarks": "humaneval", "lm_eval_tasks": "arc_easy", "ratio": 0.25}),
    "general": Recipe("granite-general.yaml", {"lm_eval_tasks": "arc_easy"}),
    "other-text": Recipe("granite-other-text.yaml", {}),
}


def pairs(config):
    return [f"{key}={value}" for key, value in config.items()]


def run(recipe, config):
    subprocess.run(
        [sys.executable, "-m", "winnow", "--configfile", recipe.path, "--config", *pairs(config)], check=True
    )


def pipeline_of(recipe, config):
    settings = load_settings(recipe.config | dict(map(parse_pair, pairs(config))))
    return Pipeline(settings, resolve(settings))


def answer_sums(fidelity, sample):
    """Return the sum of KL and the count of answer tokens in each of a source's held-out rows."""
    found = Divergence.load(fidelity.path, [sample.key])
    is_answer = found.kinds != Kind.PROMPT
    rows = np.unique(found.rows[is_answer], return_inverse=True)[1]
    return np.bincount(rows, found.kl[is_answer]), np.bincount(rows)


def answer_rows(recipe, config):
    """Yield each ratio, source and method, with its `answer_sums`."""
    pipeline = pipeline_of(recipe, config)
    for sample in pipeline.heldout:
        source = sample.label + (" (not calibrated on)" if sample.files.is_off_calibration else "")
        for fidelity in pipeline.fidelities:
            variant = fidelity.subject.variant
            yield variant.ratio, source, variant.method, *answer_sums(fidelity, sample)


def mean_cell(by_seed):
    """Return the mean over seeds, with an interval from resampling each seed's rows."""
    shares = [(sums / counts.sum(), counts / counts.sum()) for sums, counts in by_seed]  # so that seeds count equally
    seeds = np.repeat(np.arange(len(by_seed)), [len(sums) for sums, _ in by_seed])
    score = mean_over_rows(*map(np.concatenate, zip(*shares, strict=True)), seeds, is_positive=True)
    return f"{score.value:.3f} ({score.low:.2f} to {score.high:.2f})" if score.low else f"{score.value:.3f}"


def ratio_cell(ours, theirs):
    """Return the ratio of two methods' means, with a percentile interval from resampling the same rows of both."""
    sums = [np.concatenate([sums / counts.sum() for sums, counts in by_seed]) for by_seed in (ours, theirs)]
    if len(sums[0]) < 2:
        return f"{sums[0].sum() / sums[1].sum():.2f}"
    draws = np.random.default_rng(0).integers(len(sums[0]), size=(RESAMPLES, len(sums[0])))
    low, high = np.quantile(sums[0][draws].sum(1) / sums[1][draws].sum(1), [0.025, 0.975])
    return f"{sums[0].sum() / sums[1].sum():.2f} ({low:.2f} to {high:.2f})"


def fidelity_rows(name, by_seed):
    """Return a row per source: at each ratio, the best method's answer KL and its share of each other method's."""
    measured = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for ratio, source, method, *rows in chain.from_iterable(by_seed):
        measured[source][ratio][method].append(rows)
    table = []
    for source, ratios in measured.items():
        row = {"Calibration": name, "Held out": source}
        for ratio, methods in ratios.items():
            best = methods.pop(BEST_METHOD)
            row |= {"Rows": sum(len(sums) for sums, _ in best), f"{ratio:.0%}: answer KL": mean_cell(best)}
            row |= {f"{ratio:.0%}: ÷ `{method}`": ratio_cell(best, theirs) for method, theirs in methods.items()}
        table.append(row)
    return table


def score_table(recipe, config):
    if not recipe.compares_methods:  # so it measures no fidelity
        config = {key: value for key, value in config.items() if key != "off_calibration"}
    run(recipe, recipe.scoring | config | {"method": BEST_METHOD})
    scores = pd.read_csv(Path(config["results"]) / "summary.csv")
    shown = "^(method|ratio|(humaneval(_plus)?|arc_easy)(_lost|_gained|_verdict|_cut_off)?)$"
    return scores.filter(regex=shown).to_markdown(index=False)


def given_keys(parser, words):
    if unpaired := [pair for pair in words if "=" not in pair]:
        parser.error(f"{unpaired[0]}: write a config key as KEY=VALUE.")
    return dict(pair.split("=", 1) for pair in words)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="*", help="such as method=reap,razor,reconstruct+refit")
    parser.add_argument("--results", type=Path, default=Path("results"))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["code", "mix", "general"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[42, 1, 2])
    parser.add_argument("--no-scores", action="store_true", help="leave out the first seed's HumanEval and ARC easy")
    options = parser.parse_args()
    given = given_keys(parser, options.config)
    configs = [given | {"seed": seed, "results": str(options.results / f"seed-{seed}")} for seed in options.seeds]
    if BEST_METHOD not in given.get("method", BEST_METHOD):
        parser.error(f"method={given['method']}: the tables compare the others with {BEST_METHOD}. Add it.")
    recipes = {name: RECIPES[name] for name in options.recipes}
    rows, scores = [], []  # printed together, so that the workflow's messages don't come between them
    try:
        for name, recipe in recipes.items():
            if recipe.compares_methods:
                for config in configs:
                    run(recipe, config)
                rows += fidelity_rows(name, [answer_rows(recipe, config) for config in configs])
        if not options.no_scores:
            for name, recipe in recipes.items():
                scores += [f"Scores: {name}", score_table(recipe, configs[0])]
    finally:
        print("", pd.DataFrame(rows).to_markdown(index=False), *scores, sep="\n\n")


if __name__ == "__main__":
    main()
