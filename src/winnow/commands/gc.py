"""`winnow gc`: list what no kept run needs, and remove it if asked. The tables and damaged/ always stay."""

import argparse
import shutil
from pathlib import Path

from winnow.errors import WinnowError
from winnow.store.checksums import checksum_path
from winnow.store.garbage import adopt_unrecorded, unneeded
from winnow.store.locks import claim_results
from winnow.store.repair import wait_for_orphans


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("winnow gc", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=Path("results"), help="the results folder")
    parser.add_argument("--keep", type=int, metavar="N", help="keep only the latest N runs that wrote checkpoints")
    parser.add_argument("--delete", action="store_true", help="remove what is listed")
    given = parser.parse_args(arguments)
    results = given.results.expanduser()
    if not any(results.glob("runs/*.json")):
        raise WinnowError(f"{results} is not a results folder. Name the one that `results` was set to.")
    if given.keep is not None and given.keep < 1:
        raise WinnowError(f"--keep {given.keep} would keep nothing. Give 1 or more, or delete the folder.")
    claim_results(results)
    wait_for_orphans(results)
    adopt_unrecorded(results)
    garbage, dropped_runs = unneeded(results, given.keep)
    sizes = {path: sum(own.stat().st_size for own in (path, *path.rglob("*")) if own.is_file()) for path in garbage}
    for path, size in sizes.items():
        print(f"{size / 1e9:9.3f} GB  {path}")
    for path in [*garbage, *(checksum_path(results, own) for own in garbage), *dropped_runs] if given.delete else ():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    total = f"{len(garbage)} items, {sum(sizes.values()) / 1e9:.3f} GB"
    print(f"Removed {total}." if given.delete else f"No kept run needs these {total}. Add --delete to remove them.")
