"""Write configuration.md from the config model, with the comments of config/config.yaml."""

import json
import re
import types
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from winnow.run.config.settings import LIMITS, MOST_SEQUENCES, MOST_TOKENS, Settings

DOCS = Path(__file__).parent
INTRODUCTION = """# Configuration

Set a key with `--config key=value`, in a file given with `--configfile`, or in the `winnow.yaml` that `winnow init`
writes, in that order of precedence. An unknown key is refused. `python docs/make_configuration.py` writes this page.

These recipes are for `--configfile`. None of them has been run:
[Qwen3-Coder-30B-A3B](../config/qwen3-coder-30b-a3b.yaml), [GLM-4.5-Air](../config/glm-4.5-air.yaml),
[gpt-oss-20b](../config/gpt-oss-20b.yaml), and [REAP's for Qwen3-30B-A3B](../config/qwen3-30b-a3b.yaml).
"""
READING = """
## How values are read

- A name or a path is the text that you typed, even if it looks like a number: `model=1.10`, `revision=0123456`.
- A key that ends in `_gb` takes a unit, in any letter case: `11GB`, `11G` and `500 MB` count in thousands, and `8GiB`
  in 1,024s. `ratio`, `tolerance` and `top_p` take percentages, such as `5%`.
- Words such as `auto` and `none` have no letter case. An empty value and `null` never turn `decontaminate` or
  `benchmarks` off: they mean `auto`. A list is turned off with `[]` or `none`.
- Every `--config` and `--configfile` counts, in order. A later value replaces an earlier one, but a mapping such as
  `lm_eval_shots` adds its entries. Setting a key twice gets a warning on the command line, and is refused in one file.
- A file is YAML or JSON in UTF-8, of 1 MB at most. `winnow` names the cause if one is in UTF-16 or Windows-1252. Plain
  `snakemake` opens a `--configfile` before Winnow can, and reports that as a `UnicodeDecodeError`.

## Limits

A larger value is refused before any work starts. So is a `seq_len` above the model's context, which is the
`max_position_embeddings` in its `config.json`, or what RoPE scaling there extends it to.

| Key | At most |
|---|---|"""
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
    lines += [READING, *(f"| `{key}` | {most:,} |" for key, most in LIMITS.items())]
    lines.append(f"| One source, with `batch_size` | {MOST_SEQUENCES:,} sequences and {MOST_TOKENS:,} tokens |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (DOCS / "configuration.md").write_text(page(), encoding="utf-8")
