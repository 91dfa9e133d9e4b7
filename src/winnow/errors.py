"""These are the errors that users are meant to read."""

from collections.abc import Iterator
from contextlib import contextmanager


class WinnowError(Exception):
    """Reports a fault that the user can mend: the setting, its value and the remedy. No traceback is shown."""


def first_line(error: BaseException) -> str:
    """Return a library's error, cut down to what fits in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class ModelFault(WinnowError):
    """Reports a fault in a model's config or tensors. `naming_model` adds the model's name to the message."""

    model: str | None = None

    def __str__(self) -> str:
        return super().__str__() if self.model is None else f"model={self.model}: {super().__str__()}"


class Unsupported(ModelFault):
    """Reports an architecture or a quantisation that Winnow can't compress, in a model that may well be sound."""


@contextmanager
def naming_model(model: object) -> Iterator[None]:
    """Put the model's name in the message of a `ModelFault` that is raised within, unless it has one."""
    try:
        yield
    except ModelFault as fault:
        fault.model = fault.model or str(model)
        raise
