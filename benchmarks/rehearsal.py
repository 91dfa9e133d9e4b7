"""Run the REAP paper's job on random weights in Qwen3-30B-A3B's shape, and print each stage's time, memory and disk.

    python benchmarks/rehearsal.py [--benchmark-data FOLDER] [--device-gb 80] [--host-gb 128] [KEY=VALUE ...]

The job is 1,024 × 2,048 tokens, ratio=0.5, method=reconstruct+refit, fidelity and HumanEval, through the workflow.
With --shrink N, the widths and the token counts are divided by N, and so the memory limits by N². Depth and experts
stay. The rehearsal fails unless it keeps weights and activations where the full-size job would.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import torch
from tabulate import tabulate
from transformers import Qwen3MoeConfig

from winnow.engine.budget import Budget, Machine
from winnow.evaluate.memory import generation_needs
from winnow.model.architecture.derive import Architecture
from winnow.model.architecture.layout import Layout
from winnow.model.checkpoint.headers import Header
from winnow.model.checkpoint.inspection import read_layout
from winnow.model.checkpoint.tensor_map import TensorMap
from winnow.model.synth.draw import random_tensors
from winnow.model.synth.write import synthesise
from winnow.prune.memory import observation_budget, refit_budget

SEQUENCES, SEQ_LEN, PROBE_TOKENS, REFIT_TOKENS, NEW_TOKENS, TASKS = 1024, 2048, 4096, 262144, 768, 164
TIERS = ("device", "host", "disk")


def qwen_config(shrink: int, depth: int) -> dict:
    fewer_heads = min(shrink, 4)
    return Qwen3MoeConfig(
        **{"num_hidden_layers": depth, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
        **{"hidden_size": 2048 // shrink, "moe_intermediate_size": 768 // shrink, "vocab_size": 151936 // shrink},
        **{"num_attention_heads": 32 // fewer_heads, "num_key_value_heads": 4 // fewer_heads},
        head_dim=128 * fewer_heads // shrink,
        max_position_embeddings=40960,
    ).to_dict()


def full_size_layout(depth: int) -> Layout:
    architecture = Architecture(qwen_config(1, depth))
    tensors = random_tensors(architecture, torch.bfloat16, 0, 0.02)
    return read_layout(TensorMap(architecture, {name: Header("", "BF16", t.shape) for name, t in tensors.items()}))


def full_size_budgets(layout: Layout, machine: Machine) -> dict[str, Budget]:
    """Return the sweep's choices for the full-size job on a GPU, by stage."""
    observing = {"tokens": SEQUENCES * SEQ_LEN, "probe_tokens": PROBE_TOKENS, "sources": 1}
    return {
        "observe_sources": observation_budget(layout, machine, seq_len=SEQ_LEN, **observing),
        "refit": refit_budget(layout, machine, tokens=REFIT_TOKENS, seq_len=SEQ_LEN, kept=layout.experts // 2),
    }


def planned_placement(budget: Budget) -> tuple[bool, str]:
    """Return whether all layers stay loaded, and the slowest tier that activations reach."""
    rooms = (budget.device_room, budget.device_room + budget.host_room)
    return budget.needs.is_resident, TIERS[sum(budget.activation_bytes > room for room in rooms)]


def logged_placement(log: str) -> tuple[bool, str]:
    peaks = re.search(r"peaked at (\d+) bytes on the device, (\d+) in host memory and (\d+) on disk", log).groups()
    used = [tier for tier, size in zip(TIERS, peaks, strict=True) if int(size)]
    return "with all layers loaded" in log, (used or TIERS[:1])[-1]


def job_config(given: argparse.Namespace, batch_tokens: int, can_score: bool) -> list[str]:
    shrink = given.shrink
    config = {"model": "model", "dataset": f"rows.jsonl:{SEQUENCES}", "ratio": 0.5, "method": "reconstruct+refit"}
    counts = {"seq_len": SEQ_LEN, "probe_tokens": PROBE_TOKENS, "refit_tokens": REFIT_TOKENS}
    config |= {key: count // shrink for key, count in (counts | {"max_new_tokens": NEW_TOKENS}).items()}
    config |= {"benchmarks": "smoke", "decontaminate": "[]"}
    if not can_score:
        config |= {"benchmarks": "[]"}
    elif given.benchmark_data:
        config |= {"benchmarks": "humaneval", "benchmark_data": given.benchmark_data.absolute()}
    if shrink > 1:
        # Many CPUs are slow in bfloat16, so the rehearsal computes in float32, with twice the memory.
        config |= {"device": "cpu", "dtype": "float32", "batch_tokens": batch_tokens // shrink}
        config |= {"limit": TASKS // shrink}
    scale = 2 / shrink**2 if shrink > 1 else 1
    config |= {"max_memory_gb": given.device_gb * scale, "max_host_memory_gb": given.host_gb * scale}
    return [f"{key}={value}" for key, value in config.items()] + given.changes


def write_rows(path: Path, characters: int) -> None:
    """Write random text, in which each character is a token."""
    generator = random.Random(0)
    rows = ("".join(map(chr, generator.choices(range(32, 127), k=100))) for _ in range(characters // 100))
    path.write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))


def disk_bytes(folder: Path) -> int:
    """Return the size of a folder that is being written to. Hard links count once."""
    sizes = {}
    with suppress(FileNotFoundError):
        for path in folder.rglob("*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def run_workflow(folder: Path, *arguments: str) -> tuple[float, int]:
    """Return a run's seconds, and the peak size of its results folder."""
    started, peak = time.monotonic(), 0
    run = subprocess.Popen([sys.executable, "-m", "winnow", *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    while run.poll() is None:
        peak = max(peak, disk_bytes(folder / "results"))
        time.sleep(0.5)
    if run.returncode:
        sys.exit("The workflow failed.")
    return time.monotonic() - started, max(peak, disk_bytes(folder / "results"))


def stage_table(logs: dict[str, str]) -> str:
    def numbers(pattern: str, log: str) -> list[float]:
        return [float(number) for number in re.findall(pattern, log)]

    rows = [
        [
            stage,
            sum(numbers(r"Done in ([\d.]+) s", log)),
            sum(numbers(r"Saved progress in ([\d.]+) s", log)),
            max(numbers(r"memory in use on \S+ peaked at (\d+) bytes", log), default=0) / 1e9 or None,
            max(numbers(r"Host memory peaked at ([\d.]+) GB", log)),
        ]
        for stage, log in logs.items()
    ]
    return tabulate(rows, ["stage", "seconds", "of them saving", "device GB", "host GB"], floatfmt=".2f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("changes", nargs="*", metavar="KEY=VALUE", help="config keys, such as method=reap")
    usual_shrink = 1 if torch.cuda.is_available() else 32
    parser.add_argument("--shrink", type=int, choices=(1, 4, 8, 16, 32), default=usual_shrink, help="32 on a CPU")
    parser.add_argument("--layers", type=int, default=48, help="fewer, for a disk that can't hold 110 GB")
    parser.add_argument("--device-gb", type=float, default=80, help="of the full-size job's GPU")
    parser.add_argument("--host-gb", type=float, default=128, help="of its host")
    parser.add_argument("--benchmark-data", type=Path, help="a folder with HumanEval's file; otherwise smoke is scored")
    given = parser.parse_args()
    layout = full_size_layout(given.layers)
    machine = Machine(int(given.device_gb * 1e9), int(given.host_gb * 1e9), 2, on_cpu=False)
    budgets = full_size_budgets(layout, machine)
    if not (can_score := generation_needs(layout, machine, experts=layout.experts).is_resident):
        print(f"The original can't generate in {given.device_gb:g} GB, so only fidelity is measured.")
    config = job_config(given, budgets["observe_sources"].batch_tokens, can_score)
    print(*config, flush=True)
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        folder = Path(scratch)
        synthesise(qwen_config(given.shrink, given.layers), folder / "model", shard_bytes=4e9 / given.shrink**2)
        write_rows(folder / "rows.jsonl", 2 * SEQUENCES * SEQ_LEN // given.shrink)
        writing, scoring = (run_workflow(folder, target, "--config", *config) for target in ("write", "all"))
        logs: dict[str, str] = defaultdict(str)
        for path in sorted(folder.glob("results/logs/*/*.log"), key=lambda path: path.stat().st_mtime):
            logs[path.parent.name] += path.read_text()
        stored = {path.name: disk_bytes(path) for path in (folder / "results").iterdir() if path.is_dir()}
    peak_bytes = max(writing[1], scoring[1])
    print(f"\n{stage_table(logs)}\n\nTo a verified checkpoint: {writing[0]:.0f} s. Scoring: {scoring[0]:.0f} s more.")
    print(f"Disk peaked at {peak_bytes / 1e9:.3g} GB, {peak_bytes / stored['checkpoints']:.2f} x the checkpoint.")
    largest = sorted(stored, key=stored.__getitem__, reverse=True)[:5]
    print("The largest folders, in MB:", ", ".join(f"{name} {stored[name] / 1e6:.1f}" for name in largest))
    for stage in budgets.keys() & logs.keys():
        planned, taken = planned_placement(budgets[stage]), logged_placement(logs[stage])
        print(f"{stage}: {'all layers' if taken[0] else 'one layer'} loaded, activations as far as the {taken[1]}")
        if planned != taken:
            sys.exit(f"At full size that would be (all layers loaded, slowest tier) = {planned}.")


main()
