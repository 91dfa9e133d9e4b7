"""Sweep calibration tokens through a model, and write the importance matrix that `llama-quantize` reads."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from winnow.data.tokens import Tokens
from winnow.engine.batch import Batch
from winnow.engine.resume import Totals
from winnow.engine.runner import LayerRunner
from winnow.engine.sweep import sweep
from winnow.errors import WinnowError
from winnow.model.checkpoint.tensor_map import TensorMap
from winnow.quantise.llama_cpp.files import Entry, write_importance_file
from winnow.quantise.llama_cpp.inputs import column_order, source_modules
from winnow.quantise.llama_cpp.outline import GgufTensor, Outline, read_outline
from winnow.quantise.llama_cpp.squares import INNER, INPUTS, OUTPUTS, QUERY_PROJECTIONS, SAMPLED_INNER, summing_squares
from winnow.quantise.memory import importance_budget
from winnow.store.saves import Saves

log = logging.getLogger(__name__)


LEAST_TOKENS = 16  # an expert that got fewer is made up to this many from tokens that were not routed to it

_MATRIX = re.compile(r"blk\.(\d+)\.(.+)\.weight")


def write_importance(
    runner: LayerRunner,
    sources: Sequence[tuple[Tokens, float]],
    path: Path,
    saves: Saves | None = None,
    gguf_converter: str | Path | None = None,
    description: str = "importance",
) -> None:
    """Write the importance matrix of the runner's checkpoint. Each source's tokens count as often as its weight says.

    The converter is asked for the names of the matrices.
    """
    sources = [(tokens, weight) for tokens, weight in sources if weight > 0 and tokens.count]
    if not sources:
        raise WinnowError("An importance matrix needs calibration tokens. Check `dataset` and `source_weights`.")
    outline = read_outline(runner.weights.map, gguf_converter, runner.weights.folder)
    sums = squared_inputs(runner, sources, saves, description)
    sequences, length = sum(len(t) for t, _ in sources), max(t.input_ids.shape[1] for t, _ in sources)
    write_importance_file(path, importance_entries(runner.weights.map, outline, sums), sequences, length)


def squared_inputs(
    runner: LayerRunner, sources: Sequence[tuple[Tokens, float]], saves: Saves | None, description: str
) -> dict[str, Tensor]:
    """Return the weighted sums of `summing_squares` over all batches, in float64 on the host."""
    sums: dict[str, Tensor] = {}

    def keep(batch: Batch, parts: dict[str, Tensor]) -> None:
        joined = torch.cat([part.flatten() for part in parts.values()]).cpu()  # in one copy
        for (name, part), flat in zip(parts.items(), joined.split([p.numel() for p in parts.values()]), strict=True):
            sums[name] = sums.get(name, 0) + flat.view(part.shape).double() * sources[batch.source][1]

    tokens, totals = [tokens for tokens, _ in sources], Totals(sums.copy, sums.update)
    for step in sweep(runner, tokens, importance_budget, description, saves, totals=totals):
        step.advance(partial(summing_squares, step), keep)
    return sums


def importance_entries(stored: TensorMap, outline: Outline, sums: Mapping[str, Tensor]) -> dict[str, Entry]:
    """Return the entries by tensor name. A matrix that no token reached gets a count of 0, as some types need one."""
    modules, entries, unmeasured = source_modules(stored, outline), {}, []
    for tensor in outline.tensors:
        if not (match := _MATRIX.fullmatch(tensor.name)) or len(tensor.shape) < 2:
            continue
        layer, kind = int(match[1]), match[2]
        if tensor.dtype == "F32" and kind not in ("ffn_gate_inp", "ffn_gate_inp_shexp"):  # such as a convolution
            continue
        shape = (math.prod(tensor.shape[:-2]), tensor.shape[-1] + 1)
        if kind.endswith("_exps"):
            found = _expert_sums(stored, sums, layer, kind)
        else:
            found = _dense_sums(sums, modules.get(tensor.name, ""), tensor, kind)
        if found is None or found.shape != shape:
            found = torch.zeros(shape)
            unmeasured += [tensor.name] if layer < stored.architecture.depth else []  # else multi-token prediction
        order = column_order(stored, outline, tensor)
        entries[tensor.name] = (found[:, order].float().numpy(), found[:, -1].float().numpy())
    if unmeasured:
        log.warning(
            "The inputs of %d matrices, such as %s, could not be measured. llama-quantize will weigh them all alike",
            *(len(unmeasured), unmeasured[0]),
        )
    return entries


def _expert_sums(stored: TensorMap, sums: Mapping[str, Tensor], layer: int, kind: str) -> Tensor | None:
    name = f"{stored.architecture.stack}.{layer}.{stored.architecture.experts_path}"
    if name + INPUTS not in sums:
        return None
    routed = sums[name + (INNER if kind == "ffn_down_exps" else INPUTS)]
    usual = sums[name + SAMPLED_INNER] if kind == "ffn_down_exps" else routed.sum(0, keepdim=True)
    return routed + (LEAST_TOKENS - routed[:, -1:]).clamp(min=0) * usual / usual[:, -1:]


def _dense_sums(sums: Mapping[str, Tensor], module: str, tensor: GgufTensor, kind: str) -> Tensor | None:
    if (inputs := sums.get(module + INPUTS)) is None:
        return None
    # llama.cpp splits latent attention's projection by head, and applies it to the queries and to what they attend to.
    heads, attention = tensor.shape[0], module.rpartition(".")[0]
    if kind == "attn_v_b":  # it reads an average of latents, and the latents themselves stand in for that
        return inputs.expand(heads, -1)
    if kind != "attn_k_b":
        return inputs
    for queries in (sums[key] for name in QUERY_PROJECTIONS if (key := f"{attention}.{name}{OUTPUTS}") in sums):
        unrotated = queries[:, :-1].view(heads, -1)[:, : tensor.shape[-1]]
        return torch.cat([unrotated, queries[:, -1:].expand(heads, 1)], 1)
    return None
