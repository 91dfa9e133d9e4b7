"""`winnow gc`: list what no kept run needs, and remove it with --delete. The tables and damaged/ always stay."""

import argparse
import shutil
from collections import Counter
from pathlib import Path

from winnow.errors import WinnowError
from winnow.run import migration
from winnow.run.pipeline import stored_artifacts
from winnow.store.checksums import checksum_path
from winnow.store.contents import subject_path
from winnow.store.garbage import recorded_runs, unneeded
from winnow.store.locks import claim_results, wait_for_orphans


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("winnow gc", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=Path("results"), help="the results folder")
    parser.add_argument("--keep", type=int, metavar="N", help="keep only the latest N finished runs")
    parser.add_argument("--delete", action="store_true", help="remove what is listed")
    given = parser.parse_args(arguments)
    results = given.results.expanduser()
    if not any(results.glob("runs/*.json")):
        raise WinnowError(f"{results} is not a results folder. Name the one that `results` was set to.")
    if given.keep is not None and given.keep < 1:
        raise WinnowError(f"--keep {given.keep} would keep nothing. Give 1 or more, or delete the folder.")
    if given.delete:
        claim_results(results)
        wait_for_orphans(results)
        migration.migrate_folder(results)
    stored, runs = stored_artifacts(results), recorded_runs(results, migration.earlier_runs(results))
    garbage, dropped_runs = unneeded(stored, runs, given.keep)
    kept = f"{len(runs) - len(dropped_runs)} of {len(runs)} runs"
    looked_at = f"Looked at {len(stored.paths())} artifacts in {results}, for {kept}."
    sizes = _freed_bytes(garbage)
    for path, size in sizes.items():
        print(f"{size / 1e9:9.3f} GB  {path}")
    total = f"{len(garbage)} items, {sum(sizes.values()) / 1e9:.3f} GB"
    if given.delete:
        seals = [seal(results, path) for path in garbage for seal in (checksum_path, subject_path)]
        _remove([*garbage, *seals, *dropped_runs])
        print(f"{looked_at} Removed {total}.")
    elif garbage:
        print(f"{looked_at} No kept run needs these {total}. Add --delete to remove them.")
    else:
        print(f"{looked_at} They need all of them. To keep fewer runs, add --keep N.")


def _freed_bytes(artifacts: list[Path]) -> dict[Path, int]:
    """Return what deleting each frees, in this order. A file with hard links counts when its last one goes."""
    sizes, removed_links = dict.fromkeys(artifacts, 0), Counter[tuple[int, int]]()
    for artifact in artifacts:
        for status in (file.stat() for file in (artifact, *artifact.rglob("*")) if file.is_file()):
            removed_links[inode := (status.st_dev, status.st_ino)] += 1
            sizes[artifact] += status.st_size if removed_links[inode] == status.st_nlink else 0
    return sizes


def _remove(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
