"""Get a model's layout for the submitting process, which must start fast and so never imports torch.

Deriving one takes transformers' classes, so another process does it, once.
"""

import json
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from winnow.engine.garbage_collector import collect_rarely
from winnow.engine.processes import ask_python
from winnow.errors import WinnowError, naming_model
from winnow.model import hub
from winnow.model.architecture.layout import Layout
from winnow.model.checkpoint.headers import CONFIG, read_headers, read_json
from winnow.store.files import fingerprint
from winnow.store.pins import Pins

_VERSION = 7  # raise it when the same model would give another layout


def layout_of(name: str, commit: str | None, trust_remote_code: bool, pins: Pins) -> Layout:
    identity: object = commit
    if not commit:
        folder = Path(name).expanduser()
        headers = read_headers(folder) if any(folder.glob("*.safetensors*")) else {}  # the config is judged first
        code = {path.name: digest for path, digest in pins.digests(folder.glob("*.py")).items()}
        identity = (
            read_json(folder / CONFIG),
            code,
            {key: (header.dtype, header.shape) for key, header in headers.items()},
        )
    key = fingerprint(identity, trust_remote_code, version("transformers"), _VERSION)
    request = [name, commit, trust_remote_code]
    return Layout.model_validate_json(pins.once(f"layout {key}", lambda: in_torch_process(_derive, request)))


def in_torch_process(function: Callable[..., str], request: list[Any]) -> str:
    """Call a function whose module ends in `answer_request`. The first argument is the model's name."""
    if "torch" in sys.modules:
        return function(*request)
    arguments = ["-m", function.__module__, json.dumps(request)]
    reply = ask_python(arguments, f"model={request[0]} can't be inspected", "Check that transformers can load it")
    if "error" in reply:
        raise WinnowError(reply["error"])
    return reply["answer"]


def answer_request(function: Callable[..., str]) -> None:
    collect_rarely()
    try:
        print("\n" + json.dumps({"answer": function(*json.loads(sys.argv[1]))}))
    except WinnowError as error:
        print("\n" + json.dumps({"error": str(error)}))


def _derive(name: str, commit: str | None, trust_remote_code: bool) -> str:
    from winnow.model.checkpoint.inspection import read_layout

    stored = hub.tensor_map(name, commit, trust_remote_code)
    with naming_model(name):
        return read_layout(stored).model_dump_json()


if __name__ == "__main__":
    answer_request(_derive)
