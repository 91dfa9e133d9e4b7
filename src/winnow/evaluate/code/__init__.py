"""Score models on code benchmarks: build the prompts, get the answers, extract their code and grade it."""
