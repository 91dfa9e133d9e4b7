"""Keep the user's settings for llama.cpp from changing what its programs compute. This module imports no torch."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from winnow.errors import WinnowError

SYSTEM_CONFIG = Path("/etc/llama.cpp/config.ini")

_PROGRAM = re.compile(r"llama(-[a-z-]+)?")
# llama.cpp's own, with Vertex AI's, which move its server's port, and those that lower its libraries' precision.
_SETTING = re.compile(r"(LLAMA|GGML|MTMD|AIP)_.*|NVIDIA_TF32_OVERRIDE|MKL_BLAS_COMPUTE_MODE|.*_DEFAULT_FPMATH_MODE")
# Those of them that say only where the work is done, and by which library.
_PLACEMENT = re.compile(
    r"LLAMA_ARG_(NO_)?(DEVICE|N_GPU_LAYERS|MAIN_GPU|SPLIT_MODE|TENSOR_SPLIT|OVERRIDE_TENSOR|CPU_MOE|N_CPU_MOE|"
    r"N_CPU_FFN|KV_OFFLOAD|FIT|FIT_TARGET|RPC|NUMA|MMAP|MLOCK|LOAD_MODE)|"
    r"GGML_(\w+_(DEVICES?|PLATFORM|PATH|DIR)|RDMA_\w+|DISABLE_VULKAN|CUDA_ENABLE_UNIFIED_MEMORY|CUDA_NO_PINNED)"
)


def isolated_environment() -> dict[str, str]:
    """Return this process's environment without llama.cpp's settings, and with the user's config.ini out of sight."""
    kept = {name: value for name, value in os.environ.items() if not _SETTING.match(name) or _PLACEMENT.fullmatch(name)}
    configs = kept.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111 (Path's may raise)
    if os.path.exists(f"{configs}/llama.cpp/config.ini"):  # noqa: PTH110
        # Vulkan looks for its drivers in both variables' folders, and llama.cpp for its file in the first's alone.
        others = kept.get("XDG_CONFIG_DIRS") or "/etc/xdg"
        kept |= {"XDG_CONFIG_HOME": os.devnull, "XDG_CONFIG_DIRS": f"{configs}:{others}"}
    return kept | {"GGML_NO_BACKTRACE": "1"}  # which would push a failure's cause out of the last lines


def isolated_command(words: Sequence[str | Path]) -> list[str | Path]:
    """Return the command so that it can't see the system's config.ini, which no option of llama.cpp's turns off."""
    if not os.access(SYSTEM_CONFIG, os.R_OK) or not any(_PROGRAM.fullmatch(Path(word).name) for word in words):
        return list(words)
    if not (bwrap := shutil.which("bwrap")):
        raise WinnowError(
            f"llama.cpp reads {SYSTEM_CONFIG}, which would change its results. Install bubblewrap, with which Winnow "
            "hides that file, or move the file to ~/.config/llama.cpp/."
        )
    return [bwrap, "--dev-bind", "/", "/", "--tmpfs", SYSTEM_CONFIG.parent, "--", *words]
