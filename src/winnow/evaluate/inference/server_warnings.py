"""Warn of what may stop a server, before any job starts. This module imports no torch."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from winnow.evaluate.inference.server_command import command_variables, is_llama_server, server_program

_VOCABULARY = "o200k_base.tiktoken"
_VOCABULARY_URL = f"https://openaipublic.blob.core.windows.net/encodings/{_VOCABULARY}"
_CACHED_NAME = hashlib.sha1(_VOCABULARY_URL.encode(), usedforsecurity=False).hexdigest()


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
