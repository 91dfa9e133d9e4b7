"""Quantise a tiny checkpoint's Linear modules, as each published tool stores them.

Each function also saves, as the folder's twin, the unquantised checkpoint that the stored numbers stand for. For
compressed-tensors that library does the decoding; for the other formats the numbers are drawn first and then packed.
"""

import re

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import tiny

FP8 = {"num_bits": 8, "type": "float"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 8}
NVFP4 = {
    "num_bits": 4,
    "type": "float",
    "strategy": "tensor_group",
    "group_size": 16,
    "scale_dtype": "torch.float8_e4m3fn",
}
_LINEAR = re.compile(r"(.*layers\..*(?:_proj\w*|w\d))\.weight")


def twin(folder):
    return folder.with_name(f"{folder.name}-plain")


def quantise_linears(folder, quantise, settings):
    """`quantise` gives a module's stored tensors by ending, and the matrix that they stand for."""
    plain, decoded = tiny.copy(folder, twin(folder)), {}

    def change(name, tensor):
        if not (match := _LINEAR.fullmatch(name)):
            return {name: tensor}
        stored, decoded[name] = quantise(match[1], tensor)
        return {f"{match[1]}.{ending}": part for ending, part in stored.items()}

    torch.manual_seed(0)
    tiny.rewrite(folder, change)
    tiny.rewrite(plain, lambda name, tensor: {name: decoded.get(name, tensor)})
    if settings:
        tiny.edit_json(folder / "config.json", quantization_config=settings)
    return folder


def compressed_tensors(folder, weights, attention=None, static=None):
    """`attention` is another scheme for those modules, and `static` is the name of an activation scale."""
    schemes = {"re:.*self_attn.*": attention, "Linear": weights} if attention else {"Linear": weights}
    groups = {
        f"group_{number}": {"targets": [target], "weights": scheme, "format": _container(scheme)}
        for number, (target, scheme) in enumerate(schemes.items())
    }

    def quantise(module, matrix):
        stored, decoded = compress(matrix, attention if attention and "self_attn" in module else weights)
        return stored | ({static: torch.rand(1)} if static else {}), decoded

    settings = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "config_groups": groups}
    return quantise_linears(
        folder, quantise, settings | {"format": "mixed-precision" if attention else _container(weights)}
    )


def compress(matrix, weights):
    """Return a matrix's tensors as compressed-tensors stores them, and what it decodes them to in float32."""
    args = QuantizationArgs(**weights)
    rows, columns = args.block_structure or (1, args.group_size or matrix.shape[1])
    blocks = matrix.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    low, high = (
        (matrix.min(), matrix.max()) if args.strategy == "tensor" else (blocks.amin((1, 3)), blocks.amax((1, 3)))
    )
    state = {"weight_global_scale": generate_gparam(matrix.min(), matrix.max())} if weights == NVFP4 else {}
    scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
    state |= {"weight": matrix, "weight_scale": scale, "weight_zero_point": zero}
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(_container(weights))
    stored = compressor.compress(state, scheme)
    if weights != NVFP4:
        return stored, compressor.decompress(stored, scheme)["weight"]
    # The library's `decompress` takes these steps in bfloat16.
    values = unpack_fp4_from_uint8(stored["weight_packed"], *matrix.shape, dtype=torch.float32)
    return stored, dequantize(values, scale.float(), args=args, global_scale=stored["weight_global_scale"])


def _container(weights):
    if weights["type"] == "int":
        return "pack-quantized"
    return "float-quantized" if weights["num_bits"] == 8 else "nvfp4-pack-quantized"


def split_experts(folder, spelling=("gate_proj", "up_proj", "down_proj"), transposed=False):
    """Store fused experts one by one, in a folder that `quantise_linears` has not seen yet."""

    def split(name, tensor):
        found = re.fullmatch(r"(.*)\.(?:experts\.(gate_up|down)_proj|(input|output)_linear\.weight)", name)
        if not found or tensor.ndim != 3:
            return {name: tensor}
        names = spelling[:2] if {"gate_up", "input"} & set(found.groups()) else spelling[2:]
        return {
            f"{found[1]}.experts.{expert}.{part}.weight": matrix
            for expert, whole in enumerate(tensor.mT if transposed else tensor)
            for part, matrix in zip(names, whole.chunk(len(names)), strict=True)
        }

    return tiny.rewrite(folder, split)
