"""Read config keys from YAML or JSON, with each value as the text that was typed.

YAML would make a number of `model: 1.10` or `revision: 0123456`. `Settings` knows which keys take numbers.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from winnow.errors import WinnowError, first_line
from winnow.store.files import read_text

_MOST_BYTES = 10**6
_TAG = "tag:yaml.org,2002:"


class RepeatedKey(ValueError):
    """Reports a key that one mapping gives twice."""


class _TextLoader(yaml.SafeLoader):
    """Loads every scalar but null as text, and refuses a repeated key."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge"):
            line = key.start_mark.line + 1
            if first := lines.get(key.value):
                raise RepeatedKey(
                    f"`{key.value}` is set twice" + (f", on lines {first} and {line}" if first < line else "")
                )
            lines[key.value] = line
        return node


for _kind in ("bool", "int", "float", "timestamp", "value"):
    _TextLoader.add_constructor(_TAG + _kind, lambda loader, node: node.value)


def parse_values(text: str) -> Any:
    """Return what a JSON or YAML text holds. As in Snakemake, JSON is tried first, since YAML allows no tabs."""
    try:
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=_mapping)
    except json.JSONDecodeError:
        return yaml.load(text, _TextLoader)


def read_config_file(path: Path) -> dict[str, Any]:
    """Return a config file's keys. A file of comments alone has none."""
    text = read_text(path, _MOST_BYTES)
    try:
        config = parse_values(text)
    except RepeatedKey as error:
        raise WinnowError(f"{path}: {error}. Keep one. Several values go in a list, such as [0.25, 0.5].") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise WinnowError(
            f"{path}{line} is not valid YAML: {error.problem}. Indent with spaces, and put single quotes around a "
            "value that holds a backslash or `: `, or that starts with a sign such as * or {."
        ) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise WinnowError(f"{path} is not valid YAML: {first_line(error)}. Mend the file.") from None
    if config is not None and not isinstance(config, dict):
        raise WinnowError(f"{path} holds no keys. Write a line for each, such as `ratio: 0.25`, with the space.")
    return config or {}


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise RepeatedKey(f"`{name}` is set twice")
    return dict(pairs)
