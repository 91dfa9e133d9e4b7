"""Say which models mlx-lm 0.32 computes as transformers does, and spell their configs as it needs."""

from typing import Any

from winnow.model.architecture.config import Config, sections
from winnow.model.architecture.derive import Architecture

_WINDOW, _ROPE, _HEADS = "a sliding window", "RoPE scaling", "a head_dim of its own"
_CLIPPING, _NORMALISING = "clip_qkv", "norm_topk_prob"

# Those whose tensors it takes as they are published, but for the experts. Each comes with what it would ignore.
FAMILIES = {
    "deepseek_v3": (),
    "glm4_moe": (_ROPE,),
    "glm4_moe_lite": (),
    "granitemoe": (_HEADS,),
    "mixtral": (_WINDOW, _ROPE, _HEADS),
    "olmoe": (_CLIPPING,),
    "qwen2_moe": (_WINDOW, _ROPE, _HEADS, _NORMALISING),
    "qwen3_5_moe": (),
    "qwen3_moe": (_WINDOW, _ROPE),
}


def family_fault(architecture: Architecture) -> str | None:
    """Return why mlx-lm can't be given this model, if it can't."""
    if (ignored := FAMILIES.get(architecture.config["model_type"])) is None:
        return f"is none of those that Winnow writes for MLX ({', '.join(FAMILIES)})"
    parsed = architecture.text_config
    has = {
        _WINDOW: getattr(parsed, "sliding_window", None),
        _ROPE: parsed.rope_parameters["rope_type"] != "default",
        _HEADS: _head_width(parsed) * parsed.num_attention_heads != parsed.hidden_size,
        **{key: getattr(parsed, key, None) for key in (_CLIPPING, _NORMALISING)},
    }
    return next((f"has {feature}, which mlx-lm would ignore" for feature in ignored if has[feature]), None)


def add_published_keys(config: Config, architecture: Architecture) -> None:
    """Add the keys that a model loses when transformers 5 saves it. mlx-lm knows no others."""
    if len(sections(config)) > 1:  # such models were published by transformers 5
        return
    parsed = architecture.text_config
    rope = dict(parsed.rope_parameters)
    keys = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    keys |= {"rope_scaling": None if rope["rope_type"] == "default" else rope | {"type": rope["rope_type"]}}
    keys |= {"head_dim": _head_width(parsed)}
    keys |= {"num_experts": architecture.experts} if hasattr(parsed, "num_experts") else {}
    config |= {key: value for key, value in keys.items() if key not in config}


def _head_width(parsed: Any) -> int:
    return getattr(parsed, "head_dim", None) or parsed.hidden_size // parsed.num_attention_heads
