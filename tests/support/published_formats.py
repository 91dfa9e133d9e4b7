"""Quantise a tiny checkpoint, as each published tool stores them.

Each function also saves, as the folder's twin, the unquantised checkpoint that the stored numbers stand for. For
compressed-tensors that library does the decoding; for the other formats the numbers are drawn first and then packed.
"""

import re
from functools import partial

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


def _rewrite(folder, quantise, settings):
    """`quantise` gives a tensor's stored tensors, and the values that they stand for."""
    plain, decoded = tiny.copy(folder, twin(folder)), {}

    def change(name, tensor):
        stored, decoded[name] = quantise(name, tensor) or ({name: tensor}, tensor.clone())
        return stored

    torch.manual_seed(0)
    tiny.rewrite(folder, change)
    tiny.rewrite(plain, lambda name, _: {name: decoded[name]})
    if settings:
        tiny.edit_json(folder / "config.json", quantization_config=settings)
    return folder


def quantise_linears(folder, quantise, settings):
    def change(name, tensor):
        if not (match := _LINEAR.fullmatch(name)):
            return None
        stored, decoded = quantise(match[1], tensor)
        return {f"{match[1]}.{ending}": part for ending, part in stored.items()}, decoded

    return _rewrite(folder, change, settings)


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
    settings["ignore"] = ["lm_head", "re:.*gate$"]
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


