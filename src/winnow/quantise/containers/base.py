"""Define what a format and a container are. This module imports no torch."""

from dataclasses import dataclass
from typing import ClassVar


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


class Container:
    """A container is a kind of checkpoint: its files, its tensors' names, and the runtimes that load it."""

    runtimes: ClassVar[tuple[str, ...]]  # that may load it; a model or a codec can rule some out
    quantises: ClassVar[bool] = True  # false if the weights stay as the original has them
    in_engine: ClassVar[bool] = True  # Winnow's engine runs it; otherwise it is measured through its runtime's server
