"""Print the seconds that llm-compressor's REAP takes to observe, without loading. Run this in its environment.

Arguments: the model's folder, the device, the type, and how many sequences, tokens in each, and sequences a batch.
"""

import sys
import time

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.pruning import REAPPruningModifier
from transformers import AutoModelForCausalLM

folder, device, dtype = sys.argv[1:4]
sequences, length, batch = map(int, sys.argv[4:])
model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype), device_map=device)
ids = torch.randint(model.config.vocab_size, (sequences, length), generator=torch.Generator().manual_seed(0))
rows = torch.utils.data.DataLoader([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in ids], batch)

# The clock starts at the first token, so that rebuilding and tracing the model don't count against it.
first_call: list[float] = []
model.get_input_embeddings().register_forward_hook(lambda *_: first_call.append(time.perf_counter()))
recipe = REAPPruningModifier(sparsity=0.0, report_path="saliency.json")
oneshot(model=model, dataset=rows, recipe=recipe, moe_calibrate_all_experts=False)
print(time.perf_counter() - first_call[0])
