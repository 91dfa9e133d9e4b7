"""`winnow ARGS`: the packaged workflow, from any folder, with Snakemake's arguments. Also the commands below."""

import importlib
import os
import sys

from winnow.bundled import workflow_folder
from winnow.errors import WinnowError

_COMMANDS = ("chat", "gc", "init", "synth")


def main() -> None:
    arguments = sys.argv[1:]
    if arguments in (["-h"], ["--help"]):
        print(f"Commands, each with its own --help: winnow {', '.join(_COMMANDS)}. Otherwise:\n", flush=True)
    if not arguments or arguments[0] not in _COMMANDS:
        snakefile = str(workflow_folder() / "Snakefile")
        os.execv(sys.executable, [sys.executable, "-m", "snakemake", *arguments, "--snakefile", snakefile])
    try:
        importlib.import_module(f"winnow.commands.{arguments[0]}").main(arguments[1:])
    except WinnowError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
