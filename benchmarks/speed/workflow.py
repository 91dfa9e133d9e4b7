"""Measure what the workflow costs beside the model's work."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec

from setting import Rows, Setting

from winnow.model.checkpoint.weights import Weights
from winnow.prune.checkpoint.apply import PlannedExperts
from winnow.prune.checkpoint.plan import LayerPlan, Plan
from winnow.prune.checkpoint.write import write_checkpoint
from winnow.store.checksums import record_checksums


def writing(setting: Setting) -> Rows:
    """Against copying the checkpoint that was written. Both read from the page cache, and end on the disk."""
    source, written, copy = Weights(setting.model), setting.scratch / "written", setting.scratch / "copy"
    keep = [expert for expert in range(source.layout.experts) if expert % 4]
    plan = Plan(experts=len(keep), layers=dict.fromkeys(source.layout.moe_layers, LayerPlan(keep=keep)), mtp="drop")

    def write() -> None:
        write_checkpoint(PlannedExperts(source, plan), written, {"settings": {}})
        record_checksums(setting.scratch, written)

    rounds = []
    for _ in range(4):
        os.sync()
        works = (write, lambda: shutil.copytree(written, copy))
        rounds.append([setting.seconds(lambda work=work: (work(), os.sync())) for work in works])
        for folder in (written, copy):
            shutil.rmtree(folder)
    ours, plain = map(min, zip(*rounds, strict=True))
    yield "a plain copy", f"{plain:.2f} s"
    yield "Winnow, with its checks and checksum", f"{ours:.2f} s, {ours / plain:.2f} x the copy"


def nothing_to_do(setting: Setting) -> Rows:
    if not find_spec("snakemake"):
        yield "not measured", "Snakemake is not installed"
        return
    config = [f"model={setting.small('qwen3_moe')}", "dataset=python-stdlib:2", "seq_len=64", "method=reap"]
    run = partial(_run_workflow, setting, "all", config)
    run()
    yield "a run with nothing to do", f"{min(setting.seconds(run) for _ in range(3)):.1f} s"


def busy_neighbours(setting: Setting) -> Rows:
    """Time the observation job alone and beside a busy process per core, with Winnow's OpenMP setting and without."""
    if not setting.on_cpu or not find_spec("snakemake"):
        yield "not measured", "it needs a CPU run and Snakemake"
        return
    results = setting.scratch / "neighbours"
    config = [f"model={setting.model}", "dataset=python-stdlib:8", "seq_len=512", f"results={results}"]

    def observing_seconds(**variables: str) -> float:
        _run_workflow(setting, "observe", config, **variables)
        shutil.rmtree(results / "statistics")
        (log,) = results.glob("logs/observe_sources/*.log")
        return float(re.search(r"Done in ([\d.]+) s", log.read_text())[1])

    _run_workflow(setting, "sample", config)
    choices = {"OpenMP's default spin count": {"GOMP_SPINCOUNT": "300000"}, "Winnow's": {}}
    turns = [[observing_seconds(**variables) for variables in choices.values()] for _ in range(3)]
    alone = [min(seconds) for seconds in zip(*turns, strict=True)]
    for (name, variables), seconds in zip(choices.items(), alone, strict=True):
        yield f"{name}, alone", f"{seconds:.1f} s, {seconds / alone[0]:.2f} x the default"
        with _busy_processes(len(os.sched_getaffinity(0))):
            yield f"{name}, beside busy processes", f"{observing_seconds(**variables) / seconds:.2f} x alone"


def _run_workflow(setting: Setting, target: str, config: list[str], **variables: str) -> None:
    """Run the workflow in the scratch folder, without scoring, and with these environment variables."""
    unscored = ["benchmarks=[]", "fidelity=false", "decontaminate=[]"]
    command = [sys.executable, "-m", "winnow", target, "--config", *config, *unscored]
    subprocess.run(command, cwd=setting.scratch, env=os.environ | variables, check=True, capture_output=True)


@contextmanager
def _busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()
