"""List what vLLM 0.32's source says of the architectures that Winnow supports. This module imports no torch.

`benchmarks/vllm_check` compares these with any installed vLLM. After a change, raise `_VERSION` in
`run/resolve/layouts.py` and `run/resolve/sizes.py`.
"""

from winnow.model.architecture.config import Config

# vLLM finds a model's class by config.json's `architectures`, and not by its `model_type`.
_CAUSAL = """
    Afmoe AXK1 BailingMoe BailingMoeV2 BailingMoeV2_5 BailingMoeV3 Cohere2Moe DeepseekOCR2 DeepseekV2 DeepseekV3
    DeepseekV32 DeepseekV4 Dots3Note Ernie4_5_Moe ExaoneMoe ExaoneMoE FlexOlmo Gemma4 Glm4Moe Glm4MoeLite Glm5Next
    GlmMoeDsa GptOss GraniteMoe GraniteMoeHybrid GraniteMoeShared GraniteMoeSWA HunYuanMoEV1 HYV3 HYV4 Jamba KimiLinear
    Laguna Lfm2Moe Llama4 Mellum MiMoV2 MiMoV2Flash MiniMaxM2 MiniMaxM3Sparse Mixtral NemotronH Olmoe Param2MoE PhiMoE
    Qwen2Moe Qwen3_5Moe Qwen3Moe Qwen3Next Qwen4Exp SarvamMLA SarvamMoE Step3p5 UnlimitedOCR
"""
_MULTIMODAL = """
    Aria BailingMoeV3VL DeepseekV4 Gemma4 Glm4vMoe Glm5Next KimiK25 Llama4 MiniMaxM3Sparse Qwen3_5Moe Qwen3OmniMoe
    Qwen3VLMoe Qwen4Exp Step3p7
"""
ARCHITECTURES = frozenset(
    [f"{name}ForCausalLM" for name in _CAUSAL.split()]
    + [f"{name}ForConditionalGeneration" for name in _MULTIMODAL.split()]
    + ["NemotronH_Nano_Omni_Reasoning_V3", "NemotronH_Super_Omni_Reasoning_V3", "NemotronH_Omni_Reasoning_V3"]
)

# vLLM joins those of each set that a block has into one matrix, which has one scheme.
FUSED = (
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "index_q_proj", "index_k_proj", "indexer.index_qk_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
# By `model_type`. These have a projection in such a set that is never quantised.
FUSES_PLAIN = ("bailing_hybrid", "glm5_next", "kimi_linear", "minimax_m3_vl", "qwen4_exp")
# It builds their attention without a scheme, whatever the config says.
PLAIN_ATTENTION = ("glm5_next",)
# For the config's `ignore`. vLLM has its own names for some modules in these towers, and would take them for quantised.
TOWERS = r"re:(.*\.)?(visual|vision_\w+|audio_\w+)\..*"
# transformers has only fused experts for these. vLLM's classes pass single ones on to its common loader.
SINGLE_EXPERTS = ("gemma4", "granitemoeshared", "qwen3_vl_moe")


def has_architecture(config: Config) -> bool:
    return not ARCHITECTURES.isdisjoint(config.get("architectures") or ())


def family(model_type: str) -> str:
    """Return the name that a multimodal model shares with its text model."""
    return model_type.removesuffix("_text")
