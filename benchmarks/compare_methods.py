"""Run config/granite-methods.yaml over several seeds, and print the table of docs/methods.md.

Arguments are passed on to `--config`. Run it again to go on after an interruption.
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import yaml

RECIPE = Path(__file__).parents[1] / "config" / "granite-methods.yaml"
METHODS = yaml.safe_load(RECIPE.read_text(encoding="utf-8"))["method"]
LEADERS = ["reconstruct+refit", "weighted_energy", "reap"]
SEEDS = [42, 1, 2]
SOURCES = {"code_evol": "code", "math_gsm8k": "maths", "chat_multilingual_oasst": "chat"}
STEPS = ["leaders", "others", "seeds", "humaneval"]


def run(results: Path, name: str, methods: list[str], config: list[str]) -> None:
    """Run the workflow once, save its tables under `name`, and delete its checkpoints."""
    saved = results / "comparison" / name
    if saved.exists():
        return
    settings = [f"results={results}", f"method=[{','.join(methods)}]", *config]
    subprocess.run([sys.executable, "-m", "winnow", "--configfile", RECIPE, "--config", *settings], check=True)
    saved.mkdir(parents=True)
    for table in ("summary.csv", "fidelity.csv"):
        shutil.copy(results / table, saved)
    for folder in pd.read_csv(results / "summary.csv")["checkpoint"].dropna():
        shutil.rmtree(results / folder)


def seconds(results: Path, method: str) -> float:
    """Return the median time of a method's plan jobs, plus that of its refit jobs."""
    total = 0.0
    for rule, name in (("plan_variant", method.removesuffix("+refit")), ("refit", method)):
        logs = (path.read_text(encoding="utf-8") for path in (results / "logs" / rule).glob(f"*-{name}-0.*.log"))
        times = [float(time) for log in logs for time in re.findall(r"Done in ([\d.]+) s", log)]
        total += pd.Series(times or [0]).median()
    return total


def table(results: Path) -> str:
    saved = results / "comparison"
    kl = pd.concat(pd.read_csv(path).assign(seed=path.parent.name.split()[1]) for path in saved.glob("seed */fid*"))
    kl["source"] = [SOURCES[Path(source).stem] for source in kl["source"]]
    by_seed = kl.pivot_table(index=["ratio", "method", "seed"], columns="source", values="kl")[list(SOURCES.values())]
    scores = pd.read_csv(saved / "humaneval" / "summary.csv") if (saved / "humaneval").exists() else pd.DataFrame()
    by_seed["seconds"] = [seconds(results, method) for _, method, _ in by_seed.index]
    parts = [by_seed.reset_index().round(3), scores.filter(regex="method|ratio|humaneval|notes")]
    return "\n\n".join(part.to_markdown(index=False) for part in parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="*", help="such as benchmark_data=FOLDER")
    parser.add_argument("--results", type=Path, default=Path("results"))
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=STEPS)
    parser.add_argument("--leaders", nargs="+", choices=METHODS, default=LEADERS)
    given = parser.parse_args()
    for method in METHODS:
        if ("leaders" if method in given.leaders else "others") in given.steps:
            run(given.results, f"seed {SEEDS[0]} {method}", [method], [*given.config, f"seed={SEEDS[0]}"])
    for seed in SEEDS[1:] if "seeds" in given.steps else []:
        run(given.results, f"seed {seed}", given.leaders, [*given.config, f"seed={seed}"])
    if "humaneval" in given.steps:
        run(given.results, "humaneval", given.leaders, [*given.config, f"seed={SEEDS[1]}", "benchmarks=humaneval"])
    print(table(given.results))


if __name__ == "__main__":
    main()
