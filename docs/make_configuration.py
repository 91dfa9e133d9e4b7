"""Write configuration.md from the config model, with the comments of config/config.yaml."""

import json
import re
import types
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from winnow.config import Settings

DOCS = Path(__file__).parent
INTRODUCTION = """# Configuration

Set a key with `--config key=value`, in a file given with `--configfile`, or in the `winnow.yaml` that `winnow init`
writes, in that order of precedence. An unknown key is refused. `python docs/make_configuration.py` writes this page.

These recipes are for `--configfile`. None of them has been run:
[Qwen3-Coder-30B-A3B](../config/qwen3-coder-30b-a3b.yaml), [GLM-4.5-Air](../config/glm-4.5-air.yaml),
[gpt-oss-20b](../config/gpt-oss-20b.yaml), and [REAP's for Qwen3-30B-A3B](../config/qwen3-30b-a3b.yaml).
"""
KINDS = {str: "text", int: "whole number", float: "number", bool: "true or false", dict: "mapping"}


def kind(annotation: Any) -> str:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Annotated, Union, types.UnionType):
        return kind(arguments[0])
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    return f"list: {kind(arguments[0])}" if origin is list else KINDS[origin]


def page() -> str:
    lines, comment = [INTRODUCTION.rstrip()], []
    for line in (DOCS.parent / "config/config.yaml").read_text(encoding="utf-8").splitlines():
        setting = re.fullmatch(r"(?:# )?(\w+): (\S+)", line)
        if line.startswith("## "):
            title, _, remark = line.partition(". ")
            lines += [
                "",
                title,
                "",
                *([remark, ""] if remark else []),
                "| Key | Takes | Default | |",
                "|---|---|---|---|",
            ]
            comment = []
        elif setting and (field := Settings.model_fields.get(setting[1])):
            shown = setting[2] if field.is_required() or field.default is None else json.dumps(field.default).strip('"')
            lines.append(f"| `{setting[1]}` | {kind(field.annotation)} | `{shown}` | {' '.join(comment)} |")
            comment = []
        elif line:
            comment.append(line.removeprefix("# "))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (DOCS / "configuration.md").write_text(page(), encoding="utf-8")
