"""Replace vLLM's quantised kernels by decoding and a product, for hardware that has none. Written for vLLM 0.32.

vLLM still parses the config, chooses each layer's scheme, checks its shapes and loads its tensors. Nothing here comes
from Winnow. FP8's inputs are not rounded.
"""

from importlib import import_module
from unittest.mock import MagicMock

import torch
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

PACKAGE = "vllm.model_executor.layers.quantization.compressed_tensors"
LINEAR_CHOOSERS = {
    "wNa16": "choose_mp_linear_kernel",
    "w4a4_nvfp4": "init_nvfp4_linear_kernel",
    "w8a8_fp8": "init_fp8_linear_kernel",
}
EXPERT_METHODS = {
    "wna16": ("select_wna16_moe_backend", "CompressedTensorsWNA16MoEMethod"),
    "w4a4_nvfp4": ("select_nvfp4_moe_backend", "CompressedTensorsW4A4Nvfp4MoEMethod"),
    "w8a8_fp8": ("select_fp8_moe_backend", "CompressedTensorsW8A8Fp8MoEMethod"),
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def install():
    for name, chooser in LINEAR_CHOOSERS.items():
        kernel = MagicMock(__name__="Decoded", **{"input_quant_key.return_value": None})
        setattr(import_module(f"{PACKAGE}.schemes.compressed_tensors_{name}"), chooser, MagicMock(return_value=kernel))
    for name, (chooser, method) in EXPERT_METHODS.items():
        module = import_module(f"{PACKAGE}.compressed_tensors_moe.compressed_tensors_moe_{name}")
        setattr(module, chooser, MagicMock(return_value=(MagicMock(), None)))
        getattr(module, method).process_weights_after_loading = decode_experts
    linear = import_module(f"{PACKAGE}.compressed_tensors").CompressedTensorsLinearMethod
    linear.process_weights_after_loading = decode_linear


def decode_linear(_, layer):
    bits = getattr(getattr(layer.scheme, "quant_type", None), "size_bits", None)  # as vLLM read them in the config
    replace(layer, "weight", decoded(layer, "weight", bits, lambda scales: scales.max()))
    layer.quant_method = UnquantizedLinearMethod()
    layer.quant_method.process_weights_after_loading(layer)


def decode_experts(method, layer):
    bits = getattr(method, "num_bits", None)
    for name in ("w13_weight", "w2_weight"):
        replace(layer, name, decoded(layer, name, bits, lambda scales: scales.reshape(len(scales), -1, 1)[:, :1]))
    layer.quant_method = UnquantizedFusedMoEMethod(layer.moe_config)
    layer.quant_method.process_weights_after_loading(layer)


def replace(layer, name, values):
    setattr(layer, name, torch.nn.Parameter(values.to(layer.params_dtype), requires_grad=False))


def decoded(layer, name, bits, one_global_scale):
    """Return the weights. Like vLLM, it takes one global scale for a fused matrix."""
    scales = getattr(layer, f"{name}_scale").data.float()
    if not hasattr(layer, f"{name}_packed"):
        return getattr(layer, name).data.float() * scales
    packed = getattr(layer, f"{name}_packed").data
    if packed.dtype == torch.int32:
        fields = [packed >> shift & 2**bits - 1 for shift in range(0, 32, bits)]
        values = torch.stack(fields, -1).flatten(-2) - 2 ** (bits - 1)
    else:
        values = E2M1.to(packed.device)[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()]
        scales = scales / one_global_scale(getattr(layer, f"{name}_global_scale").data)
    return values * scales.repeat_interleave(values.shape[-1] // scales.shape[-1], -1)
