# Score through vLLM, which may live in another environment: then write its full path.
# The flags were checked against vLLM's documentation. We have not run vLLM.
# `--generation-config vllm` keeps a checkpoint's own top_k and penalties out of the scores.
# If vLLM has no room for a model's whole context, add --max-model-len with enough for a prompt and max_new_tokens.
server_command: >-
  vllm serve {checkpoint} --host 127.0.0.1 --port {port} --tensor-parallel-size {gpus} --generation-config vllm
