"""Winnow's speed beside stock transformers and llm-compressor, as ratios measured in one run.

    python benchmarks/speed [TABLE ...] [--model FOLDER] [--peer-python PYTHON]

On an accelerator it needs no network, and neither Snakemake nor any data: it draws random weights in Qwen3-30B-A3B's
shape. On a CPU it uses the quick start's Granite, and HumanEval if --benchmark-data is given.
"""

import argparse
import platform
import tempfile
from pathlib import Path

import agreement
import generation
import observation
import torch
import transformers
from setting import Setting, granite_folder

import workflow

TABLES = {
    "agreement": agreement.with_the_cpu,
    "observation": observation.beside_peers,
    "streaming": observation.layer_at_a_time,
    "scaling": observation.ten_times_the_tokens,
    "memory": observation.memory_estimate,
    "generation": generation.beside_peers,
    "writing": workflow.writing,
    "idle": workflow.nothing_to_do,
    "neighbours": workflow.busy_neighbours,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "benchmarks/speed", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(TABLES)}; by default all")
    parser.add_argument("--model", type=Path, help="a checkpoint to use on a CPU in Granite's place")
    parser.add_argument("--peer-python", help="that of an environment with llmcompressor")
    parser.add_argument("--benchmark-data", help="a folder with HumanEvalPlus.jsonl.gz")
    parser.add_argument("--tasks", type=int, default=164, help="how many prompts to generate for")
    parser.add_argument("--profile", action="store_true", help="print the top items of observation's profile too")
    given = parser.parse_args()
    if unknown := set(given.tables) - set(TABLES):
        parser.error(f"there is no table {min(unknown)}")
    transformers.logging.disable_progress_bar()
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"{device.type}, {platform.machine()}"
    print(
        f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}, transformers {transformers.__version__}"
    )
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        setting = Setting(device, Path(scratch).absolute(), given, lambda: given.model or granite_folder())
        for table in given.tables or TABLES:
            print(f"\n## {table}", flush=True)
            for label, value in TABLES[table](setting):
                print(f"{label:<68}{value}", flush=True)


main()
