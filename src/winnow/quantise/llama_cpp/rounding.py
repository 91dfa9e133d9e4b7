"""Round a converted GGUF file's matrices into ggml's block types, with error feedback from calibration data.

The weights come from the converter's file, so its names, splits and permutations are taken as they are. The model's own
layers give only each matrix's inputs.

Letters: B matrices, R rows, C columns.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from winnow.engine.runner import LayerRunner
from winnow.engine.sweep import Step, sweep
from winnow.errors import WinnowError
from winnow.model.codecs.ggml.blocks import COLUMNS, BlockCodec
from winnow.model.codecs.ggml.types import BLOCK_CODECS
from winnow.prune.methods.calibration import Weighted
from winnow.quantise.gptq import Feedback
from winnow.quantise.hessians import RoutedInputs, gather_inputs
from winnow.quantise.llama_cpp.conversion import Conversion
from winnow.quantise.llama_cpp.convert import Overrides
from winnow.quantise.llama_cpp.draft import Draft
from winnow.quantise.llama_cpp.inputs import column_order, source_modules
from winnow.quantise.llama_cpp.outline import GgufTensor, Outline
from winnow.quantise.memory import expert_batches, gptq_budget
from winnow.store.saves import Saves

_PLAIN_WEIGHTS = 2**22  # that are copied or rounded without data at once
_DOWN = "ffn_down_exps"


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
) -> None:
    """Write the converted file with those tensors in those types, going on from what `path` and `saves` hold.

    The runner has the checkpoint that was converted, and `parts` are the calibration data.
    """
    if not parts:
        raise WinnowError("Winnow's quantiser has no calibration sequence. Give `dataset` more, or raise refit_tokens.")
    draft = Draft(path, converted.reader, types, overrides)
    rounder = _Rounder(runner, outline, converted, types, draft)
    bits = 8 * draft.size_bytes / runner.weights.layout.parameters
    if not draft.is_begun():
        saves.clear()  # first, or an interruption here would leave a save of layers that the draft lacks
        draft.begin()
    for step in sweep(runner, [part.tokens for part in parts], partial(gptq_budget, bits=bits), description, saves):
        rounder.fit_layer(step, [part.weights for part in parts])
        draft.flush()
        converted.release()
    for tensor in outline.tensors:  # those that no layer of the sweep has written
        if tensor.name not in types or tensor.layer is None or tensor.layer >= runner.depth:
            rounder.write_plainly(tensor)
            converted.release()


def rounded_bytes(codec: BlockCodec, weights: Tensor, feedback: Feedback) -> Tensor:
    """Return the bytes of weights [B, R, C]. A group's scales are chosen once it has taken on the errors before it."""
    columns = weights.mT.contiguous()
    units = codec.units(columns)
    codes, multiples = feedback.round(codec.round, columns, units)
    return codec.encode(codes, multiples, units)


class _Rounder:
    def __init__(
        self, runner: LayerRunner, outline: Outline, converted: Conversion, types: Mapping[str, str], draft: Draft
    ) -> None:
        self._stored, self._device = runner.weights.map, runner.compute.device
        self._outline, self._converted, self._types, self._draft = outline, converted, types, draft
        self._modules = source_modules(self._stored, outline)

    def fit_layer(self, step: Step, weights: Sequence[Tensor]) -> None:
        """Round a layer's matrices. `weights` is as in `gather_inputs`."""
        tensors = [item for item in self._outline.tensors if item.layer == step.index and item.name in self._types]
        prefix = f"{self._stored.architecture.stack}.{step.index}."
        paths = {
            tensor: self._modules[tensor.name].removeprefix(prefix)
            for tensor in tensors
            if tensor.name in self._modules and len(tensor.shape) == 2
        }
        hessians, routed = gather_inputs(step, set(paths.values()), weights)
        stacks = [tensor for tensor in tensors if routed and tensor.role.endswith("_exps")]
        for tensor in (tensor for tensor in tensors if tensor not in stacks):
            if (hessian := hessians.get(paths.get(tensor, ""))) and len(hessian.products) == tensor.shape[-1]:
                order = column_order(self._stored, self._outline, tensor).to(self._device)
                self._round(tensor, range(1), Feedback(hessian.estimate()[order][None, :, order], COLUMNS))
            else:  # such as the halves of latent attention's projection, which llama.cpp applies elsewhere
                self.write_plainly(tensor)
        if routed:
            self._fit_experts(step, routed, stacks)

    def write_plainly(self, tensor: GgufTensor) -> None:
        """Copy a tensor, or round it without data if it has a new type."""
        rows = self._rows(tensor)
        for first in range(0, len(rows), count := max(1, _PLAIN_WEIGHTS // tensor.shape[-1])):
            part = rows[first : first + count]
            if tensor.name in self._types:  # each block as a row of its own, whose inputs are unrelated
                blocks = self._values(tensor, part).view(1, -1, (codec := self._codec(tensor)).block)
                feedback = Feedback(torch.eye(codec.block, device=self._device)[None], COLUMNS)
                part = rounded_bytes(codec, blocks, feedback).view(len(part), -1).cpu().numpy()
            self._draft.write(tensor.name, first, part)

    def _fit_experts(self, step: Step, routed: RoutedInputs, stacks: list[GgufTensor]) -> None:
        module = step.runner.experts_of(step.layer)
        for is_down in {tensor.role == _DOWN for tensor in stacks}:
            alike = [tensor for tensor in stacks if (tensor.role == _DOWN) == is_down]
            for experts in expert_batches(step.runner.weights.layout, step.runner.compute.machine):
                feedback = Feedback(routed.estimates(module, experts, alike[0].shape[-1], is_down), COLUMNS)
                for tensor in alike:  # gate and up read the same inputs
                    self._round(tensor, experts, feedback)

    def _round(self, tensor: GgufTensor, matrices: range, feedback: Feedback) -> None:
        first, last = (tensor.shape[-2] * end for end in (matrices.start, matrices.stop))
        weights = self._values(tensor, self._rows(tensor)[first:last]).unflatten(0, (len(matrices), -1))
        self._draft.write(tensor.name, first, rounded_bytes(self._codec(tensor), weights, feedback).cpu().numpy())

    def _codec(self, tensor: GgufTensor) -> BlockCodec:
        return BLOCK_CODECS[self._types[tensor.name]]

    def _rows(self, tensor: GgufTensor) -> np.ndarray:
        data = self._converted.tensor(tensor.name).data
        return data.reshape(-1, data.shape[-1])

    def _values(self, tensor: GgufTensor, rows: np.ndarray) -> Tensor:
        values = np.array(gguf.dequantize(rows, self._converted.tensor(tensor.name).tensor_type))
        if not np.isfinite(values).all():
            raise WinnowError(
                f"{tensor.name} holds NaN or infinity, so it can't be quantised. The weights are damaged."
            )
        return torch.from_numpy(values).to(self._device)
