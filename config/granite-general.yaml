# The run on general text in docs/methods.md, which also says where the data files come from. It is sized for a CPU.
# benchmarks/compare_methods.py scores it on ARC easy.
model: ibm-granite/granite-3.1-1b-a400m-instruct
dtype: float32
dataset: data/code_evol.jsonl:2,data/math_gsm8k.jsonl:2,data/chat_multilingual_oasst.jsonl:3,data/prose_c4.jsonl:3,self-generated:6
seq_len: 512
probe_tokens: 512
method: reconstruct+refit
fidelity: false
benchmarks: []
max_new_tokens: 320
