"""Define a plan, which says which experts stay or merge in each layer."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from winnow.store.files import read_record, write_record

ALIGNMENTS = "alignments.safetensors"  # beside an aligned plan: by layer, each expert's order of neurons


class LayerPlan(BaseModel, frozen=True):
    keep: list[int]  # original expert ids, ascending. In a merge, those whose router rows stay.
    groups: list[list[int]] | None = None  # a merge: each kept expert becomes the mean of its group
    weights: list[list[float]] | None = None  # of each member in that mean
    substitutes: dict[int, list[int]] | None = (
        None  # in a hash-routed layer, by removed expert: K survivors, best first
    )
    # Why, per original expert
    scores: list[float] | None = None
    routed: list[int] | None = None  # calibration tokens
    protected: list[int] | None = None
    error: float | None = None  # that `reconstruct` predicts


class Plan(BaseModel, frozen=True):
    experts: int  # left in every layer
    layers: dict[int, LayerPlan]  # by decoder layer index
    aligned: bool = False
    mtp: Literal["prune", "drop"] = "prune"
    mtp_layers: dict[int, LayerPlan] = {}

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def save(self, path: Path) -> None:
        write_record(path, self.as_json())

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.model_validate(read_record(path))
