"""Make GGUF files with llama.cpp's converter and `llama-quantize`, and an importance matrix from Winnow's pass."""
