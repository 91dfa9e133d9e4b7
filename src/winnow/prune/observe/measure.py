"""Run and measure a layer's experts in one pass. Each function returns their output [T, D] and its statistics.

Letters: T tokens, K experts per token, E experts, D stream width. `mask` [T] is false on padding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from winnow.engine.backends import can_group, outputs_by_expert, ungated_outputs
from winnow.engine.compiling import compiled
from winnow.prune.observe.statistics import Statistics

Measure = Callable[[Any, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Statistics]]


def fastest_measure(device: torch.device, compiles: bool = False) -> Measure:
    if compiles:
        return partial(grouped_measure, compiles=True)
    return measure_by_expert if device.type == "cpu" else grouped_measure


def measure_by_expert(
    experts: Any, hidden: Tensor, index: Tensor, gates: Tensor, mask: Tensor
) -> tuple[Tensor, Statistics]:
    """Measure each expert's outputs while they are in a CPU's cache. Padding is not computed."""
    count, real = experts.num_experts, mask.nonzero()[:, 0]
    output = torch.zeros_like(hidden, dtype=torch.float32)
    sums, pairs = output.new_zeros(count, hidden.shape[1]), []
    for expert, rows, row_gates, outputs in outputs_by_expert(experts, hidden, index, gates, real):
        outputs = outputs.float()
        sums[expert] = outputs.sum(0)
        pairs.append((torch.full_like(rows, expert), row_gates, outputs.norm(dim=-1), _largest(outputs)))
        output.index_add_(0, rows, outputs.mul_(row_gates[:, None]))
    bucket, gate, norm, largest = map(torch.cat, zip(*pairs, strict=True))
    return output.to(hidden.dtype), Statistics.of_pairs(bucket, gate, norm, largest, sums)


def grouped_measure(
    experts: Any, hidden: Tensor, *routing: Tensor, compiles: bool = False
) -> tuple[Tensor, Statistics]:
    """Measure all experts at once, with nothing that makes the host wait for an accelerator."""
    if not can_group(experts, hidden):
        return measure_by_expert(experts, hidden, *routing)
    output, *pairs = (compiled(_grouped) if compiles else _grouped)(experts, hidden, *routing)
    return output, Statistics.of_pairs(*pairs)


def _grouped(experts: Any, hidden: Tensor, index: Tensor, gates: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    count, outputs = experts.num_experts, ungated_outputs(experts, hidden, index, gates)
    output = (outputs * gates[..., None].to(outputs.dtype)).sum(1).to(hidden.dtype)
    # Padding goes to an extra bucket, since selecting the other rows would make the host wait.
    bucket = index.masked_fill(~mask[:, None], count).flatten()
    outputs = outputs.masked_fill_(~mask[:, None, None], 0).flatten(0, 1)
    # A product, since atomic sums of T × K rows into E would queue. It averages, to stay in float16's range.
    members = bucket == torch.arange(count, device=bucket.device)[:, None]
    shares = (members / members.sum(1, keepdim=True).clamp(min=1)).to(outputs.dtype)
    sums = (shares @ outputs).float() / shares.amax(1, keepdim=True).float().clamp(min=1e-30)
    norm = torch.linalg.vector_norm(outputs, dim=-1, dtype=torch.float32)
    return output, bucket, gates.flatten(), norm, _largest(outputs).float(), sums


def _largest(outputs: Tensor) -> Tensor:
    return torch.maximum(outputs.amax(-1), -outputs.amin(-1))
