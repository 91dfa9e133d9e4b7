"""`winnow init`: write a commented config and the profiles into a folder, where `winnow` will find them."""

import argparse
import re
from pathlib import Path

from winnow.bundled import LOCAL_CONFIG, workflow_folder
from winnow.data import self_generated
from winnow.methods.catalog import BEST_METHOD
from winnow.storage import write_text


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("winnow init", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="by default, the current one")
    folder, home = parser.parse_args(arguments).folder.expanduser(), workflow_folder()
    files = {folder / LOCAL_CONFIG: _with_best_settings((home / "config" / "config.yaml").read_text(encoding="utf-8"))}
    for path in sorted(home.glob("profiles/*/config.yaml")):
        files[folder / path.relative_to(home)] = path.read_text(encoding="utf-8")
    for target, text in files.items():
        if target.exists():
            print(f"Kept {target}, which is there already")
        else:
            write_text(target, text)
            print(f"Wrote {target}")


def _with_best_settings(config: str) -> str:
    """Return the bundled config with the best method and a general mix. Its defaults must stay as released."""
    config = re.sub(r"^# method: \w+$", f"method: {BEST_METHOD}", config, flags=re.MULTILINE)
    return re.sub(r"^dataset: \S+$", rf"\g<0>,{self_generated.NAME}:4", config, flags=re.MULTILINE)
