"""Find damaged weights: NaN, infinity, and the zeros that an interrupted download leaves in a file of full size.

Sound models have zeros too, in biases, padded vocabularies, dead experts and layers that were added as the identity.
Those fill whole rows of a few kinds of matrix, whereas a download stops at any byte.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from winnow.errors import WinnowError
from winnow.model.checkpoint.headers import any_weight_files
from winnow.model.tensors.files import map_tensor, names_in_file_order

_ALLOW_ZEROS = "WINNOW_ALLOW_ZEROS"
_CLIPPING_BOUND = re.compile(r"_(min|max)$")  # Gemma-4's towers store an unlimited one as infinity
_ADDED_TO_SCORES = re.compile(r"(bias|sinks?)$")  # where minus infinity bars a choice
_ONE_EXPERT = re.compile(r".*experts\.\d+\.")
_OFFSET = re.compile(r"(bias|biases|zero_point|qzeros|g_idx)$")  # any part of these may be zero
_MAY_BE_ZERO = re.compile(r"experts\.\d+\.|\b(o_proj|out_proj|down_proj|w2)\b")  # as a whole matrix
_MOST_PADDING = 1 / 4  # of a matrix's rows
_FEWEST_IN_A_PART = 8  # numbers on each side of the place where zeros begin within a row
_LEAST_DENSITY = 0.9
_LEAST_QUANTISED_GAP = 2**20  # bytes; rounding can zero a few rows and part of the next
_PIECE = 2**24  # numbers compared at once


def check_checkpoint(folder: Path) -> None:
    """Read all of a model's safetensors files, and refuse any damage."""
    for shard in (folder / name for name in any_weight_files(folder) if not name.endswith(".bin")):
        check_shard_end(shard)
        for name, tensor in _from_the_end(shard):
            check_tensor(shard, name, tensor)


def check_tensor(shard: Path, name: str, tensor: Tensor) -> None:
    """Refuse a stored tensor with NaN, infinity or a gap of zeros. This is one pass at the speed of memory."""
    if not tensor.numel():
        return
    if _has_bad_numbers(name, tensor):
        raise WinnowError(
            f"{name} in {shard} holds NaN or infinity. Download or copy the file again; "
            "if that changes nothing, the model was saved that way and can't be used."
        )
    if _is_matrix(tensor) and _has_gap(_rows(tensor), 0 if _is_unquantised(tensor) else _LEAST_QUANTISED_GAP):
        _refuse_zeros(shard, f"has a gap of zeros in {name}")


def check_shard_end(shard: Path) -> None:
    """Refuse a shard that is zero from some byte on. Of a sound one, this reads only the last rows."""
    fault, zeroed = "holds only zeros from {} to its end", dict[str, str]()  # a matrix, by its module
    holds_only_offsets = True
    for name, tensor in _from_the_end(shard):
        rows, is_offset = _rows(tensor), bool(_OFFSET.search(name))
        filled, holds_only_offsets = _filled_rows(rows), holds_only_offsets and is_offset
        if _is_matrix(tensor) and not is_offset and filled < len(rows):
            zeroed[(_ONE_EXPERT.match(name) or [name.rpartition(".")[0]])[0]] = name
            is_padding = filled >= (1 - _MOST_PADDING) * len(rows)
            if len(zeroed) > 1 or not (is_padding or (not filled and _MAY_BE_ZERO.search(name))):
                _refuse_zeros(shard, fault.format(name))
        if filled:
            if _is_unquantised(tensor) and not is_offset and _stops_midway(rows, filled - 1):
                _refuse_zeros(shard, fault.format(name))
            return
    if not holds_only_offsets:
        _refuse_zeros(shard, "holds only zeros")


def _from_the_end(shard: Path) -> Iterator[tuple[str, Tensor]]:
    tensors = ((name, map_tensor(shard, name)) for name in reversed(names_in_file_order(shard)))
    return ((name, tensor) for name, tensor in tensors if tensor.numel())


