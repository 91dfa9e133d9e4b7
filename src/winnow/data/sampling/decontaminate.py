"""Keep benchmark tasks out of calibration."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

_RUN_LENGTH = 13  # words
_BLOCK = 7  # a run covers a whole block, wherever the text is cut into blocks of this length
_LEAST_NAMES = 5  # a run of numbers, such as 1 to 13, identifies no task
_PART_BYTES = 2**18  # of text that is split into words at once
_WORD_BYTES = re.sub(rb"\W", b" ", bytes(range(256))).lower()


def _words(text: str) -> list[bytes]:
    """Return the text's words in lower case. The tasks are in English, so ASCII will do, and is much faster."""
    return _spaced(text).split()


def _spaced(text: str) -> bytes:
    return text.encode("ascii", "replace").translate(_WORD_BYTES)


def _overlapping_parts(text: str) -> Iterator[list[bytes]]:
    """Yield the text's words in lists of bounded size, so that every run is whole in one."""
    spaced, start = _spaced(text) + b" ", 0
    words: list[bytes] = []
    while start < len(spaced):
        end = spaced.index(b" ", min(start + _PART_BYTES, len(spaced) - 1)) + 1
        words, start = words[1 - _RUN_LENGTH :] + spaced[start:end].split(), end
        yield words


def _phrase(words: list[bytes]) -> bytes:
    return b" " + b" ".join(words) + b" "


def _runs(words: list[bytes], length: int) -> Iterator[tuple[bytes, ...]]:
    return zip(*(words[start:] for start in range(length)), strict=False)


class BenchmarkOverlap:
    """A BenchmarkOverlap finds text that quotes a benchmark's task.

    That is text which shares a run of words with a prompt or solution, or holds all of a shorter prompt.
    Paraphrases pass.
    """

    def __init__(self, prompts: Iterable[str], solutions: Iterable[str] = ()) -> None:
        # An MBPP prompt is a statement and an example, and is often quoted without the example.
        prompt_words = [_words(form) for prompt in prompts for form in {prompt, prompt.partition("\nassert")[0]}]
        texts = [*prompt_words, *map(_words, solutions)]
        runs = (run for words in texts for run in _runs(words, _RUN_LENGTH))
        self._runs = {run for run in runs if len({word for word in run if not word.isdigit()}) >= _LEAST_NAMES}
        self._blocks = {block for words in texts for block in _runs(words, _BLOCK)}
        self._short: dict[bytes, list[bytes]] = defaultdict(list)  # by their first words, which most share
        for words in prompt_words:
            if 0 < len(words) < _RUN_LENGTH:
                self._short[_phrase(words[:2])].append(_phrase(words))

    def found_in(self, text: str) -> bool:
        return bool(self._runs or self._short) and any(map(self._found_among, _overlapping_parts(text)))

    def _found_among(self, words: list[bytes]) -> bool:
        blocks = zip(*[iter(words)] * _BLOCK, strict=False)
        if not (self._blocks.isdisjoint(blocks) or self._runs.isdisjoint(_runs(words, _RUN_LENGTH))):
            return True
        phrase = _phrase(words)
        return any(
            prompt in phrase for opening, prompts in self._short.items() if opening in phrase for prompt in prompts
        )
