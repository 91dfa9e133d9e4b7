"""ggml's block types hold exactly the values that Winnow chose, and those are as near as ggml's own."""

import ctypes
import shutil
from pathlib import Path

import gguf
import pytest
import torch

from winnow.model.codecs.ggml.blocks import COLUMNS
from winnow.model.codecs.ggml.decode import decode, rescaled
from winnow.model.codecs.ggml.types import BLOCK_CODECS
from winnow.quantise.gptq import Feedback
from winnow.quantise.llama_cpp.rounding import round_blocks
from winnow.quantise.llama_cpp.tensor_types import ERRORS

_PROGRAM = Path(shutil.which("llama-quantize") or ".").resolve()
LIBRARY = next((path for path in _PROGRAM.parent.parent.glob("[bl]i[nb]/libggml-base.so")), None)
needs_ggml = pytest.mark.skipif(not LIBRARY, reason="put llama.cpp, with libggml-base.so, on PATH")
CODEBOOKS = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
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
    codec, costs = BLOCK_CODECS[name], torch.ones(weights.shape[2]) if costs is None else costs
    feedback, units = Feedback(costs.diag().expand(len(weights), -1, -1), COLUMNS), codec.units(weights.mT)
    values, *stored = feedback.round(lambda *given: ((found := codec.round(*given))[0], *found), weights.mT, units)
    return values.mT.contiguous(), codec.encode(*stored, units)


def decoded(name, packed):
    return torch.from_numpy(gguf.dequantize(packed.numpy(), gguf.GGMLQuantizationType[name]))


