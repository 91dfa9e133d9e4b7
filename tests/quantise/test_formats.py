"""Every row of the table of formats passes these."""

import math
import shlex
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme

from winnow.model.checkpoint.headers import Header
from winnow.model.checkpoint.weights import Weights
from winnow.model.resolved import Original
from winnow.model.tensors.names import DTYPES
from winnow.quantise.containers.base import Serving, Sizing
from winnow.quantise.formats import FORMATS, GGUF, budget_formats, find_format
from winnow.quantise.gptq import round_to_nearest

import gguf_models
import tiny

SPELLINGS = {getattr(torch, name): spelling for spelling, (name, _) in DTYPES.items()}
WITH_CODEC = [(name, size) for name, format in FORMATS.items() if format.codec for size in format.group_sizes]


@cache
def predicted(container):
    folder = gguf_models.shared("granite")
    layout, digests = Weights(folder).layout, dict.fromkeys(("weights", "tokenizer", "generation", "companions"), "")
    model = Original(name=str(folder), commit=None, trust_remote_code=False, file_bytes=0, layout=layout, **digests)
    sizing = Sizing(model=model, counts=[9, layout.experts], gguf_converter=gguf_models.CONVERTER, quantiser="winnow")
    return layout, container.predict([row for row in FORMATS.values() if row.container is container], sizing)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_a_setting_in_any_case_and_by_its_aliases(name):
    format = FORMATS[name]
    settings = partial(tiny.settings, **({"fit_gb": 1, "runtime": "llama.cpp"} if format.fills_budget else {}))
    for spelling in (name.lower(), name.upper(), *map(str.lower, format.aliases)):
        assert settings(format=spelling).format == [name]
    for runtime in format.container.runtimes:
        assert settings(format=name, runtime=runtime).runtime == runtime
    assert format.reads_data or not format.needs_data


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow, gguf_models.needs_llama_cpp] if row.container is GGUF else [])
        for name, row in FORMATS.items()
    ],
)
def test_its_container_predicts_its_size_and_has_a_command_for_each_runtime(name):
    container = FORMATS[name].container
    layout, by_format = predicted(container)
    sizes = by_format[name]
    assert not sizes.fault and 0 < sizes.size_bytes[9] < sizes.size_bytes[12]
    if FORMATS[name].for_budget:
        assert (sizes.size_bytes[12] < layout.size_bytes) == container.quantises
    written = {"runtimes": sizes.runtimes, "file": "model", "scheme": {"group_size": 32}}
    commands = container.serving_commands(Path("a b"), {"size_bytes": 1, "quantisation": written}, layout, Serving())
    assert sizes.runtimes and list(commands) == sizes.runtimes and set(commands) <= set(container.runtimes)
    assert all(any(word.startswith("a b") for word in shlex.split(command)) for command in commands.values())


@pytest.mark.parametrize(("name", "group_size"), WITH_CODEC)
def test_its_codec_decodes_what_it_encodes_in_the_bits_that_its_row_states(name, group_size):
    format, weights = FORMATS[name], torch.randn(3, 32, 1024, generator=torch.Generator().manual_seed(0))
    codec = format.make_codec(torch.bfloat16, group_size)
    scales = codec.global_scales(weights.abs().amax((1, 2)))
    rounded = round_to_nearest(codec, weights * scales[:, None, None])
    stacks = codec.encode(rounded, scales)
    assert {leaf: (stack.dtype, stack.shape[1:]) for leaf, stack in stacks.items()} == codec.stored(32, 1024)

    headers = {f"m.{leaf}": Header("", SPELLINGS[stack.dtype], stack.shape[1:]) for leaf, stack in stacks.items()}
    ((found, packed),) = filter(None, (codec.describe(each, headers) for each in headers))
    assert (found, packed.shape, set(packed.stored)) == ("m.weight", (32, 1024), headers.keys())
    decoded = torch.vmap(codec.decode)(*(stacks[part.removeprefix("m.")] for part in packed.parts))
    assert torch.equal(decoded, rounded.values() / scales[:, None, None])

    declared = preset_name_to_scheme(format.preset, ["Linear"])
    assert (decoded - weights).norm() < (0.03 if declared.weights.num_bits == 8 else 0.12) * weights.norm()
    assert format.rounds_inputs == bool(declared.input_activations)
    assert format.has_global_scale == bool(scales.ne(1).any())
    if group_size >= format.least_served_group:
        bits = 8 * sum(stack.nbytes for stack in stacks.values()) / weights.numel()
        assert declared.weights.num_bits < bits and math.floor(100 * bits) / 100 <= format.bits


def test_a_budget_tries_the_formats_that_save_memory_in_its_runtime():
    for quantiser in ("winnow", "llama.cpp"):
        assert budget_formats("vllm", quantiser) == ["source", "fp8", "int4", "mixed", "nvfp4"]
        assert budget_formats("vllm", quantiser, "MXFP4") == budget_formats("vllm", quantiser)
        assert budget_formats("transformers", quantiser) == ["source"]
    assert budget_formats("llama.cpp", "winnow") == ["auto"]
    assert budget_formats("llama.cpp", "winnow", "MXFP4") == ["auto", "MXFP4_MOE"]
    assert budget_formats("llama.cpp", "llama.cpp")[:4] == ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M"]
    assert budget_formats("llama.cpp", "llama.cpp", "MXFP4") == ["MXFP4_MOE"]
    assert find_format("Q3_k") is FORMATS["Q3_K_M"]


def test_the_table_imports_no_torch():
    code = "import sys, winnow.quantise.formats; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
