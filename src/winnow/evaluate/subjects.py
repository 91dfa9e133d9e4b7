"""Define the models that a run measures: the original, its smaller variants, and those in `compare`."""

from pathlib import Path

from pydantic import BaseModel

from winnow.model.resolved import Model
from winnow.quantise.containers.base import Format
from winnow.quantise.formats import FORMATS, GGUF, SOURCE


class Variant(BaseModel, frozen=True):
    """One smaller model: a plan, the steps that follow it, and a format."""

    planner: str  # the method that chooses the experts
    steps: tuple[str, ...]  # `plan`, and then one for each suffix of the method, such as `refit`; none for ratio 0
    ratio: float
    groups: int  # distinct experts per layer
    experts: int  # stored per layer, which is more only with merge_keep_router
    original_experts: int
    parameters: int
    has_rival_methods: bool = False  # in its run, so that its label names its method
    format: str = SOURCE.name
    predicted_bytes: int = 0  # 0 where it is not known
    projector_bytes: int = 0  # of those, in an mmproj file
    projector_fault: str | None = None  # why the original's towers get no such file

    @property
    def identity(self) -> list[object]:
        size = [self.predicted_bytes] if self.stored_as.fills_budget else []
        format = [self.format, *size, *["mmproj"] * bool(self.projector_bytes)] if self.is_quantised else []
        return [self.method, self.groups, self.experts, *format]

    @property
    def stored_as(self) -> Format:
        """The row of its format."""
        return FORMATS[self.format]

    @property
    def is_quantised(self) -> bool:
        return self.stored_as.container.quantises

    @property
    def unquantised(self) -> "Variant":
        """What all formats of this variant are made from."""
        sizes = {"predicted_bytes": 0, "projector_bytes": 0, "projector_fault": None}
        return self.model_copy(update={"format": SOURCE.name, **sizes})

    @property
    def method(self) -> str:
        return "+".join([self.planner, *self.steps[1:]])

    @property
    def bits(self) -> float:
        """Of a weight on average, or 0 where the size is not known."""
        return 8 * self.predicted_bytes / self.parameters

    @property
    def label(self) -> str:
        """What it is called, such as `21 of 32 experts, 2.8 bits`."""
        kept = f"{self.groups} of" if self.steps else "all"
        method = f" by {self.method}" if self.steps and self.has_rival_methods else ""
        bits, format = f"{self.bits:.1f} bits" * bool(self.bits), self.format * (not self.stored_as.fills_budget)
        stored = f", {' in '.join(filter(None, (bits, format)))}" if self.is_quantised else ""
        return f"{kept} {self.original_experts} experts{method}{stored}"

    @property
    def is_smaller(self) -> bool:
        return self.groups == self.experts

    def first_steps(self, count: int) -> "Variant":
        return self.unquantised.model_copy(update={"steps": self.steps[:count]})


class Subject(BaseModel, frozen=True):
    """A row of the summary: the original, a smaller model, or one of `compare`."""

    method: str  # `baseline` for the original, and `compare` for another model
    name: str  # as the user wrote it
    model: Model  # for a smaller model, its original
    variant: Variant | None = None

    @property
    def identity(self) -> list[object]:
        return [self.model.identity, self.variant.identity if self.variant else None]

    @property
    def label(self) -> str:
        if self.variant:
            return self.variant.label
        if self.model.gguf_files and not self.model.commit:
            return Path(self.name).name
        return "original" if self.method == "baseline" else self.name

    @property
    def stem(self) -> str:
        """The start of its artifacts' names."""
        if self.method == "compare":
            return self.model.short_name
        if not (variant := self.variant):
            return f"{self.model.short_name}-original"
        format = [variant.format] if variant.is_quantised else []
        return "-".join([self.model.short_name, *format, variant.method, str(variant.ratio)])

    @property
    def stored_as(self) -> Format:
        """The row of its format. A model that Winnow did not write is as its source has it."""
        return self.variant.stored_as if self.variant else SOURCE

    @property
    def rounds_inputs(self) -> bool:
        """Whether it is measured with its matrices' inputs rounded to FP8, as it is served.

        An original and what keeps its format are not: that rounding is no part of what pruning costs.
        """
        return self.stored_as.rounds_inputs if self.variant else self.model.rounds_inputs

    @property
    def in_engine(self) -> bool:
        """Whether Winnow's engine can run it, and not only its runtime's server."""
        return self.stored_as.container.in_engine and not self.model.gguf_files

    @property
    def is_gguf(self) -> bool:
        """Whether `llama-server` runs it. Only the code that drives that program asks."""
        return self.stored_as.container is GGUF or bool(self.model.gguf_files)
