"""Round tiny checkpoints into GGUF files, and measure those in llama-server."""

from functools import cache

import gguf

from winnow.evaluate.servers.gguf_model import running_gguf
from winnow.prune.methods.calibration import Weighted, split_sequences
from winnow.quantise.llama_cpp import rounding
from winnow.quantise.llama_cpp.conversion import converting
from winnow.quantise.llama_cpp.draft import file_type_keys
from winnow.quantise.llama_cpp.inputs import tensor_sensitivities
from winnow.quantise.llama_cpp.outline import read_outline
from winnow.quantise.llama_cpp.sizes import stock_types, tensor_bytes
from winnow.quantise.llama_cpp.tensor_types import TypeChoice, quantised_names
from winnow.quantise.sensitivity import measure_sensitivities
from winnow.store.saves import Saves

import tiny
from gguf_models import CONVERTER

TOKENS, OTHER_TOKENS = tiny.tokens([64] * 31 + [40], width=64), tiny.tokens([48] * 8, seed=1)


@cache
def sensitivities(folder):
    return measure_sensitivities(tiny.runner(folder, batch_tokens=1024), Weighted.evenly(TOKENS[:4]), 0, "sensitivity")


def write(folder, path, *arguments, **options):
    rounded(folder, path, *arguments, **options)
    return path


def rounded(folder, path, saves=None, name="Tiny", **machine):
    """Round a checkpoint at the size of Q3_K_M, and return its runner, its outline and the result."""
    runner = tiny.runner(folder, **{"batch_tokens": 1024} | machine)
    outline, experts = read_outline(runner.weights.map, CONVERTER, folder), runner.weights.layout.experts
    stock = stock_types(outline, [experts], ["Q3_K_M"])["Q3_K_M"][experts]
    measured = tensor_sensitivities(runner.weights.map, outline, sensitivities(folder))
    choice = TypeChoice(outline.tensors, quantised_names(stock), [], measured)
    types = choice.within(tensor_bytes(outline, stock, experts))
    parts = split_sequences([Weighted.evenly(TOKENS)], 10**6, 0)
    given = (types, file_type_keys("Q3_K_M"), parts, path, saves or Saves(), "round")
    with converting(runner.weights, folder, path.with_suffix(".converted"), name, CONVERTER) as converted:
        return runner, outline, rounding.write_rounded(runner, outline, converted, *given)


def kl_of(path, reference):
    with running_gguf(path, 48, path.with_suffix(".log"), 1) as model:
        logits = model.logits(model.states(OTHER_TOKENS))
    return float((reference.softmax(-1) * (reference.log_softmax(-1) - logits.log_softmax(-1))).sum(-1).mean())


def values(path):
    return {item.name: gguf.dequantize(item.data, item.tensor_type) for item in gguf.GGUFReader(path).tensors}
