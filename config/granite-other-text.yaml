# The comparison off the calibration data in docs/methods.md, which also says where the data files come from.
model: ibm-granite/granite-3.1-1b-a400m-instruct
dtype: float32
dataset: data/code_evol.jsonl:64
add_general_text: false  # so that every method has the same tokens
heldout: data/code_evol.jsonl:21
off_calibration: data/code_oasst.jsonl:22,data/chat_multilingual_oasst.jsonl:22,data/prose_c4.jsonl:20
seq_len: 256
packing: false
probe_tokens: 2048
ratio: 0.25
method: [reap, reconstruct+refit]
benchmarks: []
