"""Round a converted GGUF file's matrices into ggml's block types, with error feedback from calibration data.

The weights come from the converter's file, so its names, splits and permutations are taken as they are. The model's own
layers give each matrix's inputs, and get the rounded rows back wherever they have the same rows.

Letters: B matrices, R rows, C columns.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from winnow.engine.resume import Totals
from winnow.engine.runner import LayerRunner
from winnow.engine.sweep import Step
from winnow.errors import WinnowError
from winnow.model.codecs.ggml.blocks import COLUMNS, BlockCodec
from winnow.model.codecs.ggml.types import BLOCK_CODECS
from winnow.model.tensors.transfer import to_device
from winnow.prune.methods.calibration import Weighted
from winnow.quantise.calibrated import round_layers
from winnow.quantise.gptq import Feedback
from winnow.quantise.hessians import Hessian
from winnow.quantise.llama_cpp.conversion import Conversion
from winnow.quantise.llama_cpp.convert import Overrides
from winnow.quantise.llama_cpp.draft import Draft
from winnow.quantise.llama_cpp.inputs import (
    column_order,
    expert_rows,
    layer_tensors,
    nearest_rows,
    same_rows,
    source_modules,
)
from winnow.quantise.llama_cpp.outline import GgufTensor, Outline
from winnow.store.saves import Saves

_PLAIN_WEIGHTS = 2**22  # that are copied or rounded without data at once
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Rounded(NamedTuple):
    """Holds a rounded file, and the tensors whose rows are also the model's.

    For a dense one, `places` has the file's row for each of its module's, or -1. A stack of experts has them all in
    order, and an empty list.
    """

    draft: Draft
    places: dict[str, list[int]]


def write_rounded(
    runner: LayerRunner,
    outline: Outline,
    converted: Conversion,
    types: Mapping[str, str],
    overrides: Overrides,
    parts: Sequence[Weighted],
    path: Path,
    saves: Saves,
    description: str,
) -> Rounded:
    """Write the converted file with those tensors in those types, going on from what `path` and `saves` hold.

    The runner has the checkpoint that was converted, and `parts` are as in `round_layers`.
    """
    draft = Draft(path, converted.reader, types, overrides)
    writer = _Writer(converted, draft, runner.compute.device)
    bits = 8 * draft.size_bytes / runner.weights.layout.parameters
    if not draft.is_begun():
        saves.clear()  # first, or an interruption here would leave a save of layers that the draft lacks
        draft.begin()
    if "places" in (record := saves.record()):
        return Rounded(draft, record["places"])
    places: dict[str, Tensor] = {}
    rounder_of = partial(_Rounder, writer, outline, source_modules(runner.weights.map, outline))
    totals = Totals(lambda: places, places.update)
    for index, rounder in round_layers(runner, rounder_of, parts, bits, saves, description, totals=totals):
        places |= rounder.places
        del rounder  # which holds its layer
        for tensor in outline.tensors:  # now, since the converter may hold them with tensors that were rounded
            if tensor.layer == index and tensor.name not in types:
                writer.write_plainly(tensor)
        draft.flush()
        converted.release()
    for tensor in outline.tensors:  # those that no layer of the sweep has written
        if tensor.layer is None or tensor.layer >= runner.depth:
            writer.write_plainly(tensor)
            converted.release()
    draft.flush()
    saves.clear()
    saves.save_record({"places": (listed := {name: rows.tolist() for name, rows in places.items()})})
    return Rounded(draft, listed)


def round_blocks(codec: BlockCodec, weights: Tensor, feedback: Feedback) -> tuple[Tensor, Tensor]:
    """Return the bytes and the values of weights [B, R, C]. A group's scales are chosen after the feedback."""
    columns = weights.mT.contiguous()
    units = codec.units(columns)
    codes, multiples = feedback.round(codec.round, columns, units)
    return codec.encode(codes, multiples, units), codec.values(codes, multiples, units).mT