def address(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


@pytest.mark.parametrize("name", BLOCK_CODECS)
def test_the_bytes_decode_to_the_chosen_values(name):
    values, packed = rounded(name, weights := awkward())
    assert torch.equal(decoded(name, packed), values)
    errors, sizes = (tensor.square().sum(2).sqrt() for tensor in (values - weights, weights))
    if name in CODEBOOKS:  # they have no zero, so the huge weight is compared with ggml's below
        errors[0, 3] = 0
    assert (errors <= 1.5 * ERRORS[name] ** 0.5 * sizes + 1e-4).all()


@pytest.mark.filterwarnings("ignore:invalid value")  # some random units are infinite
@pytest.mark.parametrize("name", BLOCK_CODECS)
def test_any_bytes_decode_as_in_the_gguf_package(name):
    size = 4 * gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1]
    packed = torch.randint(256, (2, 64, size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(decode(name, packed), decoded(name, packed), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", BLOCK_CODECS)
def test_rescaled_rows_are_their_factors_times_what_they_were(name):
    values, packed = rounded(name, 50 * NORMAL)  # whose units are not subnormal
    factors = torch.linspace(0.8, 1.2, 64).view(2, 32)
    found = decoded(name, rescaled(name, packed, factors))
    assert ((found - values * factors[..., None]).norm(dim=2) < 2e-3 * values.norm(dim=2)).all()
    assert torch.equal(rescaled(name, packed, torch.ones(2, 32)), packed)


@needs_ggml
@pytest.mark.parametrize("name", BLOCK_CODECS)
def test_ggml_decodes_them_alike_and_rounds_no_better(name):
    ggml, kind = ctypes.CDLL(str(LIBRARY)), int(gguf.GGMLQuantizationType[name])
    values, packed = rounded(name, awkward())
    decode = getattr(ggml, f"dequantize_row_{name.lower().replace('_k', '_K')}")
    decode(address(packed), address(found := torch.empty_like(values)), ctypes.c_int64(values.numel()))
    assert torch.equal(found, values)

    costs = torch.rand(512, generator=torch.Generator().manual_seed(1)).square()
    ggml.ggml_quantize_init(kind)
    sizes = [ctypes.c_int64(size) for size in (0, 64, 512)]
    ggml.ggml_quantize_chunk(kind, address(NORMAL), address(packed), *sizes, address(costs))
    both = (rounded(name, NORMAL, costs)[0], decoded(name, packed))
    ours, theirs = (((values - NORMAL).square() * costs).sum() for values in both)
    assert ours < 1.15 * theirs

    costs[7], weights = 1000, awkward()  # a huge weight that meets a huge input, as in the expert of an attention sink
    ggml.ggml_quantize_chunk(kind, address(weights), address(packed), *sizes, address(costs))
    both = (rounded(name, weights, costs)[0], decoded(name, packed))
    ours, theirs = (((values - weights).square() * costs)[0, 3].sum() for values in both)
    assert ours < 1.15 * theirs + 1e-5 * costs[7] * 50**2


def test_the_table_of_errors_has_every_codec_at_its_error():
    found = {name: float((rounded(name, NORMAL)[0] - NORMAL).square().mean() / 0.02**2) for name in BLOCK_CODECS}
    assert found == pytest.approx(ERRORS, rel=0.06)


@pytest.mark.parametrize("name", CODEBOOKS)
def test_every_entry_of_a_codebook_can_be_written(name):
    kind, generator = gguf.GGMLQuantizationType[name], torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (1, 512, gguf.GGML_QUANT_SIZES[kind][1]), dtype=torch.uint8, generator=generator)
    blocks[..., :2] = torch.ones(1, dtype=torch.half).view(torch.uint8)
    codec, values = BLOCK_CODECS[name], decoded(name, blocks).mT
    source = getattr(gguf.quants, name)
    levels = torch.tensor(source.grid_map) / min(source.grid_map)
    # A group's step is the odd number that leaves nothing but levels.
    groups, odd = values.unflatten(1, (-1, 1, codec.group)), torch.arange(1.0, 32, 2)
    steps = odd[torch.isin((groups / odd[:, None, None]).abs(), levels).all(3).flip(2).int().argmax(2).neg() + 15]
    codes = (groups[:, :, 0] / steps[:, :, None]).flatten(1, 2)
    assert len(codes.mT.abs().reshape(-1, source.grid_shape[1]).unique(dim=0)) == source.grid_shape[0]
    assert torch.equal(codec.encode(codes, steps[:, :, None], torch.ones(1, 1, 1, 512)), blocks)


@pytest.mark.parametrize("name", ["IQ2_XS", "Q2_K", "Q3_K", "Q5_0"])
def test_feedback_rounds_each_set_of_columns_as_the_least_squares_say(name):
    generator, weights, codec = torch.Generator().manual_seed(0), NORMAL[:1, :, :256], BLOCK_CODECS[name]
    inputs = torch.randn(2048, 256, generator=generator) @ torch.randn(256, 256, generator=generator)
    inputs *= torch.rand(256, generator=generator) + 0.5
    hessian = inputs.T @ inputs
    stored, (found,) = round_blocks(codec, weights, Feedback(hessian[None], COLUMNS))
    assert torch.equal(decoded(name, stored)[0], found)

    damped = (hessian + torch.diag(0.01 * (hessian.diag() + hessian.diag().median()))).double()
    order = torch.arange(256).view(-1, COLUMNS)[hessian.diag().view(-1, COLUMNS).sum(1).argsort(descending=True)]
    for place, these in enumerate(order):
        done, left = order[:place].flatten(), order[place:].flatten()
        inverse = torch.linalg.inv(damped[left][:, left])
        moved = (weights[0] - found).double()[:, done] @ damped[done][:, left] @ inverse[:, :COLUMNS]
        costs = torch.linalg.inv(inverse[:COLUMNS, :COLUMNS]).diag().float()
        units = codec.units(weights.mT)[:, 0]
        expected = codec.round((weights[0][:, these] + moved.float()).T[None], costs[None], units)[0][0].T
        assert (expected == found[:, these]).float().mean() > 0.95
    plain = rounded(name, weights, hessian.diag())[0][0]
    assert ((found - weights) @ inputs.T).norm() < 0.85 * ((plain - weights) @ inputs.T).norm()


@needs_ggml
@pytest.mark.parametrize("name", BLOCK_CODECS)
def test_columns_with_huge_inputs_are_rounded_about_as_well_as_by_ggml(name):
    ggml, kind, costs = ctypes.CDLL(str(LIBRARY)), int(gguf.GGMLQuantizationType[name]), torch.ones(512)
    costs[[5, 100, 300]] = 1000
    values, packed = rounded(name, NORMAL, costs)
    ggml.ggml_quantize_init(kind)
    ggml.ggml_quantize_chunk(kind, address(NORMAL), address(packed), *map(ctypes.c_int64, (0, 64, 512)), address(costs))
    ours, theirs = (((found - NORMAL).square() * costs).sum() for found in (values, decoded(name, packed)))
    assert ours < 1.15 * theirs
