"""Check that the user's files which a job reads are still those that its fingerprint stands for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from winnow.errors import WinnowError
from winnow.model.checkpoint.headers import CONFIG, any_weight_files, companion_files
from winnow.run.resolve.run import Run
from winnow.stages.base.stage import Stage
from winnow.store.files import checking_writes, file_stamp
from winnow.store.pins import file_sha256


class InputChanged(WinnowError):
    def __init__(self, path: Path, event: str) -> None:
        super().__init__(
            f"{path} was {event} during the run, so nothing that this job made since then is kept. "
            "Run the same command again, and leave its input files as they are until it ends."
        )


@contextmanager
def with_unchanged_inputs(run: Run, stage: Stage) -> Iterator[None]:
    """Refuse changed input files now, and before each file or folder that the block writes takes its name.

    So whatever is stored, saved progress included, was computed before any change.
    """
    hashed = run.hashed_files
    stamps = {path: _stamp(path) for path in _input_files(run, stage) if path in hashed}
    for path, stamp in stamps.items():  # a file that was only touched, or that this host dates otherwise, will do
        if stamp != hashed[path].stamp and file_sha256(path) != hashed[path].sha256:
            raise InputChanged(path, "changed")

    def check() -> None:
        # Hashing again would not do here, since the job may have read a change that has been undone.
        for path, stamp in stamps.items():
            if _stamp(path) != stamp:
                raise InputChanged(path, "changed or touched")
        if added := _input_files(run, stage) - stamps.keys():
            raise InputChanged(min(added), "added")

    check()
    try:
        with checking_writes(check):
            yield
    except Exception:
        check()  # a change is the likelier cause, and has the simpler remedy
        raise


def _input_files(run: Run, stage: Stage) -> set[Path]:
    """Return the files that a job may read, as they are listed now: its data, and all that is hashed but rows."""
    if not stage.reads_models:
        return stage.data_files()
    rows = {file for source in (*run.sources, *run.heldout, *run.off_calibration) for file in source.files}
    files = run.hashed_files.keys() - rows
    for model in (run.model, *run.compared.values()):
        if not model.commit and (folder := model.folder()) / CONFIG in run.hashed_files:
            files |= {folder / name for name in (*companion_files(folder), *any_weight_files(folder))}
    return files | stage.data_files()


def _stamp(path: Path) -> list[int]:
    try:
        return file_stamp(path)
    except FileNotFoundError:
        raise InputChanged(path, "removed") from None