class _Writer:
    """Takes tensors from the converter, and puts them in the draft."""

    def __init__(self, converted: Conversion, draft: Draft, device: torch.device) -> None:
        self._converted, self.types, self._draft, self._device = converted, draft.types, draft, device

    def read(self, tensor: GgufTensor, matrices: range) -> Tensor:
        """Return some of a stack's matrices, or a tensor's only one: [B, R, C]."""
        first, last = (tensor.shape[-2] * end for end in (matrices.start, matrices.stop))
        return self._values(tensor, self._rows(tensor)[first:last]).unflatten(0, (len(matrices), -1))

    def write(self, tensor: GgufTensor, matrices: range, weights: Tensor, feedback: Feedback) -> Tensor:
        """Round those matrices' weights into the draft, and return the rounded values."""
        stored, values = round_blocks(BLOCK_CODECS[self.types[tensor.name]], weights, feedback)
        self._draft.write(tensor.name, tensor.shape[-2] * matrices.start, stored.cpu().numpy())
        return values

    def write_plainly(self, tensor: GgufTensor) -> None:
        """Copy a tensor, or round it without data if it has a new type."""
        rows = self._rows(tensor)
        for first in range(0, len(rows), count := max(1, _PLAIN_WEIGHTS // tensor.shape[-1])):
            part = rows[first : first + count]
            if tensor.name in self.types:  # each block as a row of its own, whose inputs are unrelated
                codec = BLOCK_CODECS[self.types[tensor.name]]
                feedback = Feedback(torch.eye(codec.block, device=self._device)[None], COLUMNS)
                stored, _ = round_blocks(codec, self._values(tensor, part).view(1, -1, codec.block), feedback)
                part = stored.view(len(part), -1).cpu().numpy()
            self._draft.write(tensor.name, first, part)

    def _rows(self, tensor: GgufTensor) -> np.ndarray:
        data = self._converted.tensor(tensor.name).data
        return data.reshape(-1, data.shape[-1])

    def _values(self, tensor: GgufTensor, rows: np.ndarray) -> Tensor:
        kind = self._converted.tensor(tensor.name).tensor_type
        if dtype := _FLOATS.get(kind.name):  # widened on the device, since one core would take longer than the rounding
            values = to_device(torch.from_numpy(rows).view(dtype), self._device).to(torch.float32, copy=True)
        else:
            values = to_device(torch.from_numpy(gguf.dequantize(rows, kind)), self._device)
        if not values.isfinite().all():
            raise WinnowError(
                f"{tensor.name} holds NaN or infinity, so it can't be quantised. The weights are damaged."
            )
        return values


class _Rounder:
    """Is the `LayerRounder` for a GGUF file."""

    def __init__(self, writer: _Writer, outline: Outline, modules: Mapping[str, str], step: Step) -> None:
        self._writer, self._outline, self._runner, self._layer = writer, outline, step.runner, step.layer
        architecture = step.runner.weights.architecture
        self._dense, self.expert_roles = layer_tensors(architecture, outline, modules, step.index, writer.types)
        self.places = {tensor.name: torch.arange(0) for role in self.expert_roles.values() for tensor in role}
        self.dense_paths = set(filter(None, self._dense.values()))

    def round_dense(self, hessians: Mapping[str, Hessian]) -> None:
        for tensor, path in self._dense.items():
            if path not in hessians or len(hessians[path].products) != tensor.shape[-1]:
                self._writer.write_plainly(tensor)  # such as the halves of latent attention's projection
                continue
            weights = self._writer.read(tensor, range(1))
            order = column_order(self._runner.weights.map, self._outline, tensor).to(weights.device)
            feedback = Feedback(hessians[path].estimate()[order][None, :, order], COLUMNS)
            rounded = self._writer.write(tensor, range(1), weights, feedback)[0]
            matrix = self._layer.get_parameter(f"{path}.weight")
            places = nearest_rows(values := matrix[:, order], weights[0])
            is_same = same_rows(values, weights[0, places])
            matrix[:, order] = rounded[places].to(values).where(is_same, values)
            self.places[tensor.name] = places.where(is_same[:, 0], -1).cpu()

    def round_experts(self, role: str, experts: range, values: Tensor, hessians: Tensor, change: Tensor | None) -> None:
        feedback = Feedback(hessians, COLUMNS)  # gate and up read the same inputs
        for tensor in self.expert_roles[role]:
            weights = self._writer.read(tensor, experts)
            rows = expert_rows(self._runner.experts_of(self._layer), tensor, values)
            is_same = same_rows(rows, weights)
            wanted = weights if change is None else weights.addcmul_(change, is_same)
            rows.copy_(self._writer.write(tensor, experts, wanted, feedback).where(is_same, rows))
            if not is_same.all():
                self.places.pop(tensor.name, None)
