"""Read config keys from the command line. Snakemake keeps only the last `--config` and the last `--configfile`."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from winnow.errors import WinnowError
from winnow.run.config.files import RepeatedKey, parse_values
from winnow.run.config.settings import MAPPING_KEYS, TEXT_KEYS

_COLLECTION = re.compile(r"\[.*\]|\{.*\}|- .*", re.DOTALL)


def config_options(arguments: Sequence[str]) -> argparse.Namespace:
    """Return the words of each `--config` and `--configfile`, and the `--directory`."""
    parser = argparse.ArgumentParser("winnow", add_help=False, allow_abbrev=False)
    parser.add_argument("--config", "-C", nargs="*", action="append", default=[])
    parser.add_argument("--configfile", "--configfiles", nargs="+", action="append", type=Path, default=[])
    parser.add_argument("--profile", "--workflow-profile", action="append", type=Path, default=[])
    parser.add_argument("--directory", "-d", type=Path)
    return parser.parse_known_args(arguments)[0]


def parse_pair(word: str) -> tuple[str, Any]:
    """Return the key and the value of KEY=VALUE. The value is the text as typed, unless it is a list or a mapping."""
    if not (pair := re.fullmatch(r"""([A-Za-z_][\w-]*\w)=(["']?)(.*)\2""", word, re.DOTALL)):
        raise WinnowError(
            f"--config takes only KEY=VALUE pairs, and got '{word}'. Put a target first, as in "
            "`winnow write --config ratio=0.25`, and quote a value that holds spaces."
        )
    key, _, text = pair.groups()
    if key in TEXT_KEYS or not (key in MAPPING_KEYS or _COLLECTION.fullmatch(text.strip())):
        return key, text or None
    try:
        value = parse_values(text)
    except RepeatedKey as error:
        raise WinnowError(f"{key}={text}: {error}. Keep one.") from None
    except (yaml.YAMLError, RecursionError):  # `Settings` reads it as text, or says what is wrong
        value = None
    return key, value if isinstance(value, list | dict) else text or None
