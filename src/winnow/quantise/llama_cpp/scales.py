"""Tune the scales of a rounded GGUF file by distillation, in place. Its codes and its size stay as they are."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from winnow.engine.runner import LayerRunner
from winnow.model.codecs.ggml.decode import decode, rescaled
from winnow.model.tensors.snapshot import delete_snapshot
from winnow.model.tensors.transfer import to_device
from winnow.prune.methods.calibration import Weighted
from winnow.quantise.distil import Factors, distil
from winnow.quantise.llama_cpp.inputs import column_order, expert_rows, layer_tensors, source_modules
from winnow.quantise.llama_cpp.outline import GgufTensor, Outline
from winnow.quantise.llama_cpp.rounding import Rounded
from winnow.quantise.llama_cpp.tensor_types import ERRORS
from winnow.quantise.memory import decoded_at_once
from winnow.store.saves import Saves

_LEAST_ERROR = 0.01  # which is about 3.9 bits a weight; on Granite at 4.9 it gained nothing


def distil_scales(
    runner: LayerRunner,
    outline: Outline,
    rounded: Rounded,
    original: LayerRunner,
    data: Weighted,
    saves: Saves,
    description: str,
) -> dict[str, Any] | None:
    """Rescale the file's rows if that helps, and return a record if it was tried. The arguments are as in `distil`."""
    if (record := saves.record()).get("distilled"):
        return record["distilled"]
    student = GgufStudent(runner, outline, rounded)
    if student.error < _LEAST_ERROR or len(data.tokens) < 2:
        return None
    factors, before, after = distil(student, original, data, saves, description)
    if saves.folder:  # so that no row gets its factor twice; after a kill here, the file is tuned again as it then is
        delete_snapshot(saves.folder)
    for index, of_layer in enumerate(factors or ()):
        student.store(index, of_layer)
    rounded.draft.flush()
    distilled = {"tokens": data.tokens.count, "kl_before": before, "kl_after": after, "is_applied": bool(factors)}
    saves.save_record(record | {"distilled": distilled})
    return distilled


class _Match(NamedTuple):
    """Says which rows of a layer's parameter a tensor of the file holds."""

    tensor: GgufTensor
    path: str
    places: Tensor | None  # as in `Rounded`; None for experts


class GgufStudent:
    """Is the `Student` for a GGUF file. A matrix that is not the same in the file and in its module stays unrounded."""

    def __init__(self, runner: LayerRunner, outline: Outline, rounded: Rounded) -> None:
        self.runner, self._outline, self._draft, self._types = runner, outline, rounded.draft, rounded.draft.types
        self._matches: list[list[_Match]] = []
        self._replaced: list[list[str]] = []  # the experts' roles that need not be read from the checkpoint
        self.rows: list[dict[str, torch.Size]] = []
        architecture, modules = runner.weights.architecture, source_modules(runner.weights.map, outline)
        for index in range(runner.depth):
            dense, roles = layer_tensors(architecture, outline, modules, index, rounded.places)
            matches = [
                _Match(tensor, f"{path}.weight", torch.tensor(rounded.places[tensor.name]))
                for tensor, path in dense.items()
            ]
            self.rows.append({match.path: match.places.shape for match in matches if match.places is not None})
            self._replaced.append([])
            for role, tensors in roles.items():
                stack = architecture.tensors[role]
                shape = architecture.common_form(role, stack.meta(architecture.experts)).shape[:2]
                matches += [_Match(tensor, stack.name, None) for tensor in tensors]
                self.rows[-1][stack.name] = shape
                self._replaced[-1] += [role] if sum(tensor.shape[-2] for tensor in tensors) == shape[1] else []
            self._matches.append(matches)
        sizes = {match.tensor.name: math.prod(match.tensor.shape) for layer in self._matches for match in layer}
        self.error = sum(size * ERRORS[self._types[name]] for name, size in sizes.items()) / max(1, sum(sizes.values()))

    def layer(self, index: int, factors: Factors) -> nn.Module:
        layer = self.runner.build_layer(index, unread=self._replaced[index])
        for match in self._matches[index]:
            matrix, kind = layer.get_parameter(match.path), self._types[match.tensor.name]
            if match.places is None:
                experts = self.runner.experts_of(layer)
                stack = expert_rows(experts, match.tensor, matrix.mT if experts.is_transposed else matrix)
                for first, rows in self._rescaled(match, factors):
                    stack[first : first + len(rows)] = decode(kind, rows)
            else:
                ((_, rows),), places = self._rescaled(match, factors), match.places.to(matrix.device)
                columns = column_order(self.runner.weights.map, self._outline, match.tensor).argsort().to(matrix.device)
                values = decode(kind, rows[0, places]).index_select(1, columns)
                matrix.copy_(values.where(places[:, None] >= 0, matrix))
        return layer

    def store(self, index: int, factors: Factors) -> None:
        """Multiply a layer's rows in the file by the factors."""
        for match in self._matches[index]:
            for first, rows in self._rescaled(match, factors):
                self._draft.write(match.tensor.name, first * rows.shape[1], rows.cpu().numpy())

    def _rescaled(self, match: _Match, factors: Factors) -> Iterator[tuple[int, Tensor]]:
        """Yield some of a tensor's matrices at a time: the first one's place, and their bytes [B, R, bytes]."""
        tensor, ours, device = match.tensor, factors[match.path], self.runner.compute.device
        if match.places is None:
            theirs = expert_rows(self.runner.weights.architecture.experts_module, tensor, ours)
        else:
            is_held = match.places >= 0
            theirs = torch.ones(tensor.shape[0]).index_put_((match.places[is_held],), ours[is_held])[None]
        stored = torch.from_numpy(self._draft.read(tensor.name)).view(*theirs.shape, -1)
        count, theirs = max(1, decoded_at_once(device.type == "cpu") // math.prod(tensor.shape[-2:])), theirs.to(device)
        for first in range(0, len(stored), count):
            some = slice(first, first + count)
            yield first, rescaled(self._types[tensor.name], to_device(stored[some], device), theirs[some])
