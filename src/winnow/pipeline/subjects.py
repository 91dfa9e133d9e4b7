"""The models of a run, and what is measured on each."""

from dataclasses import dataclass
from typing import Any

from winnow.resolve.run import Model


@dataclass(frozen=True)
class Variant:
    """One smaller model, with the keys of its artifacts."""

    method: str
    ratio: float
    groups: int  # distinct experts per layer
    experts: int  # stored per layer, which is more only with merge_keep_router
    settings: dict[str, Any]  # those that decide it, besides calibration
    plan: str  # shared by a method and its +refit
    refit: str | None
    checkpoint: str
    fidelity: str

    @property
    def is_smaller(self) -> bool:
        return self.groups == self.experts


@dataclass(frozen=True)
class Subject:
    """A row of the summary: the original, a smaller model, or one of `compare`."""

    method: str  # for the others, `baseline` and `compare`
    name: str  # as the user wrote it
    model: Model  # for a smaller model, its original
    variant: Variant | None
    stem: str  # of its artifacts' names
    source: tuple[str, str]  # the kind and key of the artifact that stands for its weights

    @property
    def label(self) -> str:
        if self.variant:
            return f"{self.method} {self.variant.ratio}"
        return "original" if self.method == "baseline" else self.name

    @property
    def identity(self) -> list[str]:
        weights = (self.variant.refit or self.variant.plan) if self.variant else self.model.weights
        return [weights, self.model.tokenizer, self.model.generation]


@dataclass(frozen=True)
class Evaluation:
    """One model on one benchmark, with the keys of its artifacts."""

    subject: Subject
    benchmark: str
    answers: str
    grades: str


@dataclass(frozen=True)
class Harness:
    """One model on all of lm_eval_tasks, which it is loaded for once."""

    subject: Subject
    key: str  # of the manifest
    scores: dict[str, str]  # by task, the key of its record
