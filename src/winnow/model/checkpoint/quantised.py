"""Find the codecs that a config declares, and group the stored tensors that make each matrix."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import torch

from winnow.errors import ModelFault, Unsupported
from winnow.model.architecture.config import Config, Settings, mlx_settings, quantisation_settings
from winnow.model.codecs.base import Codec, Headers, Packed, named_after
from winnow.model.codecs.fp4 import MXFP4, NVFP4, NVFP4_GROUP, LinearMXFP4, ModelOptNVFP4
from winnow.model.codecs.fp8 import FP8, PER_CHANNEL, PER_TENSOR
from winnow.model.codecs.integers import AWQ, BITS, GPTQ, PackQuantized
from winnow.model.codecs.mlx import Affine
from winnow.model.tensors.names import DTYPES

# What a module may store about its activations. Winnow only carries these along.
ACTIVATION_SCALES = ("input_scale", "input_global_scale", "input_zero_point", "output_scale", "activation_scale")
QUANTISED_TYPES = ("F8_E4M3", "U8", "I8", "U32")

_REMEDY = "Choose a checkpoint that is unquantised, or in a format that docs/models.md lists."
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")
_CONTAINERS = ("float-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized", "mixed-precision")


def find_codecs(config: Config) -> list[Codec]:
    """Return the codecs that a matrix of this checkpoint may have. Its tensors' headers say which one it does."""
    try:
        if settings := mlx_settings(config):
            return _mlx(settings)
        if not (settings := quantisation_settings(config)):  # ModelOpt may declare itself only in hf_quant_config.json
            return _modelopt({})
        match settings.get("quant_method") or (settings.get("producer") or {}).get("name"):
            case "fp8":
                has_fp4_experts = "fp4" in (config.get("expert_dtype"), settings.get("expert_dtype"))
                return [*([LinearMXFP4()] if has_fp4_experts else []), *_fp8(settings)]
            case "mxfp4":
                return [MXFP4()]
            case "compressed-tensors":
                return _compressed_tensors(settings)
            case "modelopt" | "modelopt_fp4" | "modelopt_mixed":
                return _modelopt(settings.get("quantization") or settings)
            case "gptq":
                return _gptq(settings)
            case "awq":
                return _awq(settings)
            case method:
                _refuse(f"it is quantised with {method}")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Unsupported(f"its quantization_config can't be read ({error!r}). Check config.json.") from error


def group_tensors(headers: Headers, codecs: Sequence[Codec]) -> dict[str, Packed]:
    """Return each of the model's tensors, by the name that it would have unquantised."""
    tensors = {}
    for name, header in headers.items():
        if header.dtype not in DTYPES:
            raise ModelFault(f"{name} is {header.dtype}. {_REMEDY}")
        if name.endswith(".pre_quant_scale"):
            _refuse(f"{name} rescales a matrix's inputs")
        if found := next(filter(None, (each.describe(name, headers) for each in codecs)), None):
            tensors[found[0]] = found[1]
    if missing := {name for packed in tensors.values() for name in packed.stored} - headers.keys():
        raise ModelFault(f"{min(missing)} is missing. Download or copy the model again.")
    tensors = {name: _completed(name, packed, headers) for name, packed in tensors.items()}
    used = {name for packed in tensors.values() for name in packed.stored}
    plain = {name: Packed(header.shape, (name,)) for name, header in headers.items() if name not in used}
    for name in plain:
        if name in tensors:
            raise ModelFault(f"{name} is stored both quantised and not. Download or copy the model again.")
        has_scales = any(named_after(name, ending, headers) in plain for ending in ("_scale", "_scale_inv", ".scale"))
        if name.endswith(("_packed", ".qweight")) or (has_scales and headers[name].dtype in QUANTISED_TYPES):
            expected = " or ".join(dict.fromkeys(each.description for each in codecs))
            raise Unsupported(f"{name} is not {expected}. Check that config.json belongs to these weights. {_REMEDY}")
    return tensors | plain


def _completed(name: str, packed: Packed, headers: Headers) -> Packed:
    """Add a matrix's activation scales, and say which of a stack's tensors have no expert axis."""
    start = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
    scales = tuple(start + ending for ending in ACTIVATION_SCALES if start + ending in headers)
    packed = replace(packed, attached=packed.attached + scales)
    if len(packed.shape) == 2:
        return packed
    is_whole_shape = lambda part: part.endswith("_shape") and len(headers[part].shape) == 1  # noqa: E731
    shared = (part for part in packed.stored if headers[part].shape[:1] != packed.shape[:1] or is_whole_shape(part))
    return replace(packed, shared=tuple(shared))


