# The comparison in docs/methods.md, which also says where the three data files come from.
# Its 34 checkpoints take 60 GB. benchmarks/compare_methods.py runs it with more seeds, and in less space.
model: ibm-granite/granite-3.1-1b-a400m-instruct
dataset: data/code_evol.jsonl:48
heldout: data/code_evol.jsonl:8,data/math_gsm8k.jsonl:4,data/chat_multilingual_oasst.jsonl:4
seq_len: 512
ratio: [0.25, 0.5]
method:
  - reconstruct+refit
  - reconstruct
  - razor
  - weighted_energy
  - reap
  - frequency
  - ean_sum
  - ean_mean
  - weighted_ean_sum
  - weighted_frequency_sum
  - ean_ca
  - max_activations
  - random
  - hc_smoe
  - m_smoe
  - submoe
  - ream
benchmarks: []
max_new_tokens: 320
