"""Write a random checkpoint, to rehearse a run or measure its speed without a download."""

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from winnow.errors import WinnowError


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("winnow synth", description=__doc__)
    parser.add_argument("like", help="a model_type, for a tiny model; or a config.json or its folder, for that size")
    parser.add_argument("folder", type=Path, help="where to write it")
    parser.add_argument("changes", nargs="*", metavar="key=value", help="such as num_hidden_layers=48")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shard-gb", type=float, default=4)
    given = parser.parse_intermixed_args(arguments)
    changes = dict(map(_change, given.changes))

    from winnow.model.synth.configs import copied_config, tiny_config  # torch is slow to import
    from winnow.model.synth.write import synthesise

    like = Path(given.like).expanduser()
    is_path = like.is_file() or (like / "config.json").is_file()
    config = copied_config(like, changes) if is_path else tiny_config(given.like, changes)
    layout = synthesise(config, given.folder, given.dtype, given.seed, shard_bytes=given.shard_gb * 1e9).layout
    print(f"{given.folder}: {layout.model_type}, {layout.parameters:,} parameters, {layout.size_bytes / 1e9:.3g} GB")


def _change(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if equals:
        for parse in (json.loads, yaml.safe_load):  # YAML alone would take 1e-6 for text
            with suppress(ValueError, yaml.YAMLError):
                return key, parse(value)
    raise WinnowError(f"`{text}` is not key=value. Write it as in num_hidden_layers=48.")
