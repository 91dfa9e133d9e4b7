"""Estimate what a sweep takes, and divide a machine's memory for it. This module imports no torch.

A stage adds only its own footprint. The sweep follows the budget, and the scheduler's requests are read from it, so
the two can't disagree.

Letters: D stream width, H query heads, E experts, K experts per token.
"""

import math
from dataclasses import dataclass

from winnow.model.architecture.layout import Layout, Shape
from winnow.model.tensors.names import DECODED_WEIGHTS, TRANSFER_BYTES

_PASS_MARGIN = 1.25  # `bytes_per_token` is within a quarter of the peak
_FILLED_SHARE = 0.8  # of the memory left for stored activations; the rest is lost to the allocator's rounding
_BATCHES_IN_TRANSIT = 3  # one that is fetched, one that is written back, and the one that the latter replaces
_DEVICE_TOKEN_BYTES, _HOST_TOKEN_BYTES = 17, 32  # ids, masks, the places without padding, and the probe's weights


ACTIVATIONS_SHARE = 0.5  # of the memory that the weights leave; the rest is for the stream and for fragmentation
# A matrix product is limited by arithmetic, and no longer by reading its weights, from a few hundred rows on a CPU
# and about a thousand on an accelerator. Below the second number of each, the overhead per call shows.
_CPU_SATURATION, _ACCELERATOR_SATURATION = (512, 2048), (2048, 8192)  # rows per expert, and least tokens


def bytes_per_token(shape: Shape, size: int, length: int, is_grouped: bool, with_logits: bool = False) -> float:
    """Return the peak of a forward pass, whose parts run one after another and so reuse their memory."""
    D, K, inner = shape.width, shape.top_k, shape.expert_width
    queries, keys = shape.heads * shape.head_width, shape.kv_heads * shape.head_width
    # The embeddings, the layer's input, the stream after attention, and its normalised copy.
    stream = 4 * shape.streams * D * size
    # Queries with three terms of their rotation, keys and values. Plain attention also holds H scores per position,
    # twice as they are masked and once in a float32 softmax.
    attention: float = (4 * queries + 2 * keys - D) * size
    attention += 0 if shape.has_fused_attention else shape.heads * length * (2 * size + 4)
    # The gate, its activation, the up projection and their product.
    dense = 3 * shape.dense_width * size
    if is_grouped:  # K copies of the input before and after sorting, of the inner activations and of the output
        experts: float = K * (2 * D * size + max(4 * inner * size, 3 * D * size))
    else:  # a float32 sum, and the same for one expert at a time, which may get twice its share
        experts = 4 * D + min(1, 2 * K / shape.experts) * (3 * D + 3 * inner) * size
    logits = shape.vocabulary * (size + 4) if with_logits else 0  # and their float32 softmax
    return stream + max(attention, dense, experts, logits)


def least_efficient_tokens(on_cpu: bool) -> int:
    """Return the smallest batch in which the overhead per call does not show."""
    return (_CPU_SATURATION if on_cpu else _ACCELERATOR_SATURATION)[1]


