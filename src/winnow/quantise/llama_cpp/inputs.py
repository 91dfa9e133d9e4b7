"""Match a GGUF file's matrices with the model's modules, whose rows, inputs and sensitivities they have."""

import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from winnow.model.architecture.derive import Architecture
from winnow.model.checkpoint.tensor_map import TensorMap
from winnow.quantise.allocate import EMBEDDINGS, HEAD, expert_matrix
from winnow.quantise.llama_cpp.outline import GgufTensor, Outline
from winnow.quantise.llama_cpp.tensor_types import head_name

_REORDERS_VALUE_HEADS = ("qwen35", "qwen35moe")
_TELLING_COLUMNS = 32  # that tell a matrix's rows apart
_SAME_WITHIN = 0.02  # of a row's norm; well above the rounding of a 16-bit type


def source_modules(stored: TensorMap, outline: Outline) -> dict[str, str]:
    """Return the module's path for each of the layers' dense matrices that the converter makes from just one."""
    modules = dict(_modules_by_stored_name(stored))
    found = {tensor.name: {modules[name] for name in tensor.sources if name in modules} for tensor in outline.tensors}
    return {name: min(paths) for name, paths in found.items() if len(paths) == 1}


def layer_tensors(
    architecture: Architecture, outline: Outline, modules: Mapping[str, str], index: int, names: Container[str]
) -> tuple[dict[GgufTensor, str], dict[str, list[GgufTensor]]]:
    """Return those of a layer's tensors that are named: the dense ones, and the experts' by role.

    A dense one comes with its module's path in the layer, which is empty if it has none.
    """
    dense, roles = dict[GgufTensor, str](), dict[str, list[GgufTensor]]()
    for tensor in (item for item in outline.tensors if item.layer == index and item.name in names):
        if tensor.role.endswith("_exps") and index in architecture.moe_layers:
            roles.setdefault("down" if "down" in tensor.role else "gate_up", []).append(tensor)
        else:
            module = modules.get(tensor.name, "") if len(tensor.shape) == 2 else ""
            dense[tensor] = module.removeprefix(f"{architecture.stack}.{index}.")
    return dense, roles


def tensor_sensitivities(stored: TensorMap, outline: Outline, measured: Mapping[str, float]) -> dict[str, float]:
    """Return the measured sensitivities by the file's tensors. Those that come from one module share its figure."""
    matrices = [tensor for tensor in outline.tensors if len(tensor.shape) > 1 and tensor.name.endswith(".weight")]
    modules = source_modules(stored, outline)
    sources = {tensor.name: [modules[tensor.name]] for tensor in matrices if tensor.name in modules}
    for tensor in matrices:
        if tensor.layer is not None and (roles := re.fullmatch("ffn_(.+)_exps", tensor.role)):
            sources[tensor.name] = [expert_matrix(tensor.layer, role) for role in roles[1].split("_")]
    sources |= {"token_embd.weight": [EMBEDDINGS]}
    sources.setdefault(head_name(matrices), []).append(HEAD)
    readers = Counter(name for names in sources.values() for name in names)
    known = {tensor: names for tensor, names in sources.items() if all(name in measured for name in names)}
    return {tensor: sum(measured[name] / readers[name] for name in names) for tensor, names in known.items()}


def column_order(stored: TensorMap, outline: Outline, tensor: GgufTensor) -> Tensor:
    """Return which of the module's inputs each of the tensor's columns reads. The order of its rows does not matter."""
    columns, config = torch.arange(tensor.shape[-1]), stored.architecture.text_config
    if tensor.role == "ssm_out" and outline.architecture in _REORDERS_VALUE_HEADS:
        return columns.view(config.linear_num_key_heads, -1, config.linear_value_head_dim).transpose(0, 1).flatten()
    return columns


def expert_rows(module: Any, tensor: GgufTensor, stack: Tensor) -> Tensor:
    """Return a view of the rows that the tensor holds, of the experts' fused or down projections [B, R, C]."""
    if stack.shape[1] == tensor.shape[-2]:
        return stack
    half = int(tensor.role == "ffn_up_exps")
    return stack.chunk(2, 1)[half] if module.is_concatenated else stack[:, half::2]


def nearest_rows(matrix: Tensor, converted: Tensor) -> Tensor:
    """Return where each of a module's rows is among the converter's, which may have permuted or split them."""
    ours, theirs = (rows[:, :_TELLING_COLUMNS].float() for rows in (matrix, converted))
    return torch.cat([torch.cdist(some, theirs).argmin(1) for some in ours.split(matrix.shape[1])])


def same_rows(matrix: Tensor, converted: Tensor) -> Tensor:
    """Return which rows [..., R, 1] the converter has kept as they are, but for their type."""
    return (converted - matrix).norm(dim=-1, keepdim=True) <= _SAME_WITHIN * converted.norm(dim=-1, keepdim=True)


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
