"""The container that llama.cpp loads. `quantise.llama_cpp` drives the programs that make it."""

from winnow.quantise.containers.base import Container


class Gguf(Container):
    """Holds a model and its tokenizer in one file."""

    name = "llama.cpp"
    runtimes = ("llama.cpp",)
    in_engine = False
