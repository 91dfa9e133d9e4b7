"""Work out how many GPUs vLLM can split a model over, and which groups of weights allow that. It imports no torch.

With tensor parallelism each GPU takes an equal share of the heads, and of the columns of every matrix that writes to
the residual stream. Those columns must be whole groups, since a group has one scale. Expert parallelism leaves the
routed experts whole, and splits all else as before.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

ROW_PARALLEL = re.compile(r".*\.((o|out|down)_proj|w2|dense|output_linear)\.weight")
NODE_GPUS = 8  # the most that a node is assumed to have
USUAL_GPU_BYTES = 80e9  # assumed of a device that can't be asked

_SMALL_GPU_BYTES = 24e9
_VOCABULARY_PADDING = 64
_HEAD_KEYS = re.compile(r"linear_num_(key_|value_)?heads|mamba_(n|num)_heads|o_groups")


def planned_gpus(parameters: int) -> int:
    """Return the most GPUs that a model is commonly served on: the 24 GB ones that hold it in 16 bits, up to a node."""
    return min(NODE_GPUS, 1 << (math.ceil(2 * parameters / _SMALL_GPU_BYTES) - 1).bit_length())


@dataclass(frozen=True)
class Split:
    """A split holds the sizes that tensor parallelism divides."""

    counts: tuple[int, ...]  # of heads, and of the padded vocabulary
    kv_heads: int
    expert_widths: tuple[int, int]  # of an expert's input, and of its inner layer, which is the one that is split
    dense_widths: tuple[int, ...]  # the columns of the other matrices that are split
    group_size: int = 1
    planned: int = 1  # a dense matrix is quantised only if so many GPUs get whole groups of it

    @classmethod
    def of(cls, architecture: Any, shape: Any) -> Self:
        """Return the split of a checkpoint, as it is stored."""
        gate_up, down = (
            architecture.common_form(role, architecture.tensors[role].meta(1)) for role in ("gate_up", "down")
        )
        layers = architecture.model.get_submodule(architecture.stack).named_parameters()
        dense = {tensor.shape[1] for name, tensor in layers if tensor.ndim == 2 and ROW_PARALLEL.fullmatch(name)}
        heads = {size for key, size in architecture.text_config.to_dict().items() if size and _HEAD_KEYS.fullmatch(key)}
        vocabulary = math.ceil(shape.vocabulary / _VOCABULARY_PADDING) * _VOCABULARY_PADDING
        return cls(
            counts=(shape.heads, vocabulary, *sorted(heads)),
            kv_heads=shape.kv_heads,
            expert_widths=(gate_up.shape[2], down.shape[2]),
            dense_widths=tuple(sorted(dense)),
            group_size=math.lcm(*_stated_groups(architecture.config)),
        )

    @classmethod
    def guessed(cls, shape: Any, config: dict[str, Any]) -> Self:
        """Return the split of a model whose tensors were not inspected, from its shape and its config."""
        widths = (shape.width, shape.expert_width), (shape.dense_width,)
        return cls((shape.heads,), shape.kv_heads, *widths, math.lcm(*_stated_groups(config)))

    def in_groups(self, sizes: tuple[int, ...], least: int, planned: int) -> Self:
        """Return the split with the first of the group sizes that gets nearest to `planned` GPUs.

        A size below `least`, which vLLM would not take, is the last resort.
        """
        served = [size for size in sizes if size >= least and not math.gcd(*self.expert_widths) % size] or sizes[-1:]
        group_size = max(served, key=lambda size: math.gcd(self.expert_widths[1] // size, planned))
        return replace(self, group_size=group_size, planned=planned)

    def quantises(self, dense_width: int) -> bool:
        return self.group_size == 1 or dense_width % (self.group_size * self.planned) == 0

    def allows(self, gpus: int, expert_parallel: bool = False) -> bool:
        """Return whether vLLM takes that tensor-parallel size. Key-value heads are shared out, or copied equally."""
        shares = [width // self.group_size if self.quantises(width) else width for width in self.dense_widths]
        shares += [] if expert_parallel else [self.expert_widths[1] // self.group_size]
        return math.gcd(*self.counts, *shares) % gpus == 0 and 0 in (self.kv_heads % gpus, gpus % self.kv_heads)


def _stated_groups(entry: Any, is_quantisation: bool = False) -> Iterator[int]:
    """Yield every size of a group or block that a config's `quantization_config` names."""
    for key, value in entry.items() if isinstance(entry, dict) else ():
        if is_quantisation and value and key in ("group_size", "weight_block_size", "block_structure"):
            yield from (size for size in (value if isinstance(value, list) else [value]) if size > 0)
        yield from _stated_groups(value, is_quantisation or key == "quantization_config")
