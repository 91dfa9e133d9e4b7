"""Count what each tensor stage asks of an accelerator for one layer, at Qwen3-30B-A3B's number of experts.

    python tests/support/accelerator.py python benchmarks/launches.py [STAGE ...]

It runs on the tests' stand-in accelerator, with narrow matrices, and says nothing of speed. A loop over the experts
shows in what twice the experts add, and a wait per batch in what one more batch adds.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tabulate import tabulate

from winnow.engine.compute import choose_compute
from winnow.model.synth.configs import tiny_config
from winnow.model.synth.write import synthesise

import accelerator

sys.path.insert(0, str(Path(__file__).with_name("speed")))
from stages import STAGES, Job

KINDS = ("launches", "copies", "blocking", "waits")
BATCH = 4  # sequences of 64 tokens


def counted(stage: str, depth: int, experts: int, batches: int, scratch: Path) -> Counter:
    folder = scratch / f"{depth}-{experts}"
    if not folder.exists():
        sizes = {"num_hidden_layers": depth, "num_experts": experts, "num_experts_per_tok": 8}
        synthesise(tiny_config("qwen3_moe", sizes), folder, "bfloat16", std=0.2)
    compute = choose_compute("bfloat16", 0, "float32", accelerator.NAME, batch_tokens=BATCH * 64)
    job = Job(folder, compute, scratch, sequences=batches * BATCH)
    with accelerator.counting() as counts:
        STAGES[stage](job)
    return counts


def per_layer(stage: str, experts: int, batches: int, scratch: Path) -> list[int]:
    one, two = (counted(stage, depth, experts, batches, scratch) for depth in (1, 2))
    return [two[kind] - one[kind] for kind in KINDS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGES)}; by default all")
    stages, rows = parser.parse_args().stages or STAGES, []
    if unknown := set(stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for stage in stages:
            counted(stage, 1, 64, 4, scratch), counted(stage, 1, 128, 4, scratch)  # some checks are made only once
            usual, halved, longer = (per_layer(stage, *sizes, scratch) for sizes in ((128, 4), (64, 4), (128, 5)))
            added = ([a - b for a, b in zip(*pair, strict=True)] for pair in ((usual, halved), (longer, usual)))
            rows.append([stage, *(" / ".join(f"{count:,}" for count in counts) for counts in (usual, *added))])
    print(f"{' / '.join(KINDS)}, for one layer. Blocking copies are among the copies.\n")
    print(
        tabulate(rows, ["Stage", "128 experts, 4 batches", "Of which by 64 of the experts", "One more batch"], "github")
    )


main()
