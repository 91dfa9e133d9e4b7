"""Read and check single config values, which may come as text from the command line."""

import re
import shlex
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
)

from winnow.data.rows.columns import EXAMPLE, PARTS, column_key
from winnow.data.sources.general_text import ALL_ROWS
from winnow.data.sources.spec import parse_spec
from winnow.errors import WinnowError
from winnow.evaluate.harness.options import ANY_TASK
from winnow.evaluate.servers.command import without_sampling_defaults
from winnow.prune.methods.catalog import find_method
from winnow.quantise.formats import FORMATS, find_format
from winnow.quantise.llama_cpp.tensor_types import ERRORS

ANY_SOURCE = "*"
_DEFAULT_WORDS, _OFF_WORDS = ("", "null", "~", "auto"), ("false", "no", "off")
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d\d?)?"
RATIO_MEANING = "it is the share of experts to remove, above 0 and below 1"
_SERVER_EXAMPLE = '"vllm serve {checkpoint} --host 127.0.0.1 --port {port}"'


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return value if isinstance(value, list | tuple) else [value]


def _unique(values: list[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


def _word(value: Any) -> Any:
    """Return text as the keyword that it may be, which has no letter case."""
    return value.strip().lower() if isinstance(value, str) else value


def _none_if_unset(value: Any) -> Any:
    return None if _word(value) in (*_DEFAULT_WORDS, "none") else value


def none_if_default(value: Any) -> Any:
    return None if _word(value) in _DEFAULT_WORDS else value


def _not_auto(value: Any) -> Any:
    if _word(value) == "auto":
        raise ValueError("this key has no `auto`. Give it a value, or leave it out")
    return value


def benchmark_names(value: Any) -> Any:
    """Return the names, or None for `auto`. An empty value is the default, and never turns the key off."""
    return None if none_if_default(value) is None else list(map(_word, _names(value)))


def other_text(value: Any) -> Any:
    """Return the spec in `off_calibration`, or None if it is turned off. An empty value is the default."""
    if none_if_default(value) is None:
        return ALL_ROWS
    return None if value is False or value == [] or _word(value) in (*_OFF_WORDS, "none") else value


def _whole(value: Any) -> Any:
    """Return a count, which may be written as 1e6 or 0x10."""
    if isinstance(value, bool):
        raise ValueError("give a whole number")
    if not isinstance(text := _word(value), str):
        return value
    if re.fullmatch(r"\d{1,3}\.000", text):
        raise ValueError("write a whole number without a separator for thousands")
    if re.fullmatch(r"0x[0-9a-f]+", text):
        return int(text, 16)
    return int(float(text)) if re.fullmatch(r"[\d.]+e\+?\d\d?", text) and float(text).is_integer() else value


def _gigabytes(value: Any) -> Any:
    """Return a size in GB, which may be written with a unit: 500MB, 11 GB, 11G or 8GiB."""
    if not isinstance(value, str) or not (size := re.fullmatch(rf"({_NUMBER})\s*([a-z]+)", _word(value))):
        return value
    if not (unit := re.fullmatch(r"([kmgt])(i?)b?", size[2])):
        raise ValueError("write it in GB, or with a unit such as MB, GB, TB, MiB or GiB")
    return float(Decimal(size[1]) * (1024 if unit[2] else 1000) ** ("kmgt".index(unit[1]) + 1) / 10**9)


def _tokens(value: Any) -> Any:
    """Return a number of tokens, in which k stands for 1,024, as models' cards have it."""
    count = re.fullmatch(r"(\d{1,9})\s*([km])", _word(value)) if isinstance(value, str) else None
    return int(count[1]) * 1024 ** (1 + (count[2] == "m")) if count else value


def sizes_or_none(value: Any) -> Any:
    """Return `fit_gb` as a list. A comma between digits alone may be a decimal one, so such a list is refused."""
    if isinstance(value, str) and re.fullmatch(r"\s*\d+,\d+\s*[A-Za-z]*", value):
        raise ValueError(f"for one size write {value.replace(',', '.')}, and for two write [{value}]")
    return [] if _none_if_unset(_not_auto(value)) is None else _as_list(value)


def auto_or_gigabytes(value: Any, validate: Callable[[Any], Any]) -> Any:
    return "auto" if _word(value) == "auto" else validate(_none_if_unset(value))


def runtime_name(value: Any) -> Any:
    return "llama.cpp" if _word(value) == "ollama" else _word(value)


def _share(value: Any) -> Any:
    """Return a share, which may be written as a percentage."""
    percentage = re.fullmatch(rf"({_NUMBER})\s*%", value.strip()) if isinstance(value, str) else None
    return float(Decimal(percentage[1]) / 100) if percentage else value


def checked_ratio(ratio: float) -> float:
    if not 0 <= ratio < 1:
        example = f"For {ratio:g} in a hundred, write {ratio / 100:g} or {ratio:g}%" if 1 < ratio < 100 else "Try 0.25"
        raise ValueError(f"{RATIO_MEANING}. {example}")
    return abs(ratio)


def checked_format(name: str) -> str:
    try:
        return find_format(name).name
    except WinnowError:
        raise ValueError(f"`{name}` is not a format. Choose {', '.join(FORMATS)}") from None


def checked_tensor_types(types: dict[str, str]) -> dict[str, str]:
    for pattern, name in types.items():
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"`{pattern}` is no regular expression ({error}). Try one such as ffn_down") from None
        if name.upper() not in ERRORS:
            raise ValueError(f"`{name}` is no type that Winnow rounds to. Choose {', '.join(ERRORS)}")
    return {pattern: name.upper() for pattern, name in types.items()}


def checked_tolerance(loss: float) -> float:
    if not 0 <= loss < 1:
        example = f"For {loss:g} points, write {loss / 100:g} or {loss:g}%" if 1 <= loss < 100 else "Try 0.05"
        raise ValueError(f"it is the loss of score that you accept, as a fraction from 0 to below 1. {example}")
    return loss


def checked_method(name: str) -> str:
    find_method(name)
    return name


def _spec(value: Any) -> Any:
    if value is None:
        raise ValueError("it is empty")
    if isinstance(value, Mapping):  # YAML reads `name: 128` so
        value = [f"{name}:{count}" for name, count in value.items()]
    if isinstance(value, list):
        value = ",".join(_spec(item) if isinstance(item, Mapping) else str(item) for item in value)
    return ",".join(map(str, parse_spec(str(value))))


def as_mapping(value: Any) -> Any:
    """Return a mapping, which the command line may give as `a=b,c=d` or `a:b,c:d`."""
    if not isinstance(value, str):
        return {} if value is None else value
    if _none_if_unset(value) is None:
        return {}
    items = re.split(r",(?!\d*})", value.strip("{}"))  # but for a comma in a regular expression's {1,2}
    pairs = [re.fullmatch(r'\s*"?(.+?)"?\s*[=:]\s*([^=:]+?)\s*', item) for item in items]
    if not all(pairs):
        raise ValueError('write it as "{name: value, name: value}"')
    if len(mapping := {pair[1]: pair[2] for pair in pairs if pair}) < len(pairs):
        raise ValueError("it names something twice. Keep one")
    return mapping


def checked_parts(columns: dict[str, str]) -> dict[str, str]:
    if unknown := [part for part in columns if part not in PARTS]:
        raise ValueError(f"'{unknown[0]}' is no part of a row. Write {EXAMPLE}, with any of {', '.join(PARTS)}")
    kinds = {"text", "messages", "prompt"} & columns.keys()
    if len(kinds) > 1 or columns.keys().isdisjoint(("response", "calls")) == ("prompt" in kinds):
        raise ValueError("name either `text`, or `messages`, or `prompt` and its `response`")
    return {part: column_key(name) for part, name in columns.items()}


def by_source(value: Any) -> Any:
    columns = as_mapping(value)
    is_flat = isinstance(columns, Mapping) and any(isinstance(column, str | int) for column in columns.values())
    return {ANY_SOURCE: columns} if is_flat else columns


def _by_task(value: Any) -> Any:
    """Return a value for each task. One value alone is for all of them."""
    is_one = isinstance(value, int | float) or (isinstance(_none_if_unset(value), str) and not re.search("[=:]", value))
    return {ANY_TASK: value} if is_one else as_mapping(value)


def generation_by_task(value: Any) -> Any:
    settings = as_mapping(value)
    is_flat = isinstance(settings, Mapping) and any(not isinstance(entry, Mapping) for entry in settings.values())
    return {ANY_TASK: settings} if is_flat else settings


def _names(value: Any) -> Any:
    return [] if value is False or _word(value) in _OFF_WORDS or _none_if_unset(value) is None else _as_list(value)


def checked_server_command(command: str) -> str:
    named = set(re.findall(r"\{(\w+)\}", " ".join(shlex.split(command))))
    if not {"checkpoint", "port"} <= named <= {"checkpoint", "port", "gpus"}:
        raise ValueError(f"it must hold {{checkpoint}} and {{port}}, and may hold {{gpus}}, as in {_SERVER_EXAMPLE}")
    return without_sampling_defaults(command.strip())


Unset = BeforeValidator(_none_if_unset)
NotAuto = BeforeValidator(_not_auto)
AnyCase = BeforeValidator(_word)
Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_whole)]
Gigabytes = Annotated[float, Field(gt=0), BeforeValidator(_gigabytes)]
TokenCount = Annotated[Count, BeforeValidator(_tokens)]
Share = Annotated[float, BeforeValidator(_share)]
Listed = BeforeValidator(_as_list)
Unique = AfterValidator(_unique)
ByTask = BeforeValidator(_by_task)
Spec = Annotated[str, BeforeValidator(_spec)]
Text = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Text], BeforeValidator(_names), NotAuto, Unique]
