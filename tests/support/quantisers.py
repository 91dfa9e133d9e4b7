"""Turn a tiny checkpoint into a quantised one, as published, and load one with its format's library."""

import json
import re

import torch
import transformers
from compressed_tensors.compressors import pack_to_int32, unpack_from_int32
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tiny

BLOCK = (8, 12)  # 12 divides no width here, so the last blocks are partial, as in DeepSeek-V3
GROUP = 8
_MATRIX = re.compile(r"layers\..*(_proj\w*|w\d)(\.weight)?$")


def blocks(matrix):
    for row, band in enumerate(matrix.split(BLOCK[0], -2)):
        for column, block in enumerate(band.split(BLOCK[1], -1)):
            yield (..., row, column), block


def block_fp8(folder, exempt=(), **settings):
    def quantise(name, tensor):
        if not _MATRIX.search(name) or tensor.ndim < 2 or name.removesuffix(".weight") in exempt:
            return {name: tensor}
        *stack, rows, columns = tensor.shape
        values, scales = tensor.clone(), torch.empty(*stack, -(-rows // BLOCK[0]), -(-columns // BLOCK[1]))
        for place, block in blocks(values):
            scales[place] = block.abs().amax((-2, -1)) / 400  # not the whole range, so that a second pass would show
            block /= scales[place][..., None, None]
        return {name: values.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    settings |= {"quant_method": "fp8", "weight_block_size": BLOCK, "modules_to_not_convert": list(exempt)}
    tiny.edit_json(folder / "config.json", quantization_config={"activation_scheme": "dynamic", **settings})
    return tiny.rewrite(folder, quantise)


def mxfp4(folder):
    generator = torch.Generator().manual_seed(0)

    def quantise(name, tensor):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {name: tensor}
        shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
        return {
            f"{name}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator),
            f"{name}_scales": torch.randint(121, 125, shape, dtype=torch.uint8, generator=generator),
        }

    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return tiny.rewrite(folder, quantise)


def int4(folder, symmetric=True):
    generator = torch.Generator().manual_seed(0)

    def quantise(name, tensor):
        if ".experts." not in name:
            return {name: tensor}
        grid = (len(tensor), tensor.shape[1] // GROUP)
        values, zero = (torch.randint(-8, 8, s, dtype=torch.int8, generator=generator) for s in (tensor.shape, grid))
        return {
            f"{name}_packed": pack_to_int32(values, 4),
            f"{name}_scale": torch.rand(grid, generator=generator) / 15,
            f"{name}_shape": torch.tensor(tensor.shape),
            **({} if symmetric else {f"{name}_zero_point": pack_to_int32(zero, 4, packed_dim=0)}),
        }

    scheme = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP, "symmetric": symmetric}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    tiny.edit_json(folder / "config.json", quantization_config={**settings, "config_groups": groups})
    return tiny.rewrite(folder, quantise)


def dequantised(tensors):
    tensors = dict(tensors)
    for name in list(tensors):
        if name.endswith("_scale_inv"):
            stem, scales = name.removesuffix("_scale_inv"), tensors.pop(name)
            tensors[stem] = tensors[stem].float()
            for place, block in blocks(tensors[stem]):
                block *= scales[place][..., None, None]
        elif name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            tensors[stem] = convert_moe_packed_tensors(tensors.pop(name), tensors.pop(f"{stem}_scales")).float()
        elif name.endswith("_packed"):
            stem = name.removesuffix("_packed")
            scales, shape = tensors.pop(f"{stem}_scale"), torch.Size(tensors.pop(f"{stem}_shape"))
            values = unpack_from_int32(tensors.pop(name), 4, shape).float()
            if (zero := tensors.pop(f"{stem}_zero_point", None)) is not None:
                values -= unpack_from_int32(zero, 4, scales.shape, packed_dim=0).repeat_interleave(GROUP, 1)
            tensors[stem] = values * scales.repeat_interleave(GROUP, 1)
    return tensors


def load(folder):
    settings = json.loads((folder / "config.json").read_text())
    if not settings.pop("quantization_config", None):
        return tiny.load(folder)
    model_class = getattr(transformers, settings["architectures"][0])
    config = model_class.config_class.from_dict(settings)
    return tiny.load(None, model_class, config=config, state_dict=dequantised(tiny.stored_tensors(folder)))
