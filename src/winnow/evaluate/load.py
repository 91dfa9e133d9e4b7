"""A whole model, loaded to generate."""

from typing import Any

import torch
from torch import Tensor

from winnow.errors import WinnowError
from winnow.evaluate.attention import SKIPS_PADDING
from winnow.evaluate.decode import has_plain_cache
from winnow.models.compute import Compute
from winnow.models.llama4 import is_llama4
from winnow.models.seam import fastest_implementation
from winnow.models.stock import stock_config
from winnow.models.weights import Weights

_MOST_FULL = 0.9  # of each GPU's memory, for weights


def placement(needed_bytes: int, compute: Compute, name: object) -> dict[str, Any]:
    """`from_pretrained`'s arguments for one device if that holds the weights, and else for all of the host's."""
    if needed_bytes <= compute.memory_bytes * (_MOST_FULL if compute.peers else 1):
        return {"device_map": compute.device}
    together = compute.memory_bytes * (1 + len(compute.peers))
    if compute.peers and needed_bytes <= _MOST_FULL * together:
        room = int(_MOST_FULL * compute.memory_bytes)
        return {"device_map": "balanced", "max_memory": dict.fromkeys([compute.device.index, *compute.peers], room)}
    devices = f"{1 + len(compute.peers)} devices have" if compute.peers else f"{compute.device} has"
    raise WinnowError(
        f"{name} needs {needed_bytes / 1e9:.3g} GB to generate in {compute.dtype_name}, and {devices} "
        f"{together / 1e9:.3g} GB (max_memory_gb). If that is the original, set baseline=false; "
        "otherwise raise the ratio, or set benchmarks=[] to measure fidelity alone."
    )


def load_model(weights: Weights, compute: Compute) -> Any:
    architecture = weights.architecture
    arguments = placement(weights.layout.parameters * compute.dtype.itemsize, compute, weights.folder)
    arguments |= {"config": stock_config(weights.config, architecture.code_folder), "dtype": compute.dtype}
    model_class = type(architecture.model)
    if weights.map.format:  # dequantised here, so that no format needs its kernels
        model = model_class.from_pretrained(None, state_dict=_dequantised(weights, compute.dtype), **arguments)
        if (weights.folder / "generation_config.json").exists():
            model.generation_config = model.generation_config.from_pretrained(weights.folder)
    else:
        model = model_class.from_pretrained(weights.folder, **arguments)
    if not is_llama4(architecture.experts_module):
        model.config.get_text_config()._experts_implementation = fastest_implementation(compute.device)
    if compute.device.type == "cpu" and has_plain_cache(model) and model.config._attn_implementation == "sdpa":
        model.set_attn_implementation(SKIPS_PADDING)
    return model


def _dequantised(weights: Weights, dtype: torch.dtype) -> dict[str, Tensor]:
    wanted = ((name, packed) for name, packed in weights.map.tensors.items() if name not in weights.map.mtp_names)
    return {name: weights.read(name, dtype=dtype if packed.format else None) for name, packed in wanted}
