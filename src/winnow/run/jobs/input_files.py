"""Check that the user's files which a job reads are still those that its fingerprint stands for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from winnow.errors import WinnowError
from winnow.stages.pipeline.artifact import Stage
from winnow.store.files import checking_writes, file_stamp
from winnow.store.pins import file_sha256


class InputChanged(WinnowError):
    def __init__(self, path: Path, event: str) -> None:
        super().__init__(
            f"{path} was {event} during the run, so nothing that this job made since then is kept. "
            "Run the same command again, and leave its input files as they are until it ends."
        )


@contextmanager
def with_unchanged_inputs(stage: Stage) -> Iterator[None]:
    """Refuse changed input files now, and before each file or folder that the block writes takes its name.

    So whatever is stored, saved progress included, was computed before any change.
    """
    hashed = stage.run.hashed_files
    stamps = {path: _stamp(path) for path in stage.input_files() if path in hashed}
    for path, stamp in stamps.items():  # a file that was only touched, or that this host dates otherwise, will do
        if stamp != hashed[path].stamp and file_sha256(path) != hashed[path].sha256:
            raise InputChanged(path, "changed")

    def check() -> None:
        # Hashing again would not do here, since the job may have read a change that has been undone.
        for path, stamp in stamps.items():
            if _stamp(path) != stamp:
                raise InputChanged(path, "changed or touched")
        if added := stage.input_files() - stamps.keys():
            raise InputChanged(min(added), "added")

    check()
    try:
        with checking_writes(check):
            yield
    except Exception:
        check()  # a change is the likelier cause, and has the simpler remedy
        raise


def _stamp(path: Path) -> list[int]:
    try:
        return file_stamp(path)
    except FileNotFoundError:
        raise InputChanged(path, "removed") from None
