# The comparison on a mix in docs/methods.md, which also says where the data files come from. It is sized for a CPU.
# benchmarks/compare_methods.py runs it over three seeds, and prints the tables.
model: ibm-granite/granite-3.1-1b-a400m-instruct
dtype: float32
dataset: data/code_evol.jsonl:8,data/math_gsm8k.jsonl:2,data/chat_multilingual_oasst.jsonl:3,data/prose_c4.jsonl:3
add_general_text: false  # so that every method has the same tokens
heldout: data/code_evol.jsonl:2,data/math_gsm8k.jsonl:1,data/chat_multilingual_oasst.jsonl:1,data/prose_c4.jsonl:1
off_calibration: data/code_oasst.jsonl:2,data/zh_oasst.jsonl:1
seq_len: 512
probe_tokens: 512
ratio: [0.25, 0.5]
method: [reap, weighted_energy, reconstruct+refit]
benchmarks: []
max_new_tokens: 320
