"""The original's own container, in which a pruned model is written first."""

from winnow.quantise.containers.base import Container


class Safetensors(Container):
    """Holds the original's tensors under their names and in their types, less the removed experts."""

    name = "safetensors"
    runtimes = ("vllm", "transformers")
    quantises = False
