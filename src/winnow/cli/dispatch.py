"""The `winnow` command. It runs the packaged workflow from any folder, or one of the commands in its help."""

import importlib
import os
import sys
from importlib.metadata import version
from itertools import chain
from pathlib import Path

from winnow.bundled import workflow_folder
from winnow.engine.garbage_collector import collect_rarely
from winnow.errors import WinnowError
from winnow.prune.methods.catalog import BEST_METHOD

_COMMANDS = ("chat", "export", "gc", "init", "synth")

HELP = f"""\
Winnow makes a Mixture-of-Experts language model smaller, and shows what that cost.

usage: winnow [run] [TARGET ...] [OPTION ...] [--config KEY=VALUE ...]
       winnow COMMAND [ARGUMENT ...]

example: winnow --config model=Qwen/Qwen3-30B-A3B dataset=my-chats.jsonl:256 ratio=0.25

A run samples calibration data, observes the experts, prunes or merges them, quantises,
writes a checkpoint, and scores it beside the original. The same command resumes a run that
stopped.

targets, to stop early:
  inspect     show the model's experts, and the memory and disk that each stage needs
  sample      draw the calibration tokens
  observe     record the experts' statistics
  plan        decide which experts stay
  write       write the checkpoints, and score nothing

commands, each with a --help:
  init        write winnow.yaml, which explains every key, and the profiles
  chat        talk to a checkpoint
  export      copy a checkpoint, or a run's GGUF files, for `hf upload`
  gc          list or delete what no recent run needs
  synth       write a model with random weights from a config.json

main keys, after --config or in winnow.yaml:
  model       a Hub id or a folder (default: a small Granite model)
  dataset     name[subset](split):N, with commas between sources (default: a general mix)
  fit_gb      the size to fit; Winnow then chooses the ratio and the format
  vram_gb     or your GPU's memory, with room for `context` tokens, such as 32k
  runtime     vllm, transformers, llama.cpp or mlx, for those (default: vllm)
  format      source, fp8, int4, nvfp4, Q4_K_M, ..., auto, or a list (default: source)
  ratio       the share of experts to remove, or a list (default: 0.25)
  method      reap, weighted_energy, ..., or a list (default: {BEST_METHOD})
  benchmarks  humaneval, mbpp, smoke or [] (default: those at hand)
  tolerance   the loss of score that you accept (default: 0.05)
  baseline    false skips the benchmarks on the original, which may not fit
  results     the output folder (default: results)

options:
  -n, --dry-run       show the jobs and what they need, and run none
  --configfile FILE   read keys from a file
  --cores N           use N cores (default: all)
  --profile FOLDER    run on a cluster, with profiles/slurm from `winnow init`
  --verbose           show all of Snakemake's and the libraries' output
  --version           show Winnow's version

Every other option is Snakemake's: see `snakemake --help`."""


def main() -> None:
    collect_rarely()
    try:
        _dispatch(sys.argv[1:])
    except WinnowError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command to go on.", file=sys.stderr)
        sys.exit(130)


def _dispatch(arguments: list[str]) -> None:
    first, *rest = arguments or ["run"]
    if first == "help" and rest and rest[0] in _COMMANDS:
        first, rest = rest[0], ["--help"]
    if first in _COMMANDS:
        importlib.import_module(f"winnow.cli.{first}").main(rest)
    elif first == "help" or {"-h", "--help"} & set(arguments):
        print(HELP)
    elif {"-v", "--version"} & set(arguments):
        print(f"winnow {version('winnow-moe')}")
    else:
        _run_workflow(rest if first == "run" else arguments)


def _run_workflow(arguments: list[str]) -> None:
    _check_arguments(arguments)
    from snakemake.cli import main as snakemake

    sys.argv[1:] = ["--snakefile", str(workflow_folder() / "Snakefile"), *arguments]
    snakemake()


def _check_arguments(arguments: list[str]) -> None:
    """Refuse the mistakes that Snakemake would answer with a traceback."""
    from winnow.run.config.arguments import config_options, parse_pair
    from winnow.run.config.files import read_config_file

    given = config_options(arguments)
    for word in chain(*given.config):
        parse_pair(word)
    for path in chain(*given.configfile):
        if not path.is_fifo():  # which can be read only once
            read_config_file(path)
    for path in (profile / name for profile in given.profile for name in ("profile.yaml", "config.yaml")):
        if path.is_file():
            read_config_file(path)
    folder = (given.directory or Path()).absolute()
    if folder.is_dir() and not any(os.access(path, os.W_OK) for path in (folder, folder / ".snakemake")):
        raise WinnowError(
            f"{folder} is read-only, and a run keeps its state in .snakemake there. "
            "Run it from a folder that you can write to, or name one with --directory."
        )
