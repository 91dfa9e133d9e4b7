"""Choose a type for each tensor of a GGUF file, within a budget of bytes. This module imports no torch.

A type's loss is its error times the tensor's sensitivity, which lies between what was measured and what is assumed from
the tensor's role and layer.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from statistics import geometric_mean
from typing import TYPE_CHECKING

from winnow.errors import WinnowError
from winnow.quantise.allocate import Option, allocate

if TYPE_CHECKING:
    from winnow.quantise.llama_cpp.outline import GgufTensor

Pins = Sequence[tuple[str, str]]  # patterns with their types. The first that is found in a tensor's name applies.

# The mean squared error of each codec in `model.codecs.ggml` on normal weights, as a share of their variance.
ERRORS = {
    **{"IQ2_XXS": 0.107, "IQ2_XS": 0.083, "IQ2_S": 0.058, "Q2_K": 0.069, "IQ3_XXS": 0.032, "IQ3_S": 0.017},
    **{"Q3_K": 0.0206, "IQ4_XS": 0.0055, "Q4_K": 0.005, "Q5_K": 0.0012, "Q6_K": 0.00028},
    **{"IQ4_NL": 0.0054, "Q5_0": 0.0016, "Q8_0": 0.000024},
}
_UNQUANTISED = ("F32", "F16", "BF16")
# A whole tensor matters about as much as any other of its layer, however large it is. So attention gets more bits
# than the experts, and the more so the more experts there are. The figures are Granite's.
_ROLES = {"attn_q": 0.5, "attn_k": 0.6, "attn_v": 2, "attn_qkv": 3, "ffn_up": 1.4, "ffn_gate_up": 2.4, "ffn_down": 1.8}
_FIRST_LAYERS_SHARE, _FIRST_LAYERS = 0.2, 2  # their errors pass through all others, and change the routing there
_HEAD, _EMBEDDINGS = 4, 1  # for each layer of the model
# A measurement misses what error feedback and changed routing do, so on Granite it alone is no better than these.
_TRUST = 0.5


class TypeChoice:
    """Holds the types that each tensor may take. Sizes are those of all tensors together, without the file's header."""

    def __init__(
        self,
        tensors: Sequence["GgufTensor"],
        quantised: Set[str],
        pins: Pins,
        measured: Mapping[str, float] | None = None,
    ) -> None:
        """The tensors that are not among `quantised` stay as they are. `measured` has sensitivities, by tensor."""
        free = [tensor for tensor in tensors if tensor.name in quantised]
        _check_patterns(free, pins)
        depth = 1 + max(tensor.layer or 0 for tensor in tensors)
        head = head_name(tensors)
        assumed = {tensor.name: _assumed_sensitivity(tensor, depth, head) for tensor in free}
        sensitivities = _blended(assumed, measured or {})
        self._dtypes, self._is_pinned = {tensor.name: tensor.dtype for tensor in tensors}, bool(pins)
        self._options = {tensor.name: [Option(tensor.dtype, tensor.size_bytes(tensor.dtype), 0)] for tensor in tensors}
        for tensor in free:
            sensitivity, errors = sensitivities[tensor.name], _allowed(tensor, pins).items()
            self._options[tensor.name] = [Option(name, tensor.size_bytes(name), sensitivity * e) for name, e in errors]
        self.least_bytes = sum(min(option.size_bytes for option in some) for some in self._options.values())
        self.most_bytes = sum(min(some, key=lambda option: option.loss).size_bytes for some in self._options.values())

    def refusal(self, budget: int) -> str | None:
        """Return why the tensors can't fit in a format that has so many bytes for them, if they can't."""
        if self.least_bytes <= budget:
            return None
        cause, remedy = (
            ("tensor_types and the smallest types for the rest take", "pin smaller types")
            if self._is_pinned
            else ("quantiser=winnow takes at least", "set quantiser=llama.cpp")
        )
        excess = (self.least_bytes - budget) / 1e6
        return f"{cause} {excess:,.1f} MB more than this format has. Choose one with more bits, or {remedy}."

    def within(self, budget: int) -> dict[str, str]:
        """Return the new type of each tensor that gets one."""
        if refusal := self.refusal(budget):
            raise WinnowError(refusal)
        chosen = allocate(self._options, budget).items()
        return {name: option.name for name, option in chosen if option.name != self._dtypes[name]}


def head_name(tensors: Sequence["GgufTensor"]) -> str:
    return "output.weight" if any(tensor.name == "output.weight" for tensor in tensors) else "token_embd.weight"


def quantised_names(types: Mapping[str, str]) -> frozenset[str]:
    return frozenset(name for name, dtype in types.items() if dtype not in _UNQUANTISED)


def main_type(tensors: Sequence["GgufTensor"], types: Mapping[str, str]) -> str:
    """Return which of the new types most weights have."""
    weights = Counter[str]()
    for tensor in (tensor for tensor in tensors if tensor.name in types):
        weights[types[tensor.name]] += math.prod(tensor.shape)
    return weights.most_common(1)[0][0]


def _check_patterns(free: Sequence["GgufTensor"], pins: Pins) -> None:
    pinned_before = set[str]()
    for pattern, pinned in pins:
        if not (found := {tensor.name for tensor in free if re.search(pattern, tensor.name)}):
            roles = ", ".join(dict.fromkeys(tensor.role for tensor in free))
            raise WinnowError(
                f"tensor_types: {pattern}={pinned} matches no tensor that is quantised. Their names are like "
                f"{free[-1].name}, with one of: {roles}."
            )
        if found <= pinned_before:
            raise WinnowError(
                f"tensor_types: {pattern}={pinned} would not apply, since earlier patterns match all its tensors, such "
                f"as {min(found)}. Put it first."
            )
        pinned_before |= found


def _allowed(tensor: "GgufTensor", pins: Pins) -> dict[str, float]:
    """Return the error of each type that the tensor may take. If the original's is quantised, that one has none."""
    fitting = {name: error for name, error in ERRORS.items() if tensor.takes(name)}
    for pattern, pinned in pins:
        if re.search(pattern, tensor.name):
            if pinned not in fitting:
                raise WinnowError(
                    f"tensor_types: {pattern}={pinned} does not suit {tensor.name}, whose rows have {tensor.shape[-1]} "
                    f"weights. Choose {', '.join(fitting)}."
                )
            return {pinned: fitting[pinned]}
    return fitting if tensor.dtype in _UNQUANTISED else fitting | {tensor.dtype: 0}


def _blended(assumed: Mapping[str, float], measured: Mapping[str, float]) -> dict[str, float]:
    """Move the assumed sensitivities towards those that were measured, once both have the same geometric mean."""
    ratios = {name: measured[name] / value for name, value in assumed.items() if measured.get(name, 0) > 0}
    usual = geometric_mean(ratios.values()) if ratios else 1
    return {name: value * (ratios.get(name, usual) / usual) ** _TRUST for name, value in assumed.items()}


def _assumed_sensitivity(tensor: "GgufTensor", depth: int, head: str) -> float:
    if tensor.layer is None:
        return depth * (_HEAD * (tensor.name == head) + _EMBEDDINGS * (tensor.name != "output.weight"))
    by_role = _ROLES.get(re.sub("_(exps|shexp)$", "", tensor.role), 1)
    return by_role * (_FIRST_LAYERS if tensor.layer < math.ceil(_FIRST_LAYERS_SHARE * depth) else 1)
