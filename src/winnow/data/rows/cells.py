"""Read the lists and messages that a table stores as text, and tell a row's content from its ids and numbers."""

import ast
import json
import re
import warnings
from typing import Any

from winnow.data.rows.columns import CONTENT_NAMES
from winnow.data.rows.turns import ROLES
from winnow.data.rows.values import RowFault, parse_json, strings

_MOST_PYTHON_CHARACTERS = 1_000_000  # parsing Python takes up to 500 bytes for each
_OPENS_A_LIST = re.compile(r"\s*[\[{]")
_NAMES_A_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)
_OPENS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)
_ID_NAME = re.compile(r"(^|[ _-])(id|uid|uuid|hash)$")
_LETTER = re.compile(r"[^\W\d_]")


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {str(key).lower() for key in value}
    return ("role" in keys and not keys.isdisjoint(("content", "text", "tool_calls"))) or {"from", "value"} <= keys


def structured(value: Any) -> Any:
    """Return the list or object that text spells, or else the value. pandas writes them to CSV as Python, not JSON."""
    if not (isinstance(value, str) and _OPENS_A_LIST.match(value)):
        return value
    try:
        return parse_json(value)
    except RowFault:  # `as_list` raises it again, where the text must be a list
        return value
    except json.JSONDecodeError:
        if len(value) > _MOST_PYTHON_CHARACTERS:
            return value
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about escapes in what may be no Python
            return parse_json(json.dumps(ast.literal_eval(value.strip())))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):  # all that literal_eval documents
        return value


def as_turns(value: Any, name: str) -> Any:
    """Return the messages that a cell holds, as such or as text, or else the cell as it is."""
    if isinstance(value, str) and not (_OPENS_A_LIST.match(value) and _NAMES_A_ROLE.search(value)):
        return value
    parsed = structured(value)
    turns = parsed if isinstance(parsed, list) else [parsed]
    if turns and is_message(turns[0]):
        return turns
    if isinstance(parsed, str) and _OPENS_MESSAGES.match(parsed) and not _quotes_a_list(parsed):
        raise RowFault(f"`{name}` opens as a list of messages, but is cut off or is not JSON. Write it as JSON")
    return value


def _quotes_a_list(text: str) -> bool:
    """Return whether words follow a list, as in a question about it."""
    head, _, tail = text.rpartition("]")
    return bool(tail.strip()) and isinstance(structured(f"{head}]"), list)


def is_content(name: str, value: Any) -> bool:
    """Return whether a cell holds text, unlike an id or a number."""
    return name in CONTENT_NAMES or (not _ID_NAME.search(name) and any(map(_LETTER.search, strings(value))))
