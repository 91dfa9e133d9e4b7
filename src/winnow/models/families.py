"""Architectures as data: which tensors have an expert axis, and which config keys describe the router."""

from dataclasses import dataclass
from typing import Literal

LAYERS = "model.layers"

Role = Literal["router", "selection_bias", "gate_up", "down"]


@dataclass(frozen=True)
class ExpertTensor:
    """A tensor whose first axis is the experts. Names are relative to the decoder layer."""

    loaded: str  # its name in transformers' class
    # Its names in published checkpoints. With `{expert}`, each expert is stored apart, and the parts are
    # joined along their rows.
    published: tuple[str, ...] = ()


@dataclass(frozen=True)
class Family:
    tensors: dict[Role, ExpertTensor]
    count_keys: tuple[str, ...]  # every spelling of the number of experts
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalises: bool = True  # whether the top-k gates sum to 1, where the config does not say
    normalise_key: str | None = None
    gate_scale_key: str | None = None
    output_scale_key: str | None = None  # multiplies the block's output on its way into the residual stream
    grouped: bool = False  # whether the router reads n_group and topk_group
    mtp_keys: tuple[str, ...] = ()  # every spelling of the number of multi-token-prediction layers


def _separate_experts(block: str, gate: str, up: str, down: str) -> dict[Role, ExpertTensor]:
    expert = block + ".experts.{expert}"
    return {
        "router": ExpertTensor("mlp.gate.weight", (f"{block}.gate.weight",)),
        "gate_up": ExpertTensor("mlp.experts.gate_up_proj", (f"{expert}.{gate}.weight", f"{expert}.{up}.weight")),
        "down": ExpertTensor("mlp.experts.down_proj", (f"{expert}.{down}.weight",)),
    }


# By `model_type`.
FAMILIES = {
    "granitemoe": Family(
        tensors={
            "router": ExpertTensor("block_sparse_moe.router.weight", ("block_sparse_moe.router.layer.weight",)),
            "gate_up": ExpertTensor("block_sparse_moe.experts.gate_up_proj", ("block_sparse_moe.input_linear.weight",)),
            "down": ExpertTensor("block_sparse_moe.experts.down_proj", ("block_sparse_moe.output_linear.weight",)),
        },
        count_keys=("num_local_experts",),
        output_scale_key="residual_multiplier",
    ),
    "mixtral": Family(
        tensors=_separate_experts("block_sparse_moe", "w1", "w3", "w2"),
        count_keys=("num_local_experts", "num_experts"),
    ),
    "qwen3_moe": Family(
        tensors=_separate_experts("mlp", "gate_proj", "up_proj", "down_proj"),
        count_keys=("num_experts", "num_local_experts"),
        normalises=False,
        normalise_key="norm_topk_prob",
    ),
    "glm4_moe": Family(
        tensors={
            **_separate_experts("mlp", "gate_proj", "up_proj", "down_proj"),
            "selection_bias": ExpertTensor("mlp.gate.e_score_correction_bias"),
        },
        count_keys=("n_routed_experts", "num_local_experts"),
        scoring="sigmoid",
        normalise_key="norm_topk_prob",
        gate_scale_key="routed_scaling_factor",
        grouped=True,
        mtp_keys=("num_nextn_predict_layers", "num_mtp_layers"),
    ),
}
