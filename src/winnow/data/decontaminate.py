"""Keep benchmark tasks out of calibration."""

import re
from collections.abc import Iterable, Iterator

_RUN_LENGTH = 13  # words
_BLOCK = 7  # a run covers a whole block, wherever the text is cut into blocks of this length
_LEAST_NAMES = 5  # a run of numbers, such as 1 to 13, identifies no task
_WORD_BYTES = re.sub(rb"\W", b" ", bytes(range(256))).lower()


def _words(text: str) -> list[bytes]:
    """The tasks are in English, so ASCII will do, which is several times faster."""
    return text.encode("ascii", "replace").translate(_WORD_BYTES).split()


def _runs(words: list[bytes], length: int) -> Iterator[tuple[bytes, ...]]:
    return zip(*(words[start:] for start in range(length)), strict=False)


class BenchmarkOverlap:
    """Finds text that shares a run of words with a task's prompt or solution, or holds all of a shorter prompt.

    Paraphrases pass.
    """

    def __init__(self, prompts: Iterable[str], solutions: Iterable[str] = ()) -> None:
        asked = [_words(prompt) for prompt in prompts]
        texts = [*asked, *map(_words, solutions)]
        runs = (run for words in texts for run in _runs(words, _RUN_LENGTH))
        self._runs = {run for run in runs if len({word for word in run if not word.isdigit()}) >= _LEAST_NAMES}
        self._blocks = {block for words in texts for block in _runs(words, _BLOCK)}
        self._short = [b" ".join(words) for words in asked if words and len(words) < _RUN_LENGTH]

    def found_in(self, text: str) -> bool:
        words = _words(text) if self._runs or self._short else []
        blocks = zip(*[iter(words)] * _BLOCK, strict=False)
        if not (self._blocks.isdisjoint(blocks) or self._runs.isdisjoint(_runs(words, _RUN_LENGTH))):
            return True
        return any(map(b" ".join(words).__contains__, self._short))
