"""Round the inputs of quantised matrices to FP8, as vLLM does where a checkpoint asks for that."""

from types import MethodType
from typing import Any
from weakref import proxy

from torch import Tensor, nn
from torch.nn.functional import pad

from winnow.model.architecture.config import fp8_input_group
from winnow.model.checkpoint.tensor_map import TensorMap
from winnow.model.codecs.fp8 import LARGEST_FLOAT8, to_float8

_LEAST_SCALE = 1 / (LARGEST_FLOAT8 * 512)  # vLLM's


def round_inputs(layer: nn.Module, index: int, stored: TensorMap) -> None:
    """Make a decoder layer round the inputs of the matrices that are stored quantised, if the config says so."""
    architecture = stored.architecture
    if (group := fp8_input_group(architecture.config)) is None:
        return

    def round_first(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return _rounded(arguments[0], group), *arguments[1:]

    for path, module in layer.named_modules(prefix=f"{architecture.stack}.{index}"):
        if isinstance(module, nn.Linear) and stored.is_quantised(f"{path}.weight"):
            module.register_forward_pre_hook(round_first)
    if index in architecture.moe_layers and stored.tensors[stored.experts[index]["down"].names[0]].codec:
        experts: Any = layer.get_submodule(architecture.experts_path)
        experts.register_forward_pre_hook(round_first)
        if experts.has_gate:
            # Through a proxy, since a cycle would keep the layer's weights until the collector runs.
            apply_gate = MethodType(experts._apply_gate.__func__, proxy(experts))
            experts._apply_gate = lambda projected: _rounded(apply_gate(projected), group)
        else:
            experts.act_fn.register_forward_hook(lambda _, __, inner: _rounded(inner, group))


def _rounded(rows: Tensor, group: int) -> Tensor:
    width = rows.shape[-1]
    groups = pad(rows, (0, -width % (group or width))).unflatten(-1, (-1, group or width))
    scales = (groups.abs().amax(-1, keepdim=True).float() / LARGEST_FLOAT8).clamp(min=_LEAST_SCALE)
    values = to_float8(groups / scales).float() * scales
    return values.flatten(-2)[..., :width].to(rows.dtype)
