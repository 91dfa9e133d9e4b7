"""Find which of a model's modules reads the same inputs as a matrix of its GGUF file, and in which order."""

from collections.abc import Iterator

import torch
from torch import Tensor

from winnow.model.checkpoint.tensor_map import TensorMap
from winnow.quantise.llama_cpp.outline import GgufTensor, Outline

_REORDERS_VALUE_HEADS = ("qwen35", "qwen35moe")


def source_modules(stored: TensorMap, outline: Outline) -> dict[str, str]:
    """Return the module's path for each of the layers' dense matrices that the converter makes from just one."""
    modules = dict(_modules_by_stored_name(stored))
    found = {tensor.name: {modules[name] for name in tensor.sources if name in modules} for tensor in outline.tensors}
    return {name: min(paths) for name, paths in found.items() if len(paths) == 1}


def column_order(stored: TensorMap, outline: Outline, tensor: GgufTensor) -> Tensor:
    """Return which of the module's inputs each of the tensor's columns reads. The order of its rows does not matter."""
    columns, config = torch.arange(tensor.shape[-1]), stored.architecture.text_config
    if tensor.role == "ssm_out" and outline.architecture in _REORDERS_VALUE_HEADS:
        return columns.view(config.linear_num_key_heads, -1, config.linear_value_head_dim).transpose(0, 1).flatten()
    return columns


def _modules_by_stored_name(stored: TensorMap) -> Iterator[tuple[str, str]]:
    """Yield each stored tensor of the decoder's layers, but for the experts, with the module that loads it."""
    architecture, read = stored.architecture, list[str]()

    def note(name: str) -> Tensor:
        read.append(name)
        return torch.empty(stored.tensors[name].shape, device="meta")

    for parameter, _ in stored.convert(lambda name: name.startswith(f"{architecture.stack}."), note):
        yield from ((part, parameter.rpartition(".")[0]) for name in read for part in stored.tensors[name].stored)
        read.clear()
    for layer in architecture.moe_layers:
        yield stored.experts[layer]["router"].names[0], f"{architecture.stack}.{layer}.{architecture.router_owner}"
