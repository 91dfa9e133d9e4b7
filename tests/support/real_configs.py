"""Derive real models' tensor headers from their configs, so that their needs can be estimated without their weights."""

import json
import os
from functools import cache
from pathlib import Path

import pytest
import torch

from winnow.model.architecture.config import sections
from winnow.model.architecture.derive import Architecture
from winnow.model.architecture.layout import Layout, Parts, Routing, Shape
from winnow.model.architecture.split import Split
from winnow.model.checkpoint.headers import Header
from winnow.model.checkpoint.inspection import read_layout
from winnow.model.checkpoint.quantised import find_codecs
from winnow.model.checkpoint.tensor_map import TensorMap
from winnow.model.codecs.fp4 import MXFP4, LinearMXFP4, ModelOptNVFP4
from winnow.model.codecs.fp8 import FP8
from winnow.model.codecs.integers import GPTQ, PackQuantized
from winnow.model.synth.draw import random_tensors
from winnow.model.tensors.names import DTYPES

from paths import ROOT

FOLDER = Path(os.environ.get("WINNOW_MODEL_CONFIGS", ROOT.parent / "shared/data/configs"))
NAMES = sorted(path.stem.partition("--")[2] for path in FOLDER.glob("*.json"))

_SPELLINGS = {name: spelling for spelling, (name, _) in DTYPES.items()}


@cache
def layout(name):
    return read_layout(tensor_map(name))


def tensor_map(name, **changes):
    """Return a model's tensors. If it is quantised, only its experts are taken to be."""
    if name not in NAMES:
        pytest.skip(f"set WINNOW_MODEL_CONFIGS to a folder with OWNER--{name}.json")
    config = json.loads(next(FOLDER.glob(f"*--{name}.json")).read_text()) | changes
    is_quantised = any("quantization_config" in section for section in sections(config))
    architecture, quantised = Architecture(config), find_codecs(config)[0] if is_quantised else None
    headers = {}
    for tensor, pending in random_tensors(architecture, torch.bfloat16, 0, 0.02).items():
        is_matrix = ".experts." in tensor and len(pending.shape) > 1 and not tensor.endswith("bias")
        plain = {tensor: (_SPELLINGS[str(pending.dtype).removeprefix("torch.")], pending.shape)}
        stored = _stored_form(quantised, tensor, pending.shape) if quantised and is_matrix else plain
        headers |= {key: Header("model.safetensors", *entry) for key, entry in stored.items()}
    return TensorMap(architecture, headers)


def _stored_form(quantised, name, shape):
    *stack, rows, columns = shape
    match quantised:
        case FP8():
            scales = (*stack, -(-rows // 128), -(-columns // 128))
            return {name: ("F8_E4M3", shape), f"{name}_scale_inv": ("F32", scales)}
        case MXFP4():
            blocks = (*stack, columns, rows // 32)
            return {f"{name}_blocks": ("U8", (*blocks, 16)), f"{name}_scales": ("U8", blocks)}
        case LinearMXFP4():
            scales = name.removesuffix("weight") + "scale"
            return {name: ("I8", (rows, columns // 2)), scales: ("F8_E8M0", (rows, columns // 32))}
        case ModelOptNVFP4():
            parts = {"": ("U8", (*stack, rows, columns // 2)), "_scale": ("F8_E4M3", (*stack, rows, columns // 16))}
            return {name + ending: entry for ending, entry in (parts | {"_scale_2": ("F32", ())}).items()}
        case GPTQ():
            parts = {"qweight": ("I32", (columns // 8, rows)), "qzeros": ("I32", (columns // 128, rows // 8))}
            parts |= {"scales": ("F16", (columns // 128, rows)), "g_idx": ("I32", (columns,))}
            return {name.removesuffix("weight") + part: entry for part, entry in parts.items()}
        case PackQuantized():
            parts = {"packed": ("I32", (rows, columns // 8)), "scale": ("BF16", (rows, columns // 32))}
            return {f"{name}_{part}": entry for part, entry in (parts | {"shape": ("I32", (2,))}).items()}


QWEN = Layout(  # Qwen3-30B-A3B
    model_type="qwen3_moe",
    experts=128,
    routing=Routing(top_k=8),
    depth=48,
    width=2048,
    vocabulary=151936,
    moe_layers=list(range(48)),
    mtp_layers=[],
    has_mtp=False,
    quantisation=None,
    dtype="bfloat16",
    parameters=30_532_122_624,
    size_bytes=61_064_245_248,
    expert_bytes=48 * 4_720_640 * 2,
    unable={},
    has_towers=False,
    in_vllm=True,
    split=Split((32, 151936), 4, (2048, 768), (4096,)),
    shape=Shape(2048, 32, 4, 128, 0, 128, 8, 768, 151936, True),
    parts=Parts(48 * 623_120_640, 623_120_640, 4_720_640, 311_164_928, 311_166_976, 2048 * 768),
)
