"""Turn `server_command` into a program's arguments. This module imports no torch."""

import logging
import re
import shlex
from itertools import pairwise, takewhile
from pathlib import Path

log = logging.getLogger(__name__)

# Each of these takes --trust-remote-code.
_PROGRAM = re.compile(r"(vllm|sglang|transformers)\b")
_TRUST_FLAG = re.compile(r"trust[-_]remote[-_]code")
NO_SAMPLING_DEFAULTS = "--top-k 0 --top-p 1 --min-p 0 --repeat-penalty 1"  # for llama-server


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
