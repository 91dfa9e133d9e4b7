"""Ask llama.cpp about a model before its weights are at hand. `llama-fit-params` loads one without them."""

import math
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from tenacity import Retrying, retry_if_exception, stop_after_attempt

from winnow.errors import WinnowError
from winnow.quantise.llama_cpp.convert import Overrides, override_options
from winnow.quantise.llama_cpp.files import open_gguf
from winnow.quantise.llama_cpp.outline import Outline
from winnow.quantise.llama_cpp.tools import OTHER_FORMAT, find_program, run_tool

_HOST_LINE = re.compile(r"^Host \d+ (\d+) (\d+)$", re.MULTILINE)  # MiB of weights, of caches and of buffers


def load_outline(path: Path, outline: Outline, context: int = 256) -> str:
    """Return what llama.cpp says of the outline's file at `path`, or raise if it does not take its tensors."""
    settings = {key.partition(".")[2]: value for key, value, *_ in outline.settings}
    routing: Overrides = {"expert_group_count": 1, "expert_group_used_count": 1}  # valid for the outline's few experts
    if settings.get("expert_used_count", 0) > settings.get("expert_count", 0):
        routing["expert_used_count"] = settings["expert_count"]
    overrides = override_options({f"{outline.architecture}.{key}": value for key, value in routing.items()})
    return _load(path, context, overrides)


def context_bytes(outline: Outline, contexts: Iterable[int]) -> list[int]:
    """Return what llama.cpp's caches and buffers take for one conversation of each length."""
    with tempfile.TemporaryDirectory() as scratch:
        outline.write_sparse(path := Path(scratch) / "outline.gguf")
        blas_bytes = _blas_bytes({tensor.name: tensor.shape for tensor in outline.tensors})
        return [_beside_weights(load_outline(path, outline, context), blas_bytes) for context in contexts]


def file_context_bytes(path: Path, context: int) -> int:
    """Return the same for a finished file."""
    shapes = {tensor.name: tuple(map(int, tensor.shape)) for tensor in open_gguf(path).tensors}
    return _beside_weights(_load(path, context, []), _blas_bytes(shapes))


def _load(path: Path, context: int, overrides: list[str]) -> str:
    options = ["--fit-print", "on", "--device", "none", "--ctx-size", str(context), *overrides]
    failure = f"llama.cpp can't load what its converter makes of this model. Install a later llama.cpp, {OTHER_FORMAT}"
    # On a busy host it can abort before its log has the cause.
    lacks_cause = retry_if_exception(lambda error: isinstance(error, WinnowError) and "error loading" not in str(error))
    retrying = Retrying(retry=lacks_cause, stop=stop_after_attempt(5), reraise=True)
    return retrying(run_tool, [find_program("llama-fit-params"), "--model", path, *options], failure)


def _beside_weights(printed: str, blas_bytes: int) -> int:
    if not (line := _HOST_LINE.search(printed)):
        raise WinnowError(
            "llama-fit-params gives its memory in a form that Winnow can't read. Install the llama.cpp that "
            "docs/gguf.md names."
        )
    caches, buffers = (2**20 * (int(size) + 1) for size in line.groups())  # it rounds both down
    # BLAS shares the CPU's compute buffer, which llama-fit-params counts for both.
    return caches + (buffers // 2 + blas_bytes if blas_bytes else buffers)


def _blas_bytes(shapes: Mapping[str, tuple[int, ...]]) -> int:
    """Return the buffer in which BLAS decodes a layer's matrices, but not the experts, or 0 for a build without it."""
    devices = run_tool([find_program("llama-fit-params"), "--list-devices"], "llama.cpp can't list its devices.")
    if not re.search(r"^ *BLAS:", devices, re.MULTILINE):
        return 0
    return max(4 * math.prod(shape) for name, shape in shapes.items() if name.startswith("blk.") and len(shape) == 2)
