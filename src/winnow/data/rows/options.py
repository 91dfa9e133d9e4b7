"""Read a multiple-choice question's options, from one cell or from a column each."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from winnow.data.rows.values import RowFault, as_list, as_text, decoded

_COLUMN = re.compile(r"((?:option|opt|op|choice|alternative|answer|ans)?)[ _.-]?\(?([a-z]|\d\d?)[).:]?")
_SERIES = (ascii_lowercase, list(map(str, range(26))), list(map(str, range(1, 27))))


@dataclass(frozen=True)
class Options:
    texts: dict[str, str]  # by letter
    letters: dict[str, str]  # by each other name that an answer may give, in lower case

    @classmethod
    def of_cell(cls, cell: Any) -> "Options":
        """Read a list, lists of texts and labels, or each text by its label. Unless labels are numbers, 0 is first."""
        choices, labels = decoded(cell, "choices"), []
        if isinstance(choices, dict) and "text" in choices:
            labels, choices = as_list(choices.get("label"), "choices"), choices["text"]
        elif isinstance(choices, dict):
            labels, choices = list(choices), list(choices.values())
        texts = as_list(choices, "choices")
        if len(texts) > len(ascii_uppercase):
            raise RowFault(f"it has {len(texts)} choices, and the limit is {len(ascii_uppercase)}. Remove some")
        names = [str(label).lower() for label in labels]
        if set(names) == set(ascii_lowercase[: len(texts)]):  # in any order
            texts, names = [text for _, text in sorted(zip(names, texts, strict=False), key=lambda pair: pair[0])], []
        indices = [] if any(map(str.isdigit, names)) else map(str, range(len(texts)))
        return cls._of(texts, indices, names)

    @classmethod
    def of_columns(cls, labels: Mapping[str, str], cells: Mapping[str, Any], answer: Any) -> "Options | None":
        """Read the columns that `option_columns` found. Two that are named just A and B may be anything else."""
        options = cls._of([cells.get(column) for column in labels], labels.values(), labels)
        is_answered = str(answer).strip().upper() in (*options.texts, *map(str.upper, options.texts.values()))
        return options if is_answered or list(labels) != ["a", "b"] else None

    @classmethod
    def _of(cls, texts: list[Any], *namings: Iterable[str]) -> "Options":
        lettered = {letter: as_text(text, "choices") for letter, text in zip(ascii_uppercase, texts, strict=False)}
        names = {name: letter for naming in namings for name, letter in zip(naming, lettered, strict=False)}
        return cls({letter: text for letter, text in lettered.items() if text.strip()}, names)

    @property
    def lines(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in self.texts.items())

    def spelt_out(self, answer: str, is_number: bool) -> str:
        """Return the option that an answer names, or else the answer.

        An answer that is also the text of an option could mean either, and stays as it is.
        """
        if not is_number and answer.strip() in self.texts.values():
            return answer
        name = answer.strip().lower().removesuffix(".0")  # as pandas writes whole numbers beside a missing one
        letter = self.letters.get(name, name.upper())
        return f"{letter}. {self.texts[letter]}" if letter in self.texts else answer


@lru_cache(256)
def option_columns(columns: tuple[str, ...]) -> dict[str, str]:
    """Return the columns that form a series such as `a`, `b`, `c` or `option 1`, `option 2`, each with its label."""
    by_prefix: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_COLUMN.fullmatch, columns)):
        by_prefix.setdefault(match[1], {})[match[2]] = match[0]
    for found in by_prefix.values():
        for series in _SERIES:
            count = next((at for at, label in enumerate(series) if label not in found), len(series))
            if count > 1:
                return {found[label]: label for label in series[:count]}
    return {}
