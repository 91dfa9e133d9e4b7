"""Run llm-compressor's GPTQ for int4.py. Run this in its environment.

Arguments: the model's folder, the token file, the device, `all` or `routed` for the tokens that each expert is
calibrated on, and the file for the rounded matrices. The last line printed is the seconds, without loading or saving.
"""

import sys
import time

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

folder, token_file, device, experts_see, output = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map=device)
ids = load_file(token_file)["input_ids"]
rows = torch.utils.data.DataLoader([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in ids], 4)

# The clock starts at the first token, so that rebuilding and tracing the model don't count against it.
first_call: list[tuple[float, float]] = []
model.get_input_embeddings().register_forward_hook(
    lambda *_: first_call.append((time.perf_counter(), time.process_time()))
)
recipe = GPTQModifier(targets="Linear", scheme="W4A16", ignore=["lm_head", "re:.*router.*"])
oneshot(model=model, dataset=rows, recipe=recipe, moe_calibrate_all_experts=experts_see == "all")
seconds = time.perf_counter() - first_call[0][0], time.process_time() - first_call[0][1]
rounded = {name: module.weight for name, module in model.named_modules() if hasattr(module, "weight_scale")}
save_file({name: weight.detach().cpu().contiguous() for name, weight in rounded.items()}, output)
print(*seconds)
