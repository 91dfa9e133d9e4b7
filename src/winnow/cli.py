"""`winnow ARGS`: the packaged workflow, from any folder, with Snakemake's arguments. Also the commands below."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from winnow import chat
from winnow.errors import WinnowError
from winnow.synth import command as synth

_COMMANDS = {"chat": chat.main, "synth": synth.main}


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in _COMMANDS:
        _run_workflow()
    try:
        _COMMANDS[sys.argv[1]](sys.argv[2:])
    except WinnowError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _run_workflow() -> NoReturn:
    package = Path(__file__).parent
    checkout = package.parents[1]
    # In an editable install the checkout is the workflow; a wheel carries a copy.
    home = checkout if package.parent.name == "src" else package / "bundle"
    command = [sys.executable, "-m", "snakemake", *sys.argv[1:], "--snakefile", str(home / "Snakefile")]
    os.execv(sys.executable, command)