def _fp8(settings: Settings) -> list[Codec]:
    if not settings.get("weight_block_size"):
        return [FP8(PER_TENSOR), FP8(PER_TENSOR, "_scale_inv")]
    rows, columns = settings["weight_block_size"]
    powers_of_two = settings.get("scale_fmt") == "ue8m0"
    return [FP8((rows, columns), ending, powers_of_two) for ending in ("_scale_inv", ".scale")]


def _compressed_tensors(settings: Settings) -> list[Codec]:
    if settings.get("transform_config"):
        _refuse("its compressed-tensors config rotates weights and activations (transform_config)")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        _refuse(f"its compressed-tensors weights are stored as {sparsity}")
    groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    for container in (group.get("format") or settings.get("format") for group in groups or [{}]):
        if container not in _CONTAINERS:
            _refuse(f"its compressed-tensors format is {container}")
    if not groups:
        _refuse("its compressed-tensors config has no scheme for weights")
    return [_scheme_codec(group["weights"]) for group in groups]


def _scheme_codec(scheme: Settings) -> Codec:
    kind, bits, size = scheme.get("type", "int"), scheme.get("num_bits", 8), scheme.get("group_size")
    strategy = scheme.get("strategy") or ("channel" if size == -1 else "group" if size else "tensor")
    symmetric = scheme.get("symmetric", True)
    if (kind, bits, symmetric) == ("float", 8, True):
        if strategy == "block":
            block = scheme["block_structure"]
            rows, columns = map(int, block.split("x") if isinstance(block, str) else block)
            return FP8((rows, columns))
        if strategy in ("channel", "tensor"):
            return FP8(PER_CHANNEL if strategy == "channel" else PER_TENSOR)
    if (kind, bits, symmetric, size) == ("float", 4, True, NVFP4_GROUP):
        return NVFP4()
    if kind != "int" or bits not in BITS or strategy not in ("group", "channel"):
        _refuse(f"its compressed-tensors weights are {bits}-bit {kind} by {strategy}{f' of {size}' if size else ''}")
    is_reordered = scheme.get("actorder") in (True, "group", "dynamic")  # the other kinds leave the groups in order
    return PackQuantized(bits, size if strategy == "group" else None, symmetric, is_reordered)


def _modelopt(settings: Settings) -> list[Codec]:
    for layer in (settings, *(settings.get("quantized_layers") or {}).values()):
        if (algorithm := layer.get("quant_algo")) not in (None, "MIXED_PRECISION", *_MODELOPT_ALGORITHMS):
            _refuse(f"it is quantised with ModelOpt's {algorithm}")
    return [ModelOptNVFP4(), ModelOptNVFP4(transposed=True), FP8(PER_TENSOR), FP8(PER_CHANNEL)]


def _gptq(settings: Settings) -> list[Codec]:
    version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if version not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        _refuse(f"its GPTQ weights are packed for {'marlin' if settings.get('is_marlin_format') else version}")
    overrides = [override for override in (settings.get("dynamic") or {}).values() if isinstance(override, dict)]
    schemes = [{"group_size": 128, **settings, **override} for override in ({}, *overrides)]
    kinds = dict.fromkeys((scheme["bits"], scheme["group_size"], bool(scheme.get("desc_act"))) for scheme in schemes)
    if other := [bits for bits, *_ in kinds if bits not in BITS]:
        _refuse(f"its GPTQ weights have {other[0]} bits")
    return [GPTQ(*kind, zeros_are_lowered=version == "gptq") for kind in kinds]


def _awq(settings: Settings) -> list[Codec]:
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if version != "gemm" or settings.get("backend") == "llm-awq":
        _refuse(f"its AWQ weights are packed for {'llm-awq' if version == 'gemm' else version}")
    if (bits := settings.get("bits", 4)) != 4:
        _refuse(f"its AWQ weights have {bits} bits")
    if not settings.get("zero_point", True):
        _refuse("its AWQ weights have no zero points")
    return [AWQ(bits, settings.get("group_size", 128))]


def _mlx(settings: Settings) -> list[Codec]:
    by_module = {module: scheme for module, scheme in settings.items() if isinstance(scheme, dict)}

    def kind(module: str) -> tuple[int, int]:
        scheme = by_module.get(module, settings)
        if (mode := scheme.get("mode", "affine")) != "affine":
            _refuse(f"its MLX weights are in {mode}")
        return scheme["group_size"], scheme["bits"]

    def codec(mine: tuple[int, int]) -> Codec:
        return Affine(torch.float32, *mine, is_for=lambda module: kind(module) == mine)

    return list(map(codec, dict.fromkeys(map(kind, ["", *by_module]))))


def _refuse(fact: str) -> NoReturn:
    raise Unsupported(f"{fact}, which is not supported. {_REMEDY}")
