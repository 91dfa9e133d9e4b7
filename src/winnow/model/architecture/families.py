"""List the facts about architectures that `derive` can't get from transformers' classes."""

# Config keys, in every spelling that published checkpoints use.
TEXT_SECTIONS = ("text_config", "llm_config")
COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
GROUP_KEYS = ("n_group", "num_expert_group")
MTP_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules", "use_mtp")

# A hash-routed layer's table, [vocabulary, K]. It holds expert ids, and has no expert axis that would show it.
HASH_TABLE = "tid2eid"

# Checkpoints that ship custom code for an architecture that transformers has under another `model_type`.
ALIASES = {"kimi_k2": "deepseek_v3"}

# By the `model_type` of the text model: those whose fault would otherwise show only after the download, or obscurely.
REFUSED = {
    "dbrx": "its experts are outside transformers' experts interface, where they can't be observed",
    "doge": "its experts are rows of a lookup table",
    "jetmoe": "its attention has experts too, outside transformers' experts interface",
}
