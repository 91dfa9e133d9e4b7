"""Keep benchmark tasks out of calibration."""

import re
from collections.abc import Iterable, Iterator

_RUN_LENGTH = 13  # words
_LEAST_NAMES = 5  # a run of numbers, such as 1 to 13, identifies no task


def _runs(text: str) -> Iterator[tuple[str, ...]]:
    words = re.findall(r"\w+", text.lower())
    return zip(*(words[start:] for start in range(_RUN_LENGTH)), strict=False)


class BenchmarkOverlap:
    """Finds text that shares a run of words with a task's prompt or solution. Paraphrases pass."""

    def __init__(self, task_texts: Iterable[str]) -> None:
        self._runs = {
            run
            for text in task_texts
            for run in _runs(text)
            if len({word for word in run if not word.isdigit()}) >= _LEAST_NAMES
        }

    def found_in(self, text: str) -> bool:
        return bool(self._runs) and not self._runs.isdisjoint(_runs(text))
