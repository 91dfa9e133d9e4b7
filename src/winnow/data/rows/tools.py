"""Convert tool definitions and calls to the OpenAI form that chat templates expect."""

import json
import re
from typing import Any

from winnow.data.rows.values import RowFault, as_object, is_blank, parse_json, without_nulls

_JSON_TYPES = {
    **{name: name for name in ("string", "integer", "number", "boolean", "array", "object", "null")},
    **{"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"},
    **dict.fromkeys(("list", "tuple", "set"), "array"),
}
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_RESULT_KEYS = ("returns", "return", "response", "responses", "results", "output_schema", "outputSchema")


def tool_definition(given: Any) -> dict[str, Any]:
    function = without_nulls(_function(given, "tools"))
    schema = next(filter(None, map(function.get, _SCHEMA_KEYS)), None)
    parameters = without_nulls(as_object(schema, "parameters"))
    if all(isinstance(argument, dict) for argument in parameters.values()) and not _is_schema(parameters):
        # xlam's form: the arguments themselves, with types such as "str, optional".
        required = [
            name for name, argument in parameters.items() if "optional" not in str(argument.get("type")).lower()
        ]
        parameters = {"type": "object", "properties": parameters, "required": required}
    described = {"name": function["name"], "description": function.get("description", "")}
    returned = {key: function[key] for key in _RESULT_KEYS if not is_blank(function.get(key))}
    return {"type": "function", "function": described | {"parameters": _schema(parameters)} | returned}


def tool_call(given: Any, number: int) -> dict[str, Any]:
    """Return the call in OpenAI's form.

    Its id is the same on every run, and has the nine letters and digits that Mistral's templates insist on.
    """
    function = _function(given, "tool_calls")
    arguments: Any = next((function[key] for key in _ARGUMENT_KEYS if not is_blank(function.get(key))), {})
    called = {"name": function["name"], "arguments": _arguments(without_nulls(arguments))}
    return {"id": f"call{number:05}", "type": "function", "function": called}


def _arguments(given: Any) -> dict[str, Any] | str:
    """Return the arguments as an object, or else as the model wrote them. Agents' logs hold calls that failed."""
    if not isinstance(given, str):
        return given if isinstance(given, dict) else json.dumps(given, ensure_ascii=False, default=str)
    try:
        value = parse_json(given)
    except json.JSONDecodeError:
        return given
    if is_blank(value):
        return {}
    return _arguments(value) if isinstance(value, str | dict) else given  # some logs encode the JSON twice


def _function(given: Any, column: str) -> dict[str, Any]:
    entry = as_object(given, column)
    function = as_object(entry.get("function") or entry, column)
    if not isinstance(function.get("name"), str):
        raise RowFault(f"an entry of `{column}` has no `name`. Add it")
    return function


def _is_schema(parameters: dict[str, Any]) -> bool:
    """Return whether this is a schema without its type, and not an argument that is called `properties`."""
    return "properties" in parameters and all(isinstance(value, dict) for value in parameters["properties"].values())


def _schema(given: Any) -> Any:
    """Return the schema with JSON Schema's names in place of Python's types."""
    if not isinstance(given, dict):
        return given
    schema = dict(given)
    if isinstance(schema.get("type"), str):
        words = re.findall(r"[a-z]+", schema["type"].lower())
        schema["type"] = next((_JSON_TYPES[word] for word in words if word in _JSON_TYPES), "string")
    if isinstance(schema.get("properties"), dict):
        schema["properties"] = {name: _schema(value) for name, value in schema["properties"].items()}
    return schema | ({"items": _schema(schema["items"])} if "items" in schema else {})
