"""Summarise a model's divergence from the original at each held-out token."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import safe_open

from winnow.data.kinds import NO_CALL, Kind
from winnow.report.bootstrap import mean_over_rows, share_over_rows
from winnow.report.statistics import Score
from winnow.report.tables import Row

PLAIN_COLUMNS = ("plain_kl", "plain_kl_p999", "plain_top1_agreement")
_MOST_PROMPT = 0.05  # of a plain text's tokens, such as the BOS between its rows


@dataclass(frozen=True)
class Divergence:
    """A divergence has one entry for each position of one or more held-out sources."""

    kl: np.ndarray
    agrees: np.ndarray  # both models rank the same token first
    is_right: np.ndarray  # this model ranks the data's next token first
    original_is_right: np.ndarray
    kinds: np.ndarray
    rows: np.ndarray
    calls: np.ndarray
    sources: np.ndarray

    @classmethod
    def load(cls, path: Path, keys: Sequence[str]) -> Self:
        """Return the sources with these keys, joined so that no two share a row's number or a call's."""
        with safe_open(path, "numpy") as file:
            parts = {item.name: [file.get_tensor(f"{key}.{item.name}") for key in keys] for item in fields(cls)[:-1]}
        sources = np.repeat(np.arange(len(keys)), list(map(len, parts["kl"])))
        joined = {name: np.concatenate(values) for name, values in parts.items()}
        rows, calls = (joined[name].astype(np.int64) * len(keys) + sources for name in ("rows", "calls"))
        numbers = {"rows": rows, "calls": np.where(joined["calls"] == NO_CALL, NO_CALL, calls)}
        return cls(**joined | numbers | {"kl": joined["kl"].astype(np.float64)}, sources=sources)

    @cached_property
    def answer_kl(self) -> Score | None:
        """The mean over the tokens that the model would generate."""
        return self._answer_mean(self.kl, is_positive=True)

    @cached_property
    def tool_calls(self) -> Score | None:
        """Of the calls that the original reproduces token for token, the share that this model reproduces too."""
        rows, is_reproduced = self._originals_calls
        if not len(rows):
            return None
        places = np.unique(rows, return_inverse=True)[1]
        return share_over_rows(np.bincount(places, is_reproduced), np.bincount(places))

    def minus(self, other: Self) -> Score | None:
        """Return this model's answer KL less the other's, paired on the same rows."""
        return self._answer_mean(self.kl - other.kl)

    def cells(self) -> Row:
        """Return the figures, by their columns in `fidelity.csv`."""
        is_answer = self.kinds != Kind.PROMPT
        cells: Row = {"tokens": len(self.kl), "kl": float(self.kl.mean()), "top1_agreement": float(self.agrees.mean())}
        cells["kl_p999"] = float(np.quantile(self.kl, 0.999))
        cells |= score_cells("answer_kl", self.answer_kl) | {"answer_rows": len(np.unique(self.rows[is_answer]))}
        for name, chosen in {"answer": is_answer, **{kind.name.lower(): self.kinds == kind for kind in Kind}}.items():
            kl = self.kl[chosen]
            cells[f"{name}_tokens"] = len(kl)
            cells.setdefault(f"{name}_kl", float(kl.mean()) if len(kl) else None)
            cells[f"{name}_kl_p99"] = float(np.quantile(kl, 0.99)) if len(kl) else None
        counts = {"tool_calls": len(set(self.calls) - {NO_CALL}), "tool_calls_compared": len(self._originals_calls[0])}
        return cells | counts | score_cells("tool_calls_reproduced", self.tool_calls)

    def plain_cells(self, lengths: Sequence[int]) -> Row:
        """Return the figures of `llama-perplexity` for a plain text in sequences of those lengths, or else nothing.

        It counts the predictions from the second half of each sequence, but for the last.
        """
        counted = np.concatenate([np.isin(np.arange(n), np.arange(n // 2, n - 1)) for n in lengths])
        is_plain = self.kinds[0] != Kind.PROMPT and (self.kinds == Kind.PROMPT).mean() < _MOST_PROMPT
        if not is_plain or not counted.any():
            return {}
        kl, agrees = self.kl[counted], self.agrees[counted]
        figures = (kl.mean(), np.quantile(kl, 0.999), agrees.mean())
        return dict(zip(PLAIN_COLUMNS, map(float, figures), strict=True))

    @cached_property
    def _originals_calls(self) -> tuple[np.ndarray, np.ndarray]:
        """For each call that the original reproduces: its row, and whether this model reproduces it too."""
        in_call = self.calls != NO_CALL
        _, firsts, calls = np.unique(self.calls[in_call], return_index=True, return_inverse=True)
        original, other = (
            np.bincount(calls, ~right[in_call]) == 0 for right in (self.original_is_right, self.is_right)
        )
        return self.rows[in_call][firsts][original], other[original]

    def _answer_mean(self, values: np.ndarray, is_positive: bool = False) -> Score | None:
        if not (is_answer := self.kinds != Kind.PROMPT).any():
            return None
        _, firsts, rows = np.unique(self.rows[is_answer], return_index=True, return_inverse=True)
        return mean_over_rows(
            np.bincount(rows, values[is_answer]), np.bincount(rows), self.sources[is_answer][firsts], is_positive
        )


def score_cells(name: str, score: Score | None) -> Row:
    return {name + ending: getattr(score, ending[1:] or "value", None) for ending in ("", "_low", "_high")}
