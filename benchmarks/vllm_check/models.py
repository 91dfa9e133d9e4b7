"""Make a family's random model, wide enough for vLLM's kernels, and Winnow's outputs for it."""

import dataclasses
import re
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING

from winnow.data.tokens import Tokens
from winnow.engine.compute import Compute
from winnow.engine.runner import LayerRunner
from winnow.evaluate.inference.load import load_model
from winnow.model.architecture.config import sections
from winnow.model.checkpoint.weights import Weights
from winnow.model.synth.configs import tiny_config
from winnow.model.synth.write import synthesise
from winnow.prune.checkpoint.apply import PlannedExperts
from winnow.prune.checkpoint.plan import LayerPlan, Plan
from winnow.prune.checkpoint.write import write_checkpoint
from winnow.prune.methods.calibration import Weighted
from winnow.quantise.allocate import expert_matrix
from winnow.quantise.containers.write import write_quantised
from winnow.store.saves import Saves

PROMPTS = torch.randint(3, 250, (4, 32), generator=torch.Generator().manual_seed(0))
COMPUTE = Compute(torch.device("cpu"), torch.float32, 512, 4 * 10**9)
KEEP = [0, 2, 3, 5, 6, 7]
# By pattern, for whichever settings a class has. The first that matches counts.
SIZES = {
    "hidden_size|.*intermediate_size.*|.*ffn_hidden_size|share_expert_dim|q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "(qk_nope|index|indexer|linear.*)_head_dim": 128,
    "(swa_|mamba_)?head_dim|mamba_d_head": 32,
    "sliding_window": 16,
    "attention_chunk_size": 128,
}
EXCEPTIONS = {
    # A CPU has no kernel for its indexed attention.
    "glm5_next": {"qk_rope_head_dim": 0, "layer_types": ["linear_attention"] * 4},
    "kimi_linear": {"mlp_layer_types": ["sparse"] * 4},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "minimax_m3_vl": {"head_dim": 128, "layer_types": ["full_attention"] + ["indexed_attention"] * 3},
    **{name: {"num_experts_per_tok": 1} for name in ("llama4", "llama4_text")},
    "glm4v_moe": {"rope_parameters": {"mrope_section": [4, 2, 2]}},
    # Their towers or positions are tied to the tiny sizes.
    "dots3_note": {"hidden_size": 32},
    "muse_spark": {"hidden_size": 32},
    "hy_v4_vl": {"qk_rope_head_dim": 8},
}
# vLLM knows these by their published checkpoints' names, which are not those of transformers' classes.
PUBLISHED_NAMES = {
    "bailing_hybrid": "BailingMoeV3ForCausalLM",
    "deepseek_ocr2": "DeepseekOCR2ForCausalLM",
    "kimi_k25": "KimiK25ForConditionalGeneration",
    "phimoe": "PhiMoEForCausalLM",
    "unlimited_ocr": "UnlimitedOCRForCausalLM",
}
# Keys of published configs that vLLM reads, and that transformers' classes do without.
_SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
PUBLISHED_KEYS = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "kimi_k25", "sarvam_mla", "axk1"), _SIGMOID),
    **{name: {"head_dim": 32} for name in ("glm4_moe", "param2moe", "sarvam_moe")},
    **{name: {"per_layer_config": {"3": {"head_dim": 64}}} for name in ("gemma4", "gemma4_text")},
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 128, "route_norm": True, "qk_norm": True},
    "glm4v_moe": {"head_dim": 32, "use_qk_norm": False},
    "qwen3_vl_moe": {"norm_topk_prob": True},
    **{name: {"output_gate_type": "silu"} for name in ("qwen4_exp", "qwen4_exp_text")},
    "kimi_linear": {
        "mla_use_nope": True,
        "linear_attn_config": {"kda_layers": [1, 3], "full_attn_layers": [2, 4], "num_heads": 4, "head_dim": 128}
        | {"short_conv_kernel_size": 4},
    },
    "glm5_next": _SIGMOID
    | {"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True, "num_nextn_predict_layers": 0},
    "minimax_m3_vl": _SIGMOID
    | {"rope_theta": 5e6, "partial_rotary_factor": 0.5, "swiglu_beta": 1.0, "use_gemma_norm": True}
    | {
        "hidden_act": "swigluoai",
        "use_routing_bias": True,
        "moe_layer_freq": [1] * 4,
        "sparse_attention_config": {"sparse_attention_freq": [0, 1, 1, 1], "sparse_num_index_heads": 2}
        | {"sparse_index_dim": 128, "sparse_block_size": 128, "sparse_topk_blocks": 16, "use_sparse_attention": True},
    },
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "glm4_moe_lite": {"topk_method": "noaux_tc", "first_k_dense_replace": 1},
    "minimax_m2": {"use_routing_bias": True, "scoring_func": "sigmoid", "rotary_dim": 32},
}
# vLLM computes their linear attention only in bfloat16.
IN_BFLOAT16 = ("qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next", "qwen4_exp", "qwen4_exp_text")


