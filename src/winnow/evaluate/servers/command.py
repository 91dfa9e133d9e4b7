"""Read `server_command`: its arguments, the GPUs that it can use, and what may stop it. This imports no torch."""

import hashlib
import logging
import re
import shlex
from collections.abc import Mapping
from itertools import pairwise, takewhile
from pathlib import Path

from winnow.model.architecture.split import Split

log = logging.getLogger(__name__)

# Each of these takes --trust-remote-code.
_PROGRAM = re.compile(r"(vllm|sglang|transformers)\b")
_TRUST_FLAG = re.compile(r"trust[-_]remote[-_]code")
NO_SAMPLING_DEFAULTS = "--top-k 0 --top-p 1 --min-p 0 --repeat-penalty 1"  # for llama-server


_EXPERT_PARALLEL = re.compile(r"\s(--enable[-_]expert[-_]parallel|-ep)(\s|$)")


_VOCABULARY = "o200k_base.tiktoken"
_VOCABULARY_URL = f"https://openaipublic.blob.core.windows.net/encodings/{_VOCABULARY}"
_CACHED_NAME = hashlib.sha1(_VOCABULARY_URL.encode(), usedforsecurity=False).hexdigest()


def llama_server_command(context_tokens: int = 8192, slots: int = 4) -> str:
    """Return the `server_command` that scores a GGUF file, for `slots` answers at once.

    `context_tokens` must hold a prompt and its answer. The flags keep llama.cpp's and the file's sampling defaults out
    of the scores.
    """
    return (
        "llama-server --model {checkpoint} --host 127.0.0.1 --port {port} --jinja "
        f"--parallel {slots} --ctx-size {slots * context_tokens} --cache-ram 0 " + NO_SAMPLING_DEFAULTS
    )


def is_llama_server(command: str) -> bool:
    """Return whether the command starts llama.cpp's server, which gives no log-probabilities for a prompt."""
    return any(Path(word).name == "llama-server" for word in shlex.split(command))


def server_program(command: str) -> str | None:
    """Return `vllm`, `sglang` or `transformers` if the command starts that server directly, and otherwise None."""
    for word, following in pairwise(shlex.split(command)):
        name = following if word == "-m" else Path(word).name if following == "serve" else ""
        if match := _PROGRAM.match(name):
            return match[1]
    return None


def without_sampling_defaults(command: str) -> str:
    """Return the command with those flags that it lacks to keep a checkpoint's top_k and penalties out of scores."""
    flags = "--generation-config vllm" if server_program(command) == "vllm" else ""
    words = (NO_SAMPLING_DEFAULTS if is_llama_server(command) else flags).split()
    given = {word.partition("=")[0].replace("_", "-") for word in shlex.split(command)}
    lacking = (f"{flag} {value}" for flag, value in zip(words[::2], words[1::2], strict=True) if flag not in given)
    return " ".join([command, *lacking])


def command_variables(command: str) -> dict[str, str]:
    """Return the environment variables that the command's leading NAME=value words set."""
    assignments = takewhile(lambda word: word == "env" or "=" in word, shlex.split(command))
    return dict(word.split("=", 1) for word in assignments if word != "env")


def server_arguments(command: str, checkpoint: Path, port: int, gpus: int, trust_remote_code: bool) -> list[str]:
    """Return the command's words with their placeholders filled in.

    No shell reads the command, so a path stays one argument whatever it holds.
    """
    words = shlex.split(command)
    for name, value in (("port", port), ("gpus", gpus), ("checkpoint", checkpoint)):
        words = [word.replace(f"{{{name}}}", str(value)) for word in words]
    if not trust_remote_code or _TRUST_FLAG.search(command) or is_llama_server(command):
        return words
    if server_program(command):
        return [*words, "--trust-remote-code"]
    log.warning(
        "trust_remote_code=true is not passed on, since Winnow does not know the flags of the program in "
        "server_command. If the server needs the model's code, add its flag for that to the command."
    )
    return words


def splitting_gpus(available: int, split: Split, command: str) -> int:
    """Return the largest tensor-parallel size, up to `available`, that vLLM accepts with that command."""
    is_expert_parallel = bool(_EXPERT_PARALLEL.search(command))
    return next((gpus for gpus in range(available, 1, -1) if split.allows(gpus, is_expert_parallel)), 1)


def server_warnings(command: str, model_type: str, environment: Mapping[str, str]) -> list[str]:
    """Return a warning, with its remedy, for each fault that this server may meet with this kind of model.

    `environment` holds the variables that the server will inherit. No network is used.
    """
    if model_type != "gpt_oss" or server_program(command) == "transformers" or is_llama_server(command):
        return []
    variables = {**environment, **command_variables(command)}
    if (folder := variables.get("TIKTOKEN_ENCODINGS_BASE")) is not None:
        if (Path(folder) / _VOCABULARY).is_file():
            return []
        return [
            f"TIKTOKEN_ENCODINGS_BASE={folder} has no {_VOCABULARY} on this host, and vLLM needs it there to serve "
            f"gpt-oss. Download {_VOCABULARY_URL} into that folder."
        ]
    if (cache := variables.get("TIKTOKEN_RS_CACHE_DIR")) and (Path(cache) / _CACHED_NAME).is_file():
        return []
    return [
        "server_command: to serve gpt-oss, vLLM downloads a vocabulary that is not part of the checkpoint, and fails "
        f"on a host that is offline. For such a host, download {_VOCABULARY_URL} into a folder, and set the "
        "environment variable TIKTOKEN_ENCODINGS_BASE to that folder."
    ]
