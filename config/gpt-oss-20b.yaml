# Not run. Its experts are in MXFP4, which can be pruned but not merged or refitted.
model: openai/gpt-oss-20b
method: reconstruct
ratio: 0.25
dataset:
  - theblackcat102/evol-codealpaca-v1:512
  - open-r1/Mixture-of-Thoughts[code]:256
  - allenai/tulu-3-sft-mixture:256
# It always reasons first, which a prefilled answer would prevent.
thinking: true
