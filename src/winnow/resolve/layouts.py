"""Get a model's layout for the submitting process, which must start fast and so never imports torch.

Deriving one takes transformers' classes, so another process does it, once.
"""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from winnow import hub
from winnow.architecture.layout import Layout
from winnow.errors import WinnowError, naming_model
from winnow.formats.headers import CONFIG, read_headers, read_json
from winnow.resolve.pins import Pins
from winnow.storage import fingerprint

_VERSION = 4  # raise it when the same model would give another layout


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
    derive = _derive if "torch" in sys.modules else _derive_in_subprocess
    return Layout.model_validate_json(pins.once(f"layout {key}", lambda: derive(name, commit, trust_remote_code)))


def _derive_in_subprocess(name: str, commit: str | None, trust_remote_code: bool) -> str:
    request = json.dumps([name, commit, trust_remote_code])
    done = subprocess.run([sys.executable, "-P", "-m", __name__, request], capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise WinnowError(f"model={name} can't be inspected ({cause}). Check that transformers can load it.")
    answer = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise WinnowError(answer["error"])
    return answer["layout"]


def _derive(name: str, commit: str | None, trust_remote_code: bool) -> str:
    from winnow.architecture.derive import Architecture
    from winnow.formats.inspection import read_layout
    from winnow.formats.tensor_map import TensorMap

    folder = hub.model_folder(name, commit) if commit else Path(name).expanduser()
    if commit and trust_remote_code:
        hub.fetch_companions(name, commit)
    with naming_model(name):
        architecture = Architecture(read_json(folder / CONFIG), folder if trust_remote_code else None)
        headers = hub.model_headers(name, commit) if commit else read_headers(folder)
        return read_layout(TensorMap(architecture, headers)).model_dump_json()


if __name__ == "__main__":
    try:
        print("\n" + json.dumps({"layout": _derive(*json.loads(sys.argv[1]))}))
    except WinnowError as error:
        print("\n" + json.dumps({"error": str(error)}))