def modelopt(folder, fp8=r"self_attn", declared=True):
    """Store the modules that match `fp8` in per-tensor FP8, and the others in NVFP4."""

    def quantise(module, matrix):
        stored, decoded = (modelopt_fp8 if re.search(fp8, module) else modelopt_nvfp4)(matrix)
        return stored | {"input_scale": torch.rand(())}, decoded

    return quantise_linears(
        folder, quantise, declared and {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    )


def modelopt_fp8(matrix):
    scale = matrix.abs().max() / 448
    values = (matrix / scale).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale": scale}, values.float() * scale


def modelopt_nvfp4(matrix):
    """Rename compressed-tensors' form and invert its global scale, the reverse of that library's ModelOptConverter."""
    stored, decoded = compress(matrix, NVFP4)
    renamed = {"weight": stored["weight_packed"], "weight_scale": stored["weight_scale"]}
    return renamed | {"weight_scale_2": 1 / stored["weight_global_scale"][0]}, decoded


def words(numbers, bits=4, lowered_by=0):
    """Pack each row's numbers with Python's integers, lowest first."""
    rows = numbers.unflatten(1, (-1, 32 // bits)).tolist()
    packed = [[sum((n - lowered_by) << bits * place for place, n in enumerate(word)) for word in row] for row in rows]
    return torch.tensor([[(word + 2**31) % 2**32 - 2**31 for word in row] for row in packed], dtype=torch.int32)


def _drawn(matrix, bits, size, reordered=False):
    """Return values [inputs, outputs], zero points and scales [groups, outputs], each input's group, and the matrix."""
    outputs, inputs = matrix.shape
    groups = (torch.randperm(inputs) if reordered else torch.arange(inputs)) // (inputs if size == -1 else size)
    grid = (int(groups.max()) + 1, outputs)
    values, zeros = torch.randint(2**bits, (inputs, outputs)), torch.randint(2**bits, grid)
    scales = (torch.rand(grid) / 2**bits).half()
    columns = [(column - zeros[group]) * scales[group].float() for column, group in zip(values, groups, strict=True)]
    return values, zeros, scales, groups.int(), torch.stack(columns, 1)


def gptq(folder, spare_biases=False, attention_bits=4, **settings):
    """Pack as GPTQModel's TorchQuantLinear does. Its first version subtracts 1 from each zero point, with borrowing."""
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 8, "desc_act": False, "sym": False} | settings
    settings["dynamic"] = {"-:.*visual.*": {}, "+:.*self_attn.*": {"bits": attention_bits}}

    def quantise(module, matrix):
        bits = attention_bits if "self_attn" in module else 4
        values, zeros, scales, groups, decoded = _drawn(matrix, bits, settings["group_size"], settings["desc_act"])
        zeros = words(zeros, bits, lowered_by=settings.get("checkpoint_format") != "gptq_v2")
        stored = {"qweight": words(values.T, bits).T, "qzeros": zeros, "scales": scales, "g_idx": groups}
        return stored | ({"bias": torch.zeros(len(matrix)).half()} if spare_biases else {}), decoded

    return quantise_linears(folder, quantise, settings)


def awq(folder):
    """Pack as AutoAWQ's WQLinear_GEMM does."""

    def interleaved(numbers):
        return words(numbers.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))

    def quantise(module, matrix):
        values, zeros, scales, _, decoded = _drawn(matrix, 4, 8)
        return {"qweight": interleaved(values), "qzeros": interleaved(zeros), "scales": scales}, decoded

    settings = {"quant_method": "awq", "bits": 4, "group_size": 8, "zero_point": True, "version": "gemm"}
    return quantise_linears(folder, quantise, settings)


def reordered_int4(folder):
    """Store activation order as compressed-tensors did while it had `weight_g_idx`, which gives each column's group."""

    def quantise(module, matrix):
        values, _, scales, groups, _ = _drawn(matrix, 4, 8, reordered=True)
        stored = {"weight_packed": words(values.T), "weight_scale": scales.T, "weight_g_idx": groups}
        return stored | {"weight_shape": torch.tensor(matrix.shape)}, ((values - 8) * scales[groups].float()).T

    groups = {"group_0": {"targets": ["Linear"], "weights": INT4 | {"actorder": "group"}}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    return quantise_linears(folder, quantise, settings)


def quantise_stacks(folder, quantise, settings):
    def change(name, tensor):
        if tensor.ndim != 3 or not re.search(r"\.experts\.|put_linear", name):
            return None
        stored, decoded = quantise(name, tensor)
        return {name + ending: part for ending, part in stored.items()}, decoded

    return _rewrite(folder, change, settings)


def compressed_stacks(folder, weights):
    def quantise(name, stack):
        stored, decoded = zip(*(compress(matrix, weights) for matrix in stack), strict=True)
        stacked = {key.removeprefix("weight"): torch.stack([each[key] for each in stored]) for key in stored[0]}
        return stacked | ({"_shape": torch.tensor(stack.shape)} if "_shape" in stacked else {}), torch.stack(decoded)

    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    settings = {"quant_method": "compressed-tensors", "format": _container(weights), "config_groups": groups}
    return quantise_stacks(folder, quantise, settings)


def modelopt_stacks(folder, method=modelopt_nvfp4, transposed=False):
    """A transposed stack has one global scale, as Llama-4's does. Any other has one per expert's gate, up and down."""

    def quantise(name, stack):
        count = 1 if transposed else len(stack) * (2 if "gate_up" in name else 1)
        upright = stack.mT if transposed else stack
        stored, decoded = zip(*map(method, upright.flatten(0, 1).chunk(count)), strict=True)

        def joined(parts):
            if parts[0].ndim == 0:
                return parts[0] if transposed else torch.stack(parts).view(len(stack), -1).squeeze(1)
            whole = torch.cat(parts).unflatten(0, (len(stack), -1))
            return whole.mT if transposed else whole

        stacked = {"" if key == "weight" else f"_{key}": joined([each[key] for each in stored]) for key in stored[0]}
        return stacked | {"_input_scale": torch.rand(() if transposed else len(stack))}, joined(decoded)

    return quantise_stacks(folder, quantise, {"quant_method": "modelopt"})


def split_experts(folder, spelling=("gate_proj", "up_proj", "down_proj"), transposed=False):
    """Store fused experts one by one, as quantisers do before they start."""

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


CHANNEL, TENSOR = FP8 | {"strategy": "channel"}, FP8 | {"strategy": "tensor"}
BLOCK = FP8 | {"strategy": "block", "block_structure": [8, 16]}


def _compressed(weights, model_type="qwen3_moe", **options):
    return model_type, partial(compressed_tensors, weights=weights, **options)


SOURCES = {
    "fp8 by channel": _compressed(CHANNEL, "glm4_moe"),
    "fp8 by block": _compressed(BLOCK),
    "fp8 by tensor, static": _compressed(TENSOR, "mixtral", static="input_scale"),
    "int4": _compressed(INT4),
    "int4 with zero points, int8 attention": _compressed(INT4 | {"symmetric": False}, attention=INT4 | {"num_bits": 8}),
    "int4 by channel": _compressed({"num_bits": 4, "type": "int", "strategy": "channel"}),
    "int4 with g_idx": ("qwen3_moe", reordered_int4),
    "nvfp4, fp8 attention": _compressed(NVFP4, attention=BLOCK, static="input_global_scale"),
    "modelopt": ("qwen3_moe", modelopt),
    "modelopt, undeclared": ("qwen3_moe", partial(modelopt, declared=False)),
    "gptq with spare biases": ("mixtral", partial(gptq, spare_biases=True)),
    "gptq with g_idx and a partial group": ("qwen3_moe", partial(gptq, desc_act=True, group_size=12)),
    "gptq v2": ("qwen3_moe", partial(gptq, checkpoint_format="gptq_v2", group_size=-1, attention_bits=8)),
    "awq": ("qwen3_moe", awq),
    "fused fp8": ("granitemoe", partial(compressed_stacks, weights=CHANNEL)),
    "fused int4": ("granitemoe", partial(compressed_stacks, weights=INT4 | {"symmetric": False})),
    "fused nvfp4": ("granitemoe", partial(compressed_stacks, weights=NVFP4)),
    "fused modelopt": ("gemma4", modelopt_stacks),
    "fused modelopt, transposed": ("llama4", partial(modelopt_stacks, transposed=True)),
    "fused modelopt fp8": ("llama4", partial(modelopt_stacks, method=modelopt_fp8, transposed=True)),
}
QUICK = {"fp8 by channel", "nvfp4, fp8 attention", "gptq with spare biases"}
