"""Read experts that a quantiser has stored one by one, for a class whose checkpoints have them fused.

llm-compressor and ModelOpt quantise only Linear modules, so they first split fused experts into such modules.
"""

from typing import Any

from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter

from winnow.model.architecture.derive import Architecture

# Gate, up and down. vLLM takes the second spelling for Granite.
_SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def linear_expert_converters(architecture: Architecture) -> list[Any]:
    """Return the conversions that join such experts. There are none if the class interleaves gate and up."""
    experts = architecture.experts_module
    if not (experts.has_gate and experts.is_concatenated):
        return []

    def converter(sources: list[str], target: str) -> Any:
        operations: list[Any] = [MergeModulelist(dim=0), *([Concatenate(dim=1)] if len(sources) > 1 else [])]
        operations += [Transpose(1, 2)] if experts.is_transposed else []
        return WeightConverter([f".experts.*.{name}.weight" for name in sources], f".experts.{target}", operations)

    return [
        each
        for gate, up, down in _SPELLINGS
        for each in (converter([gate, up], "gate_up_proj"), converter([down], "down_proj"))
    ]
