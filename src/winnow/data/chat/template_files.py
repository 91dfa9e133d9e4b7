"""Read and replace the chat template in a model's folder. This module imports no transformers.

Here and in its callers, a template of None leaves the model's as it is, and an empty one removes it.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from winnow.data.files.paths import LFS_POINTER
from winnow.errors import WinnowError
from winnow.store.files import read_text, write_text

JINJA, TOKENIZER_CONFIG, _LEGACY, _NAMED = (
    "chat_template.jinja",
    "tokenizer_config.json",
    "chat_template.json",
    "additional_chat_templates",
)
# The files that may hold a template, in the order in which they count. A tokenizer reads only the first two.
TEMPLATE_FILES = (JINJA, TOKENIZER_CONFIG, _LEGACY, "processor_config.json")
TEMPLATE_PATTERNS = (*TEMPLATE_FILES, f"{_NAMED}/*.jinja")

_KEY = "chat_template"
_MOST_BYTES, _MOST_JSON_BYTES = 10**6, 10**8  # a tokenizer's config may list every added token


def read_template(path: Path) -> str:
    """Return the template in a Jinja file, or under `chat_template` in a JSON file."""
    if not isinstance(template := _entry(path), str) or not template.strip():
        raise WinnowError(f"{path} holds no single chat template. Give a Jinja file, such as a model's {JINJA}.")
    return template


def has_template(folder: Path) -> bool:
    """Return whether any of the model's files holds a template. A file that can't be one is refused."""
    named = [_entry(path) for path in sorted((folder / _NAMED).glob("*.jinja"))]
    return bool(_template_file(folder)) or any(named)


def overlooked_template(folder: Path) -> str | None:
    """Return the model's template if it lies where transformers' tokenizers do not look for it."""
    read_by_tokenizer = folder / (JINJA if (folder / JINJA).is_file() else TOKENIZER_CONFIG)
    path = _template_file(folder)
    return read_template(path) if path and path != read_by_tokenizer else None


def write_template(folder: Path, template: str | None) -> None:
    """Make it the folder's only template, since tokenizers, processors and llama.cpp each prefer another file.

    Files are replaced and never written into, so they may be links.
    """
    if template is None:
        return
    shutil.rmtree(folder / _NAMED, ignore_errors=True)
    for path in (folder / name for name in TEMPLATE_FILES[1:] if (folder / name).is_file()):
        if (config := _json(path)).get(_KEY, template) != template:
            config = config | {_KEY: template} if template else {k: v for k, v in config.items() if k != _KEY}
            write_text(path, json.dumps(config, indent=2, ensure_ascii=False) + "\n")
    if template:
        write_text(folder / JINJA, template)
    else:
        for name in (JINJA, _LEGACY):
            (folder / name).unlink(missing_ok=True)


def with_template(folder: Path, template: str | None, scratch: Path) -> Path:
    """Return the model's folder with that template: the folder itself, or one of links to its files in `scratch`."""
    if template is None:
        return folder
    shutil.rmtree(linked := scratch / "with-template", ignore_errors=True)
    linked.mkdir(parents=True)
    for path in (path for path in folder.iterdir() if path.name != _NAMED):
        (linked / path.name).symlink_to(path.resolve())
    write_template(linked, template)
    return linked


def _template_file(folder: Path) -> Path | None:
    return next((path for name in TEMPLATE_FILES if (path := folder / name).is_file() and _entry(path)), None)


def _entry(path: Path) -> Any:
    return _json(path).get(_KEY) if path.suffix.lower() == ".json" else _text(path, _MOST_BYTES)


def _json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(_text(path, _MOST_JSON_BYTES))
    except ValueError as error:
        raise WinnowError(f"{path} is not valid JSON ({error}). Download or copy it again.") from error
    return content if isinstance(content, dict) else {}


def _text(path: Path, most_bytes: int) -> str:
    if (text := read_text(path, most_bytes)).startswith(LFS_POINTER):
        raise WinnowError(
            f"{path} is a git-lfs pointer, and not the file itself. Run `git lfs pull` in its repository, or download "
            "it with `hf download`."
        )
    return text
