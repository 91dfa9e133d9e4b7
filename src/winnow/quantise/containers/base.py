"""Define what a format and a container are. This module imports no torch."""

from dataclasses import dataclass
from typing import ClassVar

from winnow.model.architecture.split import Split


@dataclass(frozen=True)
class Format:
    """A format is one value of the setting `format`: a codec, or a mix of them, in a container."""

    name: str
    container: "Container"
    reads_data: bool = False  # it is made with calibration data
    needs_data: bool = False  # and can't be made without
    rounds_inputs: bool = False  # its runtime rounds each matrix's inputs to FP8, which Winnow's engine must imitate
    for_budget: bool = True  # `fit_gb` tries it unasked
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

    def split(self, original: Split, planned: int) -> Split:
        """Return the sizes that tensor parallelism divides, in a checkpoint that is made for so many GPUs."""
        return original.in_groups(self.group_sizes, self.least_served_group, planned) if self.group_sizes else original


class Container:
    """A container is a kind of checkpoint: its files, its tensors' names, and the runtimes that load it."""

    name: ClassVar[str]
    runtimes: ClassVar[tuple[str, ...]]  # that may load it; a model or a codec can rule some out
    quantises: ClassVar[bool] = True  # false if the weights stay as the original has them
    in_engine: ClassVar[bool] = True  # Winnow's engine runs it; otherwise it is measured through its runtime's server
