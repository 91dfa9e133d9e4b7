"""Define what a format and a container are. This module imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel

from winnow.errors import WinnowError
from winnow.model import hub
from winnow.model.architecture.layout import Layout
from winnow.model.architecture.split import Split
from winnow.model.resolved import Original

if TYPE_CHECKING:
    import torch

    from winnow.model.checkpoint.tensor_map import TensorMap
    from winnow.model.codecs.grid import GridCodec
    from winnow.quantise.containers.targets import Targets

Record = dict[str, Any]  # a checkpoint's winnow.json

USUAL_CONTEXT = 4096  # tokens. Unless it is given one, llama.cpp reserves the longest that the model knows.


@dataclass(frozen=True)
class Format:
    """A format is one value of the setting `format`: a codec, or a mix of them, in a container."""

    name: str
    container: "Container"
    reads_data: bool = False  # it is made with calibration data
    needs_data: bool = False  # and can't be made without
    rounds_inputs: bool = False  # its runtime rounds each matrix's inputs to FP8, which Winnow's engine must imitate
    for_budget: bool = True  # `fit_gb` tries it unasked, unless `auto` takes its place
    fills_budget: bool = False  # its size is `fit_gb`, which Winnow spends tensor by tensor
    has_any_size: bool = False  # from 2 bits to 8, so that no other format of its runtime need be tried
    is_allocatable: bool = False  # Winnow's quantiser can write a GGUF file of its size
    copies: str | None = None  # an original's quantisation, whose experts it stores without rounding them again
    aliases: tuple[str, ...] = ()
    # The rest is for a format whose weights Winnow rounds itself.
    codec: str | None = None  # a `GridCodec` in `model.codecs`, as `module:Class`
    bits: float = 0  # a weight at most, with its share of the scales
    group_sizes: tuple[int, ...] = ()  # the columns that may share a scale, the cheapest first; 1 for a whole row
    least_served_group: int = 1  # that vLLM's kernels take
    has_global_scale: bool = False  # for each matrix
    preset: str = ""  # compressed-tensors' name for the numbers
    packing: str = ""  # and for their bytes

    @property
    def note(self) -> str | None:
        """What a reader of its measurements must be told."""
        rounding = f"Figures for {self.name} include the rounding of activations that vLLM does."
        return rounding if self.rounds_inputs else self.container.note

    @property
    def stock_mix(self) -> str:
        """For a GGUF format, llama-quantize's mix that says which tensors are quantised."""
        return "Q4_K_M" if self.fills_budget else self.name

    def is_allocated(self, quantiser: str) -> bool:
        """Return whether it is a GGUF file in which Winnow chooses each tensor's type, under that setting."""
        return self.is_allocatable and (self.fills_budget or quantiser == "winnow")

    def make_codec(self, dtype: "torch.dtype", group_size: int) -> "GridCodec":
        """Return its codec for a model of that type, with one of `group_sizes`."""
        return resolve_name(f"winnow.model.codecs.{self.codec}")(dtype, group_size if group_size > 1 else None)

    def split(self, original: Split, planned: int) -> Split:
        """Return the sizes that tensor parallelism divides, in a checkpoint that is made for so many GPUs."""
        return original.in_groups(self.group_sizes, self.least_served_group, planned) if self.group_sizes else original


class Sizing(BaseModel, frozen=True):
    """A sizing asks how large a model would be with some numbers of experts."""

    model: Original
    counts: list[int]  # of experts in each layer; the last is all of them
    keeps_mtp: bool = True  # where experts are removed; otherwise those layers always stay
    gguf_converter: str | None = None
    quantiser: str
    tensor_types: list[tuple[str, str]] = []

    @cached_property
    def stored(self) -> "TensorMap":
        """The model's tensors, which takes torch."""
        return hub.tensor_map(self.model.name, self.model.commit, self.model.trust_remote_code)


class FormatSizes(BaseModel):
    """What a format gives for one model, or why the model can't take it."""

    size_bytes: dict[int, int] = {}  # by the experts in each layer; the least, for a format that fills a budget
    most_bytes: dict[int, int] = {}  # that such a format can use
    projector_bytes: int = 0  # of each of those sizes, in an mmproj file
    projector_fault: str | None = None  # why the model's towers get no such file
    runtimes: list[str] = []
    fault: str | None = None
    refusals: dict[int, str] = {}  # why it can't be had with some numbers of experts


class Serving(BaseModel, frozen=True):
    """Says what a command that serves a checkpoint may take."""

    context: int | None = None
    gpu_bytes: float = 0  # of one GPU, where that is known
    gpu_share: float | None = None  # that vLLM may take of that GPU, where `vram_gb` named less than it has
    gpu_room: float | None = None  # for weights, where the memory was named; 0 if none of it is a GPU's
    limits_host: bool = False
    host_layers: int = 0  # the first, whose experts stay in host memory


class Container(ABC):
    """A container is a kind of checkpoint: its files, its tensors' names, and the runtimes that load it."""

    name: ClassVar[str]
    runtimes: ClassVar[tuple[str, ...]]  # that may load it; a model or a codec can rule some out
    quantises: ClassVar[bool] = True  # false if the weights stay as the original has them
    in_engine: ClassVar[bool] = True  # Winnow's engine runs it; otherwise it is measured through its runtime's server
    programs: ClassVar[tuple[str, ...]] = ()  # that make and serve it, beyond Winnow's own environment
    note: ClassVar[str | None] = None  # on its measurements

    def check_tools(self, gguf_converter: str | None) -> None:  # noqa: B027 (most need none)
        """Raise unless the programs that make and check it are at hand."""

    def targets(self, stored: "TensorMap", format: Format, gpus: int | None = None) -> "Targets":
        """Return what `write_quantised` stores of a checkpoint, which should split over so many GPUs."""
        raise WinnowError(f"format={format.name} has no safetensors files that Winnow rounds.")

    @abstractmethod
    def predict(self, formats: Sequence[Format], sizing: Sizing) -> dict[str, FormatSizes]:
        """Return the sizes in some of its formats, by name. It reads no weights."""

    def placed(self, serving: Serving, folder: Path, record: Record) -> Serving:
        """Return `serving` with what one checkpoint needs to fit in its memory."""
        return serving

    @abstractmethod
    def serving_commands(self, folder: Path, record: Record, layout: Layout | None, serving: Serving) -> dict[str, str]:
        """Return the command for each runtime that takes a checkpoint. `layout` is the original's, if it is known."""

    def gpu_flags(self, record: Record, layout: Layout | None) -> dict[int, list[str]]:
        """Return vLLM's flags for each number of a node's GPUs that it can split a checkpoint over."""
        return {}

    @abstractmethod
    def library(self, record: Record) -> str:
        """Return the `library_name` of a checkpoint's card on the Hub."""
