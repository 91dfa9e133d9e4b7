"""Time Winnow's search for each of ggml's block types beside ggml's own, on one core.

    python benchmarks/block_search.py LIBGGML_BASE

The argument is the path of llama.cpp's libggml-base.so. Winnow's time includes its error feedback, and ggml has none.
"""

import argparse
import ctypes
import time

import gguf
import torch
from tabulate import tabulate

from winnow.model.codecs.ggml.blocks import COLUMNS
from winnow.model.codecs.ggml.types import BLOCK_CODECS
from winnow.quantise.gptq import Feedback
from winnow.quantise.llama_cpp.rounding import round_blocks
from winnow.quantise.llama_cpp.tensor_types import ERRORS

EXPERTS, ROWS, WIDTH = 8, 512, 1024  # a quarter of one of Granite's stacks


def nanoseconds_a_weight(work, *arguments):
    started = time.process_time()
    work(*arguments)
    return 1e9 * (time.process_time() - started) / (EXPERTS * ROWS * WIDTH)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library")
    ggml, rows = ctypes.CDLL(parser.parse_args().library), []
    torch.set_num_threads(1)
    torch.manual_seed(0)
    weights, inputs = 0.02 * torch.randn(EXPERTS, ROWS, WIDTH), torch.randn(2 * WIDTH, WIDTH)
    feedback, costs = Feedback((inputs.T @ inputs).expand(EXPERTS, -1, -1), COLUMNS), inputs.square().mean(0)
    packed = torch.empty_like(weights)  # room for any type
    source, target, importance = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (weights, packed, costs))
    sizes = [ctypes.c_int64(size) for size in (0, EXPERTS * ROWS, WIDTH)]
    for name in ERRORS:
        kind, codec = int(gguf.GGMLQuantizationType[name]), BLOCK_CODECS[name]
        ggml.ggml_quantize_init(kind)  # both build their tables first
        round_blocks(codec, weights[:, :1], feedback)
        ours = nanoseconds_a_weight(round_blocks, codec, weights, feedback)
        theirs = nanoseconds_a_weight(ggml.ggml_quantize_chunk, kind, source, target, *sizes, importance)
        rows.append([name, ours, theirs, ours / theirs])
    print(
        tabulate(rows, ["Type", "Winnow, ns a weight", "ggml", "Ratio"], "github", floatfmt=("", ".0f", ".0f", ".2f"))
    )


main()
