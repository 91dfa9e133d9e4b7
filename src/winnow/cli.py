"""`winnow ARGS`: the packaged workflow, from any folder, with Snakemake's arguments. Also `winnow synth`."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from winnow.errors import WinnowError
from winnow.synth import command as synth


def main() -> None:
    if sys.argv[1:2] != ["synth"]:
        _run_workflow()
    try:
        synth.main(sys.argv[2:])
    except WinnowError as error:
        sys.exit(f"Error: {error}")


def _run_workflow() -> NoReturn:
    package = Path(__file__).parent
    checkout = package.parents[1]
    # In an editable install the checkout is the workflow; a wheel carries a copy.
    home = checkout if package.parent.name == "src" else package / "bundle"
    command = [sys.executable, "-m", "snakemake", *sys.argv[1:], "--snakefile", str(home / "Snakefile")]
    os.execv(sys.executable, command)
