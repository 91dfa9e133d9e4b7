"""Record how each family's published checkpoints name their tensors and spell their config.

The facts are from the loaders of transformers, vLLM and mergekit, and from copies of the models' config files.
"""

import json
import re
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file

import tiny

# Shapes are in letters: E experts, D stream width, I expert width, G twice that. `#` is an expert's number.
SEPARATE = {
    "mlp.gate.weight": "ED",
    "mlp.experts.#.gate_proj.weight": "ID",
    "mlp.experts.#.up_proj.weight": "ID",
    "mlp.experts.#.down_proj.weight": "DI",
}
BIASED = SEPARATE | {"mlp.gate.e_score_correction_bias": "E"}
FUSED = {"mlp.gate.weight": "ED", "mlp.experts.gate_up_proj": "EGD", "mlp.experts.down_proj": "EDI"}
MIXTRAL = {
    "block_sparse_moe.gate.weight": "ED",
    "block_sparse_moe.experts.#.w1.weight": "ID",
    "block_sparse_moe.experts.#.w3.weight": "ID",
    "block_sparse_moe.experts.#.w2.weight": "DI",
}
GRANITE = {
    "block_sparse_moe.router.layer.weight": "ED",
    "block_sparse_moe.input_linear.weight": "EGD",
    "block_sparse_moe.output_linear.weight": "EDI",
}
MULTIMODAL = "model.language_model.layers"


@dataclass(frozen=True)
class Published:
    model_type: str
    count_key: str
    tensors: dict
    layers: str = "model.layers"
    sizes: dict = field(default_factory=dict)  # for the tiny model
    config: dict = field(default_factory=dict)  # as published; None for a key that is absent
    mtp: tuple | None = None  # the start of such a layer's names, and its tensors
    others: tuple = ()  # stored tensors that transformers ignores


