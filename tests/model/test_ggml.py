"""ggml's block types hold exactly the values that Winnow chose, and those are as near as ggml's own."""

import ctypes
import shutil
from pathlib import Path

import gguf
import pytest
import torch

from winnow.model.codecs.ggml import BLOCK_CODECS
from winnow.quantise.llama_cpp.tensor_types import ERRORS

_PROGRAM = Path(shutil.which("llama-quantize") or ".").resolve()
LIBRARY = next((path for path in _PROGRAM.parent.parent.glob("[bl]i[nb]/libggml-base.so")), None)
needs_ggml = pytest.mark.skipif(not LIBRARY, reason="put llama.cpp, with libggml-base.so, on PATH")
NORMAL = torch.randn(2, 32, 512, generator=torch.Generator().manual_seed(0)) * 0.02


def awkward():
    """Return rows of zeros, of one sign, with one huge weight, with one zero group, and of tiny and large weights."""
    weights = NORMAL.clone()
    weights[0, 0], weights[0, 1], weights[0, 2] = 0, weights[0, 1].abs() + 0.1, -weights[0, 2].abs() - 0.1
    weights[0, 3, 7], weights[0, 4, :32], weights[0, 7] = 50, 0, 0.25
    weights[0, 5], weights[0, 6] = weights[0, 5] * 1e-8, weights[0, 6] * 1e4
    return weights


def rounded(name, weights, costs=None):
    """Return the values that the codec chooses, and their bytes."""
    codec = BLOCK_CODECS[name]
    grid = codec.grid(weights, torch.ones_like(weights[:, 0]) if costs is None else costs)
    steps = grid.steps.values().repeat_interleave(codec.group, 2)
    codes = codec.codes(grid.shifted(weights) / steps)
    return codes * steps - grid.shifted(torch.zeros_like(weights)), codec.encode(codes, grid)


def decoded(name, packed):
    return torch.from_numpy(gguf.dequantize(packed.numpy(), gguf.GGMLQuantizationType[name]))


def address(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


@pytest.mark.parametrize("name", BLOCK_CODECS)
def test_the_bytes_decode_to_the_chosen_values(name):
    values, packed = rounded(name, weights := awkward())
    assert torch.equal(decoded(name, packed), values)
    errors, sizes = (tensor.square().sum(2).sqrt() for tensor in (values - weights, weights))
    assert (errors <= 1.5 * ERRORS[name] ** 0.5 * sizes + 1e-4).all()


@needs_ggml
@pytest.mark.parametrize("name", BLOCK_CODECS)
def test_ggml_decodes_them_alike_and_rounds_no_better(name):
    ggml, kind = ctypes.CDLL(str(LIBRARY)), int(gguf.GGMLQuantizationType[name])
    values, packed = rounded(name, awkward())
    decode = getattr(ggml, f"dequantize_row_{name.lower().replace('_k', '_K')}")
    decode(address(packed), address(found := torch.empty_like(values)), ctypes.c_int64(values.numel()))
    assert torch.equal(found, values)

    costs = torch.rand(512, generator=torch.Generator().manual_seed(1)).square()
    sizes = map(ctypes.c_int64, (0, 64, 512))
    ggml.ggml_quantize_chunk(kind, address(NORMAL), address(packed), *sizes, address(costs))
    both = (rounded(name, NORMAL, costs.expand(2, -1))[0], decoded(name, packed))
    ours, theirs = (((values - NORMAL).square() * costs).sum() for values in both)
    assert ours < 1.15 * theirs


def test_the_table_of_errors_has_every_codec_at_its_error():
    found = {name: float((rounded(name, NORMAL)[0] - NORMAL).square().mean() / 0.02**2) for name in BLOCK_CODECS}
    assert found == pytest.approx(ERRORS, rel=0.06)
