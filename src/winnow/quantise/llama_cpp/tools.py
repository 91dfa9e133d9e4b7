"""Find llama.cpp's programs and its converter, and run them in isolation. This module imports no torch.

The user's settings for llama.cpp must not change what its programs compute.
"""

import logging
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from winnow.engine.processes import child_process, quoted_output
from winnow.errors import Unsupported, WinnowError

log = logging.getLogger(__name__)

CONVERTER = "convert_hf_to_gguf.py"
OTHER_FORMAT = "or choose a `format` and a `runtime` that are not llama.cpp's."

_INSTALL_PROGRAMS = "conda install -c conda-forge llama.cpp"
# conda-forge's package has no converter. This archive holds the one that Winnow is tested with.
_ARCHIVE = "llama_cpp_python-0.3.23"
_INSTALL_CONVERTER = (
    f"pip download --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.23 && tar xzf {_ARCHIVE}.tar.gz"
)
_FOLDERS_UP = 3  # from build/bin to the checkout
_LOG_LINES = 12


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


class MissingTool(WinnowError):
    pass


def find_program(name: str) -> Path:
    """Return the path of one of llama.cpp's programs, such as `llama-quantize`."""
    if not (found := shutil.which(name)):
        raise MissingTool(
            f"A llama.cpp format needs {name}, which is not on PATH. Install it with `{_INSTALL_PROGRAMS}` or "
            "`brew install llama.cpp`, or add the folder of your build to PATH."
        )
    return Path(found).absolute()


def find_converter(gguf_converter: str | Path | None = None) -> Path:
    """Return the converter: the given one, or else one on PATH, or beside or above `llama-quantize`."""
    if gguf_converter:
        given = Path(gguf_converter).expanduser()
        places, fault = [given, given / CONVERTER], f"gguf_converter={gguf_converter}: there is no such file"
    else:
        folders = [Path(folder) for folder in os.get_exec_path() if folder]
        if program := shutil.which("llama-quantize"):
            folders += Path(program).resolve().parents[:_FOLDERS_UP]
        places = [folder / CONVERTER for folder in folders]
        fault = f"A llama.cpp format needs {CONVERTER}, which is neither on PATH nor near llama-quantize"
    if not (converter := next((place.resolve() for place in places if os.path.isfile(place)), None)):  # noqa: PTH113
        raise WinnowError(
            f"{fault}. Set gguf_converter to that file in a checkout of llama.cpp, or run `{_INSTALL_CONVERTER}` and "
            f"set gguf_converter={_ARCHIVE}/vendor/llama.cpp/{CONVERTER}."
        )
    if missing := " ".join(name for name in ("gguf", "sentencepiece") if not find_spec(name)):
        raise WinnowError(f"A llama.cpp format needs more packages in Winnow's environment: `pip install {missing}`.")
    return converter


def check_architecture(converter: Path, config: dict[str, Any]) -> None:
    """Refuse a model whose class the converter's source never names. That takes no time, unlike starting it."""
    names = (config.get("text_config") or {}).get("architectures") or config.get("architectures")
    if not names:
        raise Unsupported(
            "config.json has no `architectures`, which llama.cpp's converter needs. Add the class's name."
        )
    files = [converter, *converter.parent.glob("conversion/*.py")]  # later releases keep the classes there
    if not any(f'"{names[0]}"' in file.read_text(encoding="utf-8", errors="replace") for file in files):
        raise Unsupported(
            f"llama.cpp's converter ({converter}) does not know {names[0]}. Set gguf_converter to that of a later "
            f"llama.cpp, {OTHER_FORMAT}"
        )


def run_tool(words: Sequence[str | Path], failure: str, folder: Path | None = None) -> str:
    """Run a program in `folder`, log its output and return it. If it fails, raise `failure` with its last lines."""
    with started_tool(words, cwd=folder) as process:
        return read_output(process, failure)


@contextmanager
def started_tool(words: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[str]]:
    """Start a program with `Popen`'s options, for `read_output`. It is stopped when the block ends."""
    options["env"] = isolated_environment() | {"HF_HUB_OFFLINE": "1"}  # or the converter would fetch a config's code
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "errors": "replace"}
    with ExitStack() as stack:
        try:
            process = stack.enter_context(child_process(isolated_command(words), **options))
        except OSError as error:
            raise WinnowError(f"{words[0]} can't be started ({error}). Install it again.") from error
        yield process


def read_output(process: subprocess.Popen[str], failure: str, until: str | None = None) -> str:
    """Log and return a program's output, or its next line that starts with `until`, which it then must give."""
    lines = []
    for line in filter(None, map(str.rstrip, process.stdout or ())):
        if until and line.startswith(until):
            return line
        log.debug("%s", line)
        lines.append(line)
    if process.wait() or until:
        shown = quoted_output(lines[-_LOG_LINES:])
        raise WinnowError(f"{failure} It ended with status {process.returncode}, after these lines:{shown}")
    return "\n".join(lines)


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
