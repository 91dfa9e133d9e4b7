"""A plan: which experts stay in each layer."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from winnow.storage import read_record, write_record


class LayerPlan(BaseModel, frozen=True):
    keep: list[int]  # original expert ids, ascending
    scores: list[float] | None = None  # why: one per original expert, and higher stays


class Plan(BaseModel, frozen=True):
    experts: int  # left in every layer
    layers: dict[int, LayerPlan]  # by decoder layer index
    mtp: Literal["prune", "drop"] = "prune"
    mtp_layers: dict[int, LayerPlan] = {}

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def save(self, path: Path) -> None:
        write_record(path, self.as_json())

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.model_validate(read_record(path))