NEXTN = {"num_nextn_predict_layers": 1, "num_mtp_layers": None}
FAMILIES = {
    "Qwen2-MoE": Published("qwen2_moe", "num_experts", SEPARATE),
    "Qwen3-MoE": Published("qwen3_moe", "num_experts", SEPARATE),
    "Qwen3-Next": Published(
        "qwen3_next",
        "num_experts",
        SEPARATE,
        config={"layer_types": None, "full_attention_interval": 4},
        mtp=("mtp.layers.0", SEPARATE),
        others=("mtp.fc.weight",),
    ),
    "Qwen3.5-MoE": Published(
        "qwen3_5_moe",
        "num_experts",
        FUSED,
        MULTIMODAL,
        config={"mtp_num_hidden_layers": 1},
        mtp=("mtp.layers.0", SEPARATE),
        others=("mtp.fc.weight",),
    ),
    "Qwen3-VL-MoE": Published(
        "qwen3_vl_moe",
        "num_experts",
        FUSED | {"mlp.experts.gate_up_proj": "EDG", "mlp.experts.down_proj": "EID"},
        MULTIMODAL,
    ),
    "Mixtral": Published("mixtral", "num_local_experts", MIXTRAL),
    "OLMoE": Published("olmoe", "num_experts", SEPARATE),
    "Granite MoE": Published("granitemoe", "num_local_experts", GRANITE),
    "Granite MoE shared": Published("granitemoeshared", "num_local_experts", GRANITE),
    "Granite MoE hybrid": Published(
        "granitemoehybrid",
        "num_local_experts",
        GRANITE,
        config={"layer_types": ["mamba", "attention", "mamba", "mamba"]},
    ),
    "GLM-4.5": Published(
        "glm4_moe",
        "n_routed_experts",
        BIASED,
        config=NEXTN,
        mtp=("model.layers.4", BIASED),
        others=("model.layers.4.eh_proj.weight",),
    ),
    "ERNIE-4.5": Published(
        "ernie4_5_moe",
        "moe_num_experts",
        SEPARATE | {"mlp.moe_statics.e_score_correction_bias": "1E"},
        config={"num_nextn_predict_layers": 1, "moe_k": 2},
        others=("model.mtp_block.0.mlp.up_proj.weight", "model.mtp_linear_proj.0.weight"),
    ),
    "DeepSeek-V2": Published(
        "deepseek_v2", "n_routed_experts", SEPARATE, config={"topk_method": "group_limited_greedy"}
    ),
    "DeepSeek-V3": Published(
        "deepseek_v3",
        "n_routed_experts",
        BIASED,
        config=NEXTN,
        mtp=("model.layers.4", BIASED),
        others=("model.layers.4.shared_head.head.weight",),
    ),
    "Kimi-K2": Published(
        "deepseek_v3",
        "n_routed_experts",
        BIASED,
        config={
            **NEXTN,
            "model_type": "kimi_k2",
            "num_nextn_predict_layers": 0,
            "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        },
        others=("model.layers.0.self_attn.rotary_emb.inv_freq",),
    ),
    "gpt-oss": Published(
        "gpt_oss",
        "num_local_experts",
        {
            **{"mlp.router.weight": "ED", "mlp.experts.gate_up_proj": "EDG", "mlp.experts.down_proj": "EID"},
            **{"mlp.router.bias": "E", "mlp.experts.gate_up_proj_bias": "EG", "mlp.experts.down_proj_bias": "ED"},
        },
        config={"experts_per_token": 2},
    ),
    "MiniMax-M2": Published(
        "minimax_m2",
        "num_local_experts",
        MIXTRAL | {"block_sparse_moe.e_score_correction_bias": "E"},
        config={"use_mtp": True, "num_mtp_modules": 3},
    ),
    "Gemma-4": Published(
        "gemma4",
        "num_experts",
        {
            **{"router.proj.weight": "ED", "router.per_expert_scale": "E"},
            **{"experts.gate_up_proj": "EGD", "experts.down_proj": "EDI"},
        },
        MULTIMODAL,
        sizes={"attention_k_eq_v": True},
        config={"top_k_experts": 2},
    ),
    "Nemotron-H": Published(
        "nemotron_h",
        "n_routed_experts",
        nemotron := {
            **{"mixer.gate.weight": "ED", "mixer.gate.e_score_correction_bias": "E"},
            **{"mixer.experts.#.up_proj.weight": "ID", "mixer.experts.#.down_proj.weight": "DI"},
        },
        "backbone.layers",
        sizes={"layers_block_type": ["mamba", "moe", "attention", "moe"]},
        config={"layers_block_type": None, "hybrid_override_pattern": "ME*E", "num_hidden_layers": 4, **NEXTN},
        mtp=("mtp.layers.1", nemotron),
        others=("mtp.layers.0.eh_proj.weight",),
    ),
    "Llama-4": Published(
        "llama4",
        "num_local_experts",
        {
            "feed_forward.router.weight": "ED",
            "feed_forward.experts.gate_up_proj": "EDG",
            "feed_forward.experts.down_proj": "EID",
        },
        "language_model.model.layers",
        sizes={"interleave_moe_layer_step": 2},
    ),
}
COUNT_SPELLINGS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def expert_shapes(start, tensors, experts, width):
    sizes = {"E": experts, "D": width, "I": 16, "G": 32, "1": 1}
    return {
        f"{start}.{name.replace('#', str(expert))}": tuple(sizes[letter] for letter in letters)
        for name, letters in tensors.items()
        for expert in range(experts)
    }


def save(family, folder, width):
    """Save a model whose experts are made from the table, and return the starts of those layers' names."""
    mamba = {"mamba_n_heads": width // 4} if family.model_type == "granitemoehybrid" else {}
    tiny.synthetic(family.model_type, folder, hidden_size=width, **family.sizes, **mamba)
    stored = tiny.stored_tensors(folder)
    starts = sorted({match[0] for name in stored if is_of_experts(name) and (match := re.match(r".*?\.\d+", name))})
    assert starts and all(start.startswith(f"{family.layers}.") for start in starts)
    tensors = {name: tensor.clone() for name, tensor in stored.items() if not is_of_experts(name)}
    generator = torch.Generator().manual_seed(0)
    for start, table in [*((start, family.tensors) for start in starts), *filter(None, [family.mtp])]:
        for name, shape in expert_shapes(start, table, 8, width).items():
            drawn = torch.randn(shape, generator=generator)
            tensors[name] = drawn / 50 if "correction" in name else drawn / 4 + ("per_expert_scale" in name)
    tensors |= {name: torch.randn(8, 8, generator=generator) for name in family.others}

    # Shards may have any names, and cut through a layer.
    (folder / "model.safetensors").unlink()
    shards = {name: f"model.safetensors-0000{place % 3}-of-3.safetensors" for place, name in enumerate(sorted(tensors))}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in shards if shards[name] == shard}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))

    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    for key, value in (dict.fromkeys(COUNT_SPELLINGS) | {family.count_key: 8} | family.config).items():
        if value is None:
            text.pop(key, None)
        else:
            text[key] = value
    (folder / "config.json").write_text(json.dumps(config))
    return starts


def is_of_experts(name):
    return re.search(r"\.experts\.|\.gate\.|correction_bias|router\.(?!scale)|block_sparse_moe", name)
