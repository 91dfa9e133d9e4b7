"""`winnow ARGS`: the packaged workflow, from any folder, with Snakemake's arguments."""

import os
import sys
from pathlib import Path


def main() -> None:
    package = Path(__file__).parent
    checkout = package.parents[1]
    # In an editable install the checkout is the workflow; a wheel carries a copy.
    home = checkout if package.parent.name == "src" else package / "bundle"
    command = [sys.executable, "-m", "snakemake", *sys.argv[1:], "--snakefile", str(home / "Snakefile")]
    os.execv(sys.executable, command)
