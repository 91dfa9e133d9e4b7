"""Route Llama-4 through transformers' experts interface. Its stock block runs every expert on every token.

Its gate scales an expert's input, not its output; `experts.ungated` accounts for that.
"""

from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS


def is_llama4(experts: nn.Module) -> bool:
    return type(experts).__name__ == "Llama4TextExperts"


def use_experts_interface(model: Any) -> None:
    """Make this instance of Llama-4 use the experts interface. Other architectures are left alone."""
    for block in model.modules():
        if is_llama4(experts := getattr(block, "experts", block)) and experts is not block:
            experts.config = model.config.get_text_config()
            experts.has_gate = experts.is_transposed = experts.is_concatenated = True
            experts.has_bias = experts.has_post_expert_norm = experts._is_expert_parallel = False
            experts._apply_gate = MethodType(_apply_gate, experts)
            block.forward = MethodType(_routed_forward, block)


def _apply_gate(experts: Any, projected: Tensor) -> Tensor:
    gate, up = projected.chunk(2, dim=-1)
    return experts.act_fn(gate) * up


def _routed_forward(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    hidden = hidden.flatten(0, -2)
    gates, logits = block.router(hidden)
    index = logits.topk(block.top_k).indices
    run = ALL_EXPERTS_FUNCTIONS[block.experts.config._experts_implementation]
    return block.shared_expert(hidden) + run(block.experts, hidden, index, gates.gather(1, index)), logits
