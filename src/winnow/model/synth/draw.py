"""Draw random weights by Llama-3's rule, as in torchtitan: truncated normals, with outputs scaled by depth."""

import hashlib
import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import dot_natural_key, revert_weight_conversion

from winnow.model.architecture.derive import Architecture
from winnow.model.architecture.stock import head_path, loaded_dtype
from winnow.model.tensors.files import Pending

_OUTPUT_PROJECTION = re.compile(r"\.(\d+)\..*\b(o_proj|out_proj|down_proj|w2|output_linear|dense)(\.weight)?$")
_PIECE = 2**22  # numbers drawn at once
_VECTOR_SHARE = 0.25  # of the spread; with more, a selection bias would shut experts out
_CUT = 3  # standard deviations


def random_tensors(architecture: Architecture, dtype: torch.dtype, seed: int, std: float) -> dict[str, Pending]:
    """Return the tensors by stored name, in the layout that transformers saves.

    A matrix depends only on its name and the seed.
    """
    model = architecture.build(dtype)
    state = {
        name: tensor.to(loaded_dtype(model, name, tensor.dtype))
        for name, tensor in _with_small_tensors(architecture, model, seed, std).items()
        if name not in model.all_tied_weights_keys
    }
    width = architecture.text_config.hidden_size
    head = f"{head_path(model)}.weight"
    vocabulary = model.get_input_embeddings().weight.shape

    def spread(name: str, tensor: Tensor) -> float:
        if tensor.shape == vocabulary and "embed" in name:
            return width**-0.5 if head in model.all_tied_weights_keys else 1.0
        if name.endswith(head.split(".")[-2] + ".weight"):
            return width**-0.5
        layer = _OUTPUT_PROJECTION.search(name)
        return std / math.sqrt(2 * (int(layer[1]) + 1)) if layer else std

    def pending(name: str, tensor: Tensor) -> Pending:
        drawn = partial(_draw, tensor.numel(), spread(name, tensor), tensor.dtype, f"{seed} {name}")
        return Pending(tensor.dtype, tuple(tensor.shape), drawn if tensor.is_meta else lambda: [tensor])

    stored = revert_weight_conversion(model, state)
    return {name: pending(name, stored[name]) for name in sorted(stored, key=dot_natural_key)}


def _with_small_tensors(architecture: Architecture, model: Any, seed: int, std: float) -> dict[str, Tensor]:
    """Return the state dict with norms, gains and the like initialised. Matrices stay on the meta device."""
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor.squeeze().ndim < 2 or not isinstance(tensor, nn.Parameter):
                real = torch.ones_like(tensor, device="cpu")
                setattr(module, name, nn.Parameter(real, False) if isinstance(tensor, nn.Parameter) else real)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model.initialize_weights()
        state = model.state_dict()
        # Trained routers differ between experts, and a gain left at zero could cut a whole block off.
        expert_names = tuple(f".{tensor.name}" for tensor in architecture.tensors.values())
        for name, values in state.items():
            if values.is_floating_point() and not values.is_meta and (name.endswith(expert_names) or not values.any()):
                values.copy_(values.float() + _VECTOR_SHARE * std * torch.randn(values.shape))
        for layer, name in architecture.hash_tables.items():
            table = state[f"{architecture.stack}.{layer}.{name}"]
            table.copy_(torch.rand(len(table), architecture.experts).topk(table.shape[1]).indices)
    return state


def _draw(count: int, std: float, dtype: torch.dtype, key: str) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(key.encode()).digest()[:7]))
    for start in range(0, count, _PIECE):
        piece = torch.empty(min(_PIECE, count - start))
        yield nn.init.trunc_normal_(piece, std=std, a=-_CUT * std, b=_CUT * std, generator=generator).to(dtype)
