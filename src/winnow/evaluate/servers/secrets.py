"""Keep the keys and passwords that `server_command` may hold out of all that is stored or shown.

A secret can't be told by its looks, so a word is hidden unless it is known to be harmless.
"""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

HIDDEN = "***"

_FLAG = re.compile(r"--[a-z][a-z0-9_.-]*|-[a-zA-Z]{1,3}|--")
_ASSIGNMENT = re.compile(r"(--[a-z][a-z0-9_.-]*|[A-Z_][A-Z0-9_]*|[a-z]+(?:_[a-z]+)+)=(?!=*$)(.*)", re.DOTALL)
_PLACEHOLDER = re.compile(r"\{(checkpoint|port|gpus)\}")
_PROGRAM = re.compile(r"env|exec|run|serve|python[\d.]*|[\w./~-]*(\.py|\.sh|vllm|sglang|transformers|llama-server)")
_PLAIN = re.compile(r"[\w./~,+-]+")
# The flags and variables whose values say how a model is served.
_SHOWN = re.compile(
    r"-(m|tp|pp|dp|ngl|np)|--(host|dtype|kv-cache-dtype|quantization|seed|device|parallel|threads|n-gpu-layers|tp"
    r"|(tensor|pipeline|data)-parallel-size|(ctx|batch|ubatch|tp)-size|max-(model-len|num-seqs|num-batched-tokens)"
    r"|context-length|gpu-memory-utilization|mem-fraction-static|cpu-offload-gb|kv-cache-memory-bytes|cache-ram"
    r"|cache-type-[kv]|(reasoning|tool-call)-parser|generation-config|top-[kp]|min-p|repeat-penalty)"
    r"|CUDA_VISIBLE_DEVICES|OMP_NUM_THREADS|HF_HUB_OFFLINE|VLLM_NO_USAGE_STATS"
)
_KEY_NAMES = ("--api-key", "--api_key", "VLLM_API_KEY", "LLAMA_API_KEY")
_SEPARATORS = re.compile(r"""[\s"'=:,;@/?&{}\[\]]+""")
_COMMON = re.compile(r"true|false|null|none|auto|https?|bearer|.{0,3}", re.IGNORECASE)  # hiding these garbles a log


def public_command(command: str) -> str:
    """Return the command with its program, flags, placeholders and known settings, and *** for every other value."""
    words = list(_public_words(command))
    if all(word == shown for word, shown in words):
        return command
    return " ".join(shlex.quote(shown) if " " in shown else shown for _, shown in words)


def with_public_command(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings as they may be stored."""
    command = settings.get("server_command")
    return {**settings, "server_command": public_command(str(command))} if command else dict(settings)


def public_argument(word: str) -> str:
    """Return a word of Winnow's command line as it may be stored."""
    if not (match := re.fullmatch(r"""(\S*?server_command=)(["']?)(.*)\2""", word, re.DOTALL)):
        return word
    return match[1] + match[2] + public_command(match[3]) + match[2]


def masked(text: str, command: str | None) -> str:
    """Return the text with the command in its public form, and without the hidden values or their parts."""
    if not command or (public := public_command(command)) == command:
        return text
    values = sorted(_hidden_values(command), key=len, reverse=True)
    forms = (re.escape(value) if len(value) >= 8 else rf"(?<!\w){re.escape(value)}(?!\w)" for value in values)
    pattern = re.compile("|".join(forms) or "(?!)")  # a short value counts only as a word of its own
    return public.join(pattern.sub(HIDDEN, part) for part in text.replace(command, public).split(public))


def api_key(command: str) -> str | None:
    """Return the key that the command, or else the environment, makes its server ask for."""
    words = [part for word in _split(command) for part in (word.split("=", 1) if _ASSIGNMENT.match(word) else [word])]
    keys = dict(reversed(list(pairwise(words))))
    return next((keys[name] for name in _KEY_NAMES if name in keys), os.environ.get("VLLM_API_KEY"))


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:  # an open quote, which the error that refuses the command must still not show
        return command.split()


def _public_words(command: str) -> Iterator[tuple[str, str]]:
    """Yield each word, and what is shown for it."""
    previous, awaits_program = "", True
    for word in _split(command):
        is_value = _FLAG.fullmatch(previous) and previous not in ("-e", "--env", "--")
        assignment = _ASSIGNMENT.fullmatch(word)
        if " " in word and _PLACEHOLDER.search(word):  # a command for a shell
            shown = public_command(word)
        elif assignment and (word.startswith("--") or not is_value):
            shown = word if _is_shown(*assignment.groups()) else f"{assignment[1]}={HIDDEN}"
        else:
            is_program = (awaits_program and not is_value and _PLAIN.fullmatch(word)) or _PROGRAM.fullmatch(word)
            shown = word if is_program or _FLAG.fullmatch(word) or _is_shown(previous, word) else HIDDEN
            awaits_program = awaits_program and word == "env"
        yield word, shown
        previous = word


def _is_shown(name: str, value: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(value) or (_SHOWN.fullmatch(name) and _PLAIN.fullmatch(value)))


def _hidden_values(command: str) -> set[str]:
    values = set()
    for word, shown in _public_words(command):
        if " " in shown:
            values |= _hidden_values(word)
        elif word != shown:
            value = word.removeprefix(shown.removesuffix(HIDDEN))
            # A path is hidden as a whole, since its folders' names are in other paths too.
            values |= {value, *([] if value.startswith(("/", "~", "./")) else _SEPARATORS.split(value))}
    return {value for value in values if not _COMMON.fullmatch(value)}
