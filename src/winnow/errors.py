"""The error that users are meant to read."""


class WinnowError(Exception):
    """A fault that the user can mend. It names the setting, its value and the remedy; no traceback is shown."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to what fits in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
