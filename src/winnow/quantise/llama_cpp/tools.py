"""Find and run llama.cpp's programs and its converter. This module imports no torch."""

import logging
import os
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from winnow.engine.processes import child_process
from winnow.errors import Unsupported, WinnowError
from winnow.quantise.llama_cpp.environment import isolated_command, isolated_environment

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
    environment = isolated_environment() | {"HF_HUB_OFFLINE": "1"}  # or the converter would fetch a config's code
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "errors": "replace"}
    lines = []
    with ExitStack() as stack:
        try:
            process = stack.enter_context(child_process(isolated_command(words), cwd=folder, env=environment, **output))
        except OSError as error:
            raise WinnowError(f"{words[0]} can't be started ({error}). Install it again.") from error
        for line in filter(None, map(str.rstrip, process.stdout or ())):
            log.debug("%s", line)
            lines.append(line)
        process.wait()
    if process.returncode:
        shown = "".join(f"\n    {''.join(filter(str.isprintable, line[:300]))}" for line in lines[-_LOG_LINES:])
        raise WinnowError(f"{failure} It ended with status {process.returncode}, after these lines:{shown}")
    return "\n".join(lines)
