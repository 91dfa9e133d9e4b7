"""Express Granite MoE as Mixtral, which computes the same once Granite's four multipliers are in the weights.

transformers decodes quantised experts only where a class takes a tensor for each expert, and Granite's takes none.
"""

import math
from dataclasses import dataclass
from typing import Any

from winnow.model.architecture.config import Config

EXPERT_NAMES = {"gate_up": ("w1", "w3"), "down": ("w2",)}

_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
_EXPLICIT = ("num_key_value_heads", "max_position_embeddings", "rope_parameters")  # the classes' defaults differ


@dataclass(frozen=True)
class AsMixtral:
    """Converts a Granite's config and tensors. The residual stream is scaled by a constant, which norms remove."""

    parsed: Any  # transformers' config

    @property
    def _embeddings(self) -> float:
        """Return the embeddings' factor: a power of two, which is exact, chosen to keep the outputs' size."""
        return 2.0 ** round(math.log2(self.parsed.embedding_multiplier / self.parsed.residual_multiplier))

    @property
    def _stream(self) -> float:
        return self._embeddings / self.parsed.embedding_multiplier

    def factor(self, name: str) -> float:
        """Return what the tensor of that name in Mixtral is multiplied by."""
        parsed = self.parsed
        head = self._embeddings if parsed.tie_word_embeddings else 1.0
        factors = {
            "embed_tokens": self._embeddings,
            "q_proj": parsed.attention_multiplier * math.sqrt(parsed.hidden_size // parsed.num_attention_heads),
            "o_proj": parsed.residual_multiplier * self._stream,
            "w2": parsed.residual_multiplier * self._stream,
            "norm": 1 / (parsed.logits_scaling * head),
            "lm_head": head,
        }
        return factors.get(name.split(".")[-2], 1.0)

    def config(self, granite: Config) -> Config:
        kept = {key: value for key, value in granite.items() if key not in (*_MULTIPLIERS, "attention_bias")}
        return kept | {
            "architectures": ["MixtralForCausalLM"],
            "model_type": "mixtral",
            "rms_norm_eps": self.parsed.rms_norm_eps * self._stream**2,
            "sliding_window": None,
            **{key: getattr(self.parsed, key) for key in _EXPLICIT},
        }
