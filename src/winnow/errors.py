"""The error that users are meant to read."""

from collections.abc import Iterator
from contextlib import contextmanager


class WinnowError(Exception):
    """A fault that the user can mend. It names the setting, its value and the remedy; no traceback is shown."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to what fits in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class ModelFault(WinnowError):
    """A fault in a model's config or tensors, found by code that does not know the model's name."""


@contextmanager
def naming_model(model: object) -> Iterator[None]:
    try:
        yield
    except ModelFault as fault:
        raise WinnowError(f"model={model}: {fault}") from fault
