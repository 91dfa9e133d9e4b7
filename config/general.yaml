# A general-purpose mix for any model: chat, many languages, web prose, code, maths, science and tool calls.
# Set `model` beside it, and add your data to `dataset`. We have not run it.
# xlam-function-calling-60k is gated: accept its terms on the Hub, and run `hf auth login`.
method: reconstruct+refit
dataset:
  - HuggingFaceH4/ultrachat_200k(train_sft):96
  - CohereLabs/aya_dataset(train):96
  - HuggingFaceFW/fineweb-edu[sample-10BT]:64
  - theblackcat102/evol-codealpaca-v1:128
  - open-r1/Mixture-of-Thoughts[math]:48
  - open-r1/Mixture-of-Thoughts[science]:48
  - Salesforce/xlam-function-calling-60k:32
columns:
  CohereLabs/aya_dataset(train): {prompt: inputs, response: targets}
