# Score through vLLM, which may live in another environment: then write its full path.
# The flags were checked against vLLM's documentation. We have not run vLLM.
# `--generation-config vllm` keeps a checkpoint's own top_k and penalties out of the scores.
# --max-model-len must hold a prompt and max_new_tokens; this much holds a thinking model's 16384.
server_command: >-
  vllm serve {checkpoint} --host 127.0.0.1 --port {port} --tensor-parallel-size {gpus}
  --generation-config vllm --max-model-len 20480
