"""Implement transformers' experts interface for CPUs, for accelerators and for observation.

Letters: T tokens, K experts per token, E experts, D stream width, I expert width.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from winnow.engine.devices import grouped_loop_reason, is_device_fault
from winnow.engine.experts import expert_output, is_packed, sorted_outputs, ungated
from winnow.errors import first_line
from winnow.model.architecture.llama4 import is_llama4

log = logging.getLogger(__name__)

# (experts module, hidden [T, D], index [T, K], gates [T, K]) -> [T, D]
ExpertsFunction = Callable[[Any, Tensor, Tensor, Tensor], Tensor]

_ROW_MULTIPLE = 16  # a CPU's 16-bit and packed kernels are built per shape, and are faster on whole vectors
_FEW_ROWS = 64  # per expert; up to here, an operation costs more to start than to run

_listener: ContextVar[ExpertsFunction] = ContextVar("listener")
_can_group: dict[tuple[object, ...], bool] = {}


def fastest_implementation(device: torch.device) -> str:
    return "winnow_cpu" if device.type == "cpu" else "winnow_grouped"


def run_experts(experts: Any, hidden: Tensor, index: Tensor, gates: Tensor) -> Tensor:
    return ALL_EXPERTS_FUNCTIONS[fastest_implementation(hidden.device)](experts, hidden, index, gates)


def ungated_outputs(experts: Any, hidden: Tensor, index: Tensor, gates: Tensor) -> Tensor:
    """Return each routed expert's output before its gate: [T, K, D]."""
    pairs = index.reshape(-1, 1)

    def run(inputs: Tensor) -> Tensor:
        return ALL_EXPERTS_FUNCTIONS["grouped_mm"](experts, inputs, pairs, inputs.new_ones(pairs.shape))

    return ungated(experts, run, hidden.repeat_interleave(index.shape[1], dim=0), gates.flatten()).unflatten(
        0, index.shape
    )


def can_group(experts: Any, hidden: Tensor) -> bool:
    """Return whether the device has a grouped product for these shapes and this type. It is tried once."""
    kind = (type(experts), experts.down_proj.shape, hidden.dtype, hidden.device)
    if kind not in _can_group:
        index = hidden.new_zeros(1, 1, dtype=torch.long)
        try:
            ungated_outputs(experts, hidden[:1], index, hidden.new_ones(1, 1))
        except RuntimeError as error:
            if is_device_fault(error):
                raise
            log.warning("The experts can't run together, and run one by one (%s)", first_line(error))
            _can_group[kind] = False
        else:
            _can_group[kind] = True
            _warn_of_hidden_loop(hidden.device, hidden.dtype)
    return _can_group[kind]


@cache
def _warn_of_hidden_loop(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cuda":
        return
    if reason := grouped_loop_reason(torch.cuda.get_device_capability(device), dtype, bool(torch.version.hip)):
        log.warning(
            "torch runs the experts one by one %s, and waits for the GPU each time. Results are the same, but slower "
            "than with its grouped kernel, which needs bfloat16 and compute capability 9 or 10 (H100, H200, B200)",
            reason,
        )


@contextmanager
def intercept(experts: Any, listener: ExpertsFunction) -> Iterator[None]:
    """Let `listener` compute the experts' output within the block, given the routing that the model chose."""
    usual = experts.config._experts_implementation
    token = _listener.set(listener)
    experts.config._experts_implementation = "winnow_intercept"
    try:
        yield
    finally:
        experts.config._experts_implementation = usual
        _listener.reset(token)


def routed_rows(index: Tensor, gates: Tensor, experts: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield the id, the routed rows and their gates for each expert that has any."""
    order = index.flatten().argsort(stable=True)
    counts = index.flatten().bincount(minlength=experts).tolist()
    rows, row_gates = (order // index.shape[1]).split(counts), gates.flatten()[order].split(counts)
    return ((expert, rows[expert], row_gates[expert]) for expert in range(experts) if counts[expert])


def outputs_by_expert(
    experts: Any, hidden: Tensor, index: Tensor, gates: Tensor, only: Tensor | None = None
) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """Yield what `routed_rows` does, with the expert's ungated outputs too. `only` names the rows to compute."""
    index, gates = (index, gates) if only is None else (index[only], gates[only])
    for expert, places, row_gates in routed_rows(index, gates.float(), len(experts.down_proj)):
        rows = places if only is None else only[places]
        spare = (0, -len(rows) % _ROW_MULTIPLE if hidden.dtype != torch.float32 or is_packed(experts) else 0)
        inputs = hidden.index_select(0, pad(rows, spare))
        outputs = ungated(experts, partial(expert_output, experts, expert), inputs, pad(row_gates, spare))
        yield expert, rows, row_gates, outputs[: len(rows)]


def _expert_by_expert(experts: Any, hidden: Tensor, index: Tensor, gates: Tensor) -> Tensor:
    output = torch.zeros_like(hidden, dtype=torch.float32)
    for _, rows, row_gates, outputs in outputs_by_expert(experts, hidden, index, gates):
        output.index_add_(0, rows, outputs * row_gates[:, None])
    return output.to(hidden.dtype)


def _all_rows_at_once(experts: Any, hidden: Tensor, index: Tensor, gates: Tensor) -> Tensor:
    ids, order = index.flatten().sort(stable=True)
    outputs = sorted_outputs(experts, ids, hidden.index_select(0, order // index.shape[1]))
    outputs = outputs.index_select(0, order.argsort()).unflatten(0, index.shape)
    return (outputs * gates.float()[..., None]).sum(1).to(hidden.dtype)


def _on_cpu(experts: Any, hidden: Tensor, index: Tensor, gates: Tensor) -> Tensor:
    is_decoding = is_packed(experts) and index.numel() <= _FEW_ROWS * len(experts.down_proj)
    return (_all_rows_at_once if is_decoding else _expert_by_expert)(experts, hidden, index, gates)


def _grouped(experts: Any, hidden: Tensor, index: Tensor, gates: Tensor) -> Tensor:
    if not can_group(experts, hidden):
        return _expert_by_expert(experts, hidden, index, gates)
    if is_llama4(experts):
        return (ungated_outputs(experts, hidden, index, gates) * gates[..., None]).sum(1)
    return ALL_EXPERTS_FUNCTIONS["grouped_mm"](experts, hidden, index, gates)


def _intercepted(experts: Any, hidden: Tensor, index: Tensor, gates: Tensor) -> Tensor:
    return _listener.get()(experts, hidden, index, gates)


ALL_EXPERTS_FUNCTIONS.register("winnow_cpu", _on_cpu)
ALL_EXPERTS_FUNCTIONS.register("winnow_grouped", _grouped)
ALL_EXPERTS_FUNCTIONS.register("winnow_intercept", _intercepted)