def saturating_tokens(shape: Shape, on_cpu: bool) -> int:
    """Return the batch that keeps the device busy."""
    rows, least = _CPU_SATURATION if on_cpu else _ACCELERATOR_SATURATION
    return max(least, rows * shape.experts // shape.top_k if shape.top_k else 0)


def auto_batch_tokens(shape: Shape, on_cpu: bool, free_bytes: float, token_bytes: float) -> int:
    """Return as many tokens as keep the device busy, or fewer if their activations would not fit."""
    saturating, fitting = saturating_tokens(shape, on_cpu), max(1, int(ACTIVATIONS_SHARE * free_bytes / token_bytes))
    # A power of two, so that a little more or less free memory gives the same batches, and so the same rounding.
    return saturating if saturating <= fitting else 1 << fitting.bit_length() - 1


@dataclass(frozen=True)
class Machine:
    """Holds the memory that one job may use. On a CPU, `device_bytes` and `host_bytes` are separate shares."""

    device_bytes: int
    host_bytes: int
    itemsize: int  # of the type that the model computes in
    on_cpu: bool
    batch_tokens: int = 0  # if the user has chosen it


@dataclass(frozen=True)
class Needs:
    """Holds a stage's peaks on one machine, without the memory of Python and its libraries.

    On a CPU the device's share is host memory too, so a job takes `device_bytes + host_bytes`.
    """

    device_bytes: int
    host_bytes: int
    disk_bytes: int  # its output, its saves, and the activations that fit nowhere else
    least_device_bytes: int  # with less, the stage can't run
    is_resident: bool  # whether all weights stay on the device
    output_bytes: int = 0  # the part of `disk_bytes` that stays when the stage has ended


@dataclass(frozen=True)
class Footprint:
    """Holds the bytes that a stage keeps beside the weights, the streams and one forward pass."""

    device: float = 0
    activations: float = 0  # these may be on the device, in host memory or on disk
    save: float = 0
    hot: float = 0  # the part of `activations` that is read most often, and so leaves the device last


@dataclass(frozen=True)
class Demand:
    """Holds what a stage requires of a sweep, whatever the machine."""

    tokens: int
    seq_len: int
    streamed: Footprint  # with one layer loaded at a time
    resident: Footprint | None = None  # with all layers loaded; None if that would not help the stage
    host_bytes: float = 0
    output_bytes: float = 0
    draft_bytes: float = 0  # of output that waits on disk to be joined
    streams: int = 1  # two if the original runs beside the model
    is_saved: bool = True


@dataclass(frozen=True)
class Budget:
    """Holds a sweep's choices for one stage on one machine."""

    needs: Needs
    batch_tokens: int
    prefetches_layers: bool  # whether the next layer is loaded while one runs
    device_room: int  # for stored activations, in bytes
    host_room: int
    activation_bytes: int  # stored at the peak, in all tiers together
    save_bytes: int  # of the largest save
    hot_bytes: float


def stream_bytes(layout: Layout, itemsize: int) -> int:
    """Return the bytes that one token carries from a layer to the next."""
    return layout.shape.streams * layout.width * itemsize


def conversion_bytes(layout: Layout, machine: Machine) -> int:
    """Return the device memory that stored tensors take beside their decoded or converted form, while a layer loads."""
    parts, stored_itemsize = layout.parts, layout.itemsize
    experts = layout.experts * parts.expert
    sent = 0 if machine.on_cpu else min(TRANSFER_BYTES, experts * stored_itemsize)
    if layout.quantisation:  # decoding makes three float32 copies
        decoded = parts.expert if machine.on_cpu else max(parts.expert, min(DECODED_WEIGHTS, experts))
        return max(sent, parts.largest_tensor) + 3 * 4 * decoded
    return max(sent, 0 if stored_itemsize == machine.itemsize else parts.largest_tensor * stored_itemsize)


def transfer_bytes(layout: Layout, machine: Machine) -> int:
    """Return the host memory that weights take on their way to an accelerator.

    Those are the mapped tensors of one transfer, and torch's pinned blocks: it keeps one for each power of two.
    """
    transfer = min(TRANSFER_BYTES, layout.parts.largest_layer * machine.itemsize)
    mapped = max(transfer, layout.parts.largest_tensor * layout.itemsize)
    return 0 if machine.on_cpu else mapped + 2 * transfer


def make_budget(layout: Layout, machine: Machine, demand: Demand) -> Budget:
    """Divide the memory: first weights and an efficient batch, then the next layer, then stored activations."""
    parts, size, on_cpu = layout.parts, machine.itemsize, machine.on_cpu
    token_bytes = bytes_per_token(layout.shape, size, demand.seq_len, not on_cpu)
    layer_bytes = parts.largest_layer * size
    conversion = conversion_bytes(layout, machine)
    always = parts.embeddings * size + conversion

    def tokens_in(batch_tokens: int) -> int:
        return max(demand.seq_len, min(batch_tokens, demand.tokens or batch_tokens))

    def leaves_efficient_batch(taken: float) -> bool:
        tokens = tokens_in(machine.batch_tokens or least_efficient_tokens(on_cpu))
        return taken + tokens * token_bytes / ACTIVATIONS_SHARE <= machine.device_bytes

    footprint, is_resident = demand.streamed, False
    taken = least = always + layer_bytes + footprint.device + _DEVICE_TOKEN_BYTES * demand.tokens
    if demand.resident and leaves_efficient_batch(whole := always + parts.layers * size + demand.resident.device):
        footprint, is_resident, taken = demand.resident, True, whole
    prefetches_layers = not is_resident and leaves_efficient_batch(taken + layer_bytes)
    taken += layer_bytes if prefetches_layers else 0
    batch_tokens = machine.batch_tokens or auto_batch_tokens(
        layout.shape, on_cpu, machine.device_bytes - taken, token_bytes
    )
    batch_bytes = tokens_in(batch_tokens) * stream_bytes(layout, size)
    in_transit = 0 if is_resident else _BATCHES_IN_TRANSIT * batch_bytes
    taken += _PASS_MARGIN * tokens_in(batch_tokens) * token_bytes + in_transit
    least += max(0, _PASS_MARGIN * demand.seq_len * token_bytes - conversion)  # no layer is loaded during a pass then
    host_taken = demand.host_bytes + _HOST_TOKEN_BYTES * demand.tokens + in_transit
    host_taken += transfer_bytes(layout, machine)

    # With all layers loaded, each batch passes through the whole model and no stream is stored.
    streams = 0 if is_resident else demand.streams * demand.tokens * stream_bytes(layout, size)
    save = footprint.save + streams if demand.is_saved else 0
    # A batch's output is stored before its input is dropped.
    activations = streams + footprint.activations + batch_bytes
    device_room = _FILLED_SHARE * max(0, machine.device_bytes - taken)
    host_room = _FILLED_SHARE * max(0, machine.host_bytes - host_taken)
    on_device = min(activations, device_room)
    on_host = min(activations - on_device, host_room)
    on_disk = activations - on_device - on_host
    device_bytes = taken + on_device / _FILLED_SHARE
    needs = Needs(
        device_bytes=math.ceil(max(least, min(device_bytes, machine.device_bytes))),
        host_bytes=math.ceil(host_taken + on_host / _FILLED_SHARE),
        # A save is deleted only when the next is whole.
        disk_bytes=math.ceil(demand.output_bytes + demand.draft_bytes + 2 * save + on_disk),
        least_device_bytes=math.ceil(least),
        is_resident=is_resident,
        output_bytes=math.ceil(demand.output_bytes),
    )
    rooms, sizes = (int(device_room), int(host_room)), (math.ceil(activations), math.ceil(save))
    return Budget(needs, batch_tokens, prefetches_layers, *rooms, *sizes, footprint.hot)
