"""Write ggml's block types, in which llama.cpp stores weights. The package `gguf` reads them."""
