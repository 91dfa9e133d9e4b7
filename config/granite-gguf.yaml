# The comparison of quantisers in docs/gguf.md. docs/methods.md says where the data files come from.
model: ibm-granite/granite-3.1-1b-a400m-instruct
dtype: float32
dataset: data/code_evol.jsonl:37,data/math_gsm8k.jsonl:37,data/chat_multilingual_oasst.jsonl:37,data/prose_c4.jsonl:37
heldout: data/code_evol.jsonl:21,data/math_gsm8k.jsonl:20,data/chat_multilingual_oasst.jsonl:22,data/prose_c4.jsonl:20
off_calibration: data/code_oasst.jsonl:22,data/zh_oasst.jsonl:22
seq_len: 256
ratio: 0
benchmarks: []
packing: false
format: Q2_K