def _has_bad_numbers(name: str, tensor: Tensor) -> bool:
    if tensor.dtype == torch.float8_e4m3fn:  # it has no infinity, and a NaN of each sign
        return bool(tensor.view(torch.int8).amax() == 127 or tensor.view(torch.uint8).amax() == 255)
    if tensor.dtype == torch.float8_e8m0fnu or (tensor.dtype == torch.uint8 and name.endswith("_scales")):
        return bool(tensor.view(torch.uint8).amax() == 255)
    if not _is_unquantised(tensor):
        return False
    least, most = tensor.aminmax()
    if tensor.numel() == 1 and _CLIPPING_BOUND.search(name):
        return bool(most.isnan())
    may_bar = not _is_matrix(tensor) and _ADDED_TO_SCORES.search(name)
    return not (most.isfinite() and (may_bar or least.isfinite()))


def _has_gap(rows: Tensor, least_bytes: int) -> bool:
    """Return whether a run of zero rows, of at least so many bytes, begins or ends in the middle of another row."""
    if not (is_zero := (rows[:, 0] == 0) & (rows[:, -1] == 0)).any():
        return False
    for candidates in is_zero.nonzero()[:, 0].split(max(1, _PIECE // rows.shape[1])):
        is_zero[candidates] = (rows[candidates] == 0).all(1)
    edge = is_zero.new_zeros(1)
    runs = is_zero.diff(prepend=edge, append=edge).nonzero().view(-1, 2).tolist()
    return any(
        (start > 0 and _stops_midway(rows, start - 1)) or (end < len(rows) and _stops_midway(rows, end, from_end=True))
        for start, end in runs
        if (end - start) * rows[0].nbytes >= least_bytes
    )


def _stops_midway(rows: Tensor, row: int, from_end: bool = False) -> bool:
    """Return whether a row is dense up to some column and zero after it, where the row before it is dense."""
    other = row + 1 if from_end else row - 1
    is_set = rows[[row, other] if other in range(len(rows)) else [row]] != 0
    is_set = is_set.flip(1) if from_end else is_set
    cut = int(is_set[0].nonzero().max()) + 1
    parts = [is_set[0, :cut], *is_set[1:, cut:]]
    if min(cut, rows.shape[1] - cut) < _FEWEST_IN_A_PART or (len(parts) == 1 and len(rows) > 1):
        return False
    return all(part.float().mean() >= _LEAST_DENSITY for part in parts)


def _filled_rows(rows: Tensor) -> int:
    """Return the number of rows up to the last that is not zero."""
    end, step = len(rows), 1
    while end:
        start = max(0, end - step)
        if len(found := (rows[start:end] != 0).any(1).nonzero()):
            return start + int(found.max()) + 1
        end, step = start, max(1, min(2 * step, _PIECE // rows.shape[1]))
    return 0


def _rows(tensor: Tensor) -> Tensor:
    """Return the tensor's bits as rows of integers. Minus zero, which masking a weight leaves, is then not zero."""
    bits = tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.dtype.itemsize])
    if bits.ndim == 4 and tensor.dtype == torch.uint8:  # MXFP4 cuts each row into blocks of 16 bytes
        bits = bits.flatten(2)
    return bits.reshape(-1, bits.shape[-1]) if _is_matrix(tensor) else bits.reshape(1, -1)


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.squeeze().ndim > 1


def _is_unquantised(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype.itemsize > 1


def _refuse_zeros(shard: Path, fault: str) -> None:
    if os.environ.get(_ALLOW_ZEROS) == "1":
        return
    file = shard.resolve() if shard.is_symlink() else "it"  # the Hub's cache would link to the same file again
    raise WinnowError(
        f"{shard} {fault}, as an interrupted download leaves it. Delete {file}, then download or copy it again. "
        f"If the model was saved that way, set {_ALLOW_ZEROS}=1 in the environment."
    )
