"""Make GGUF files: convert with llama.cpp, then round with Winnow's quantiser or with `llama-quantize`."""
