"""`winnow init`: write a commented config and the profiles into a folder, where `winnow` will find them."""

import argparse
from pathlib import Path

from winnow.bundled import LOCAL_CONFIG, workflow_folder
from winnow.store.files import write_text


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("winnow init", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="by default, the current one")
    folder, home = parser.parse_args(arguments).folder.expanduser(), workflow_folder()
    files = {folder / LOCAL_CONFIG: (home / "config" / "config.yaml").read_text(encoding="utf-8")}
    for path in sorted(home.glob("profiles/*/config.yaml")):
        files[folder / path.relative_to(home)] = path.read_text(encoding="utf-8")
    for target, text in files.items():
        if target.exists():
            print(f"Kept {target}, which is there already")
        else:
            write_text(target, text)
            print(f"Wrote {target}")