def write_original(model_type, folder, dtype):
    fields = [field.name for field in dataclasses.fields(CONFIG_MAPPING[model_type]().get_text_config())]
    sizes = {field: size for rule, size in reversed(SIZES.items()) for field in fields if re.fullmatch(rule, field)}
    if "kv_lora_rank" in sizes:
        sizes.pop("head_dim", None)
    if "v_head_dim" in fields:
        sizes["v_head_dim"] = 128 if "kv_lora_rank" in sizes else 32
    sizes |= {key: value for key, value in EXCEPTIONS.get(model_type, {}).items() if key in fields}
    config = tiny_config(model_type, sizes)
    sections(config)[-1].update(PUBLISHED_KEYS.get(model_type, {}))
    if model_type == "minimax_m3_vl":
        config["vision_config"]["img_token_compression_config"] = {}
    config |= {"architectures": [PUBLISHED_NAMES[model_type]]} if model_type in PUBLISHED_NAMES else {}
    synthesise(config, folder, dtype, std=0.06)


def write_pruned(original, folder):
    weights = Weights(original)
    tables = weights.layout.routing.hash_layers
    plan = LayerPlan(keep=KEEP, substitutes={1: KEEP[:2], 4: KEEP[-2:]} if tables else {})
    layers = dict.fromkeys(weights.layout.moe_layers, plan)
    write_checkpoint(PlannedExperts(weights, Plan(experts=len(KEEP), layers=layers)), folder, {"settings": {}})


def write_format(pruned, format, folder):
    """Write the checkpoint, and return the runtimes that Winnow claims for it."""
    sources = [Weighted.evenly(Tokens(PROMPTS.flip(1), torch.ones_like(PROMPTS)))]
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        runner = LayerRunner(Weights(pruned), COMPUTE, Path(scratch))
        # For `mixed`: 8 bits in the experts of the first MoE layer, and in the last layer's other matrices.
        first, stack = runner.weights.layout.moe_layers[0], runner.weights.architecture.stack
        last = {f"{stack}.{runner.depth - 1}.{path}": 1.0 for path, _ in runner.layer(runner.depth - 1).named_modules()}
        mixed = {"budget": 2**40, "sensitivities": {expert_matrix(first, "down"): 1.0} | last}
        return write_quantised(runner, format, sources, folder, Saves(), **mixed)["runtimes"]


def write_damaged(folder, target):
    """Copy a checkpoint with each router's rows in reverse, so that tokens go to the wrong experts."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    routers = {roles["router"].names[0] for roles in Weights(folder).map.experts.values()}
    for path in target.glob("*.safetensors"):
        tensors = {name: each.flip(0) if name in routers else each.clone() for name, each in load_file(path).items()}
        save_file(tensors, path, {"format": "pt"})


@torch.inference_mode()
def log_probabilities(folder):
    """Return those of the prompts' tokens, from the model that Winnow scores."""
    logits = load_model(Weights(folder), COMPUTE)(input_ids=PROMPTS, use_cache=False).logits
    return logits[:, :-1].log_softmax(-1).gather(2, PROMPTS[:, 1:, None]).flatten()
