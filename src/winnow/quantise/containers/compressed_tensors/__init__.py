"""The container that vLLM and transformers load quantised weights from."""

from winnow.quantise.containers.base import Container


class CompressedTensors(Container):
    """Holds safetensors files with one codec for the experts and projections, which config.json describes."""

    name = "compressed-tensors"
    runtimes = ("vllm", "transformers")
