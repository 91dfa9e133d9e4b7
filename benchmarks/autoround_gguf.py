"""Write AutoRound's GGUF file from a run's calibration tokens, for `compare`. Run this in its environment.

    python benchmarks/autoround_gguf.py MODEL_FOLDER Q4_K_M OUTPUT_FOLDER results/tokens/*.safetensors

It uses no tuning steps, as AutoRound advises for GGUF.
"""

import sys

import torch
from auto_round import AutoRound
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, format, output, *token_files = sys.argv[1:]
sources = list(map(load_file, token_files))
length = sources[0]["input_ids"].shape[1]
ids = torch.cat([source["input_ids"][source["attention_mask"].bool()] for source in sources])
rows = [row[None] for row in ids.split(length) if len(row) == length]  # joined, since it drops shorter ones
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
data = {"dataset": rows, "nsamples": len(rows), "seqlen": length}
options = {"scheme": f"GGUF:{format}", "iters": 0, "amp": False, "enable_torch_compile": False}
AutoRound(model, AutoTokenizer.from_pretrained(folder), **data, **options).quantize_and_save(
    output, format=f"gguf:{format.lower()}"
)
