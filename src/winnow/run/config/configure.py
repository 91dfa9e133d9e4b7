"""Fill Snakemake's `config` from the config files and the command line, with every value as it was typed."""

import re
import sys
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from snakemake.common.configfile import load_configfile

from winnow.errors import WinnowError
from winnow.evaluate.servers.secrets import public_argument
from winnow.progress import tell
from winnow.run.config.arguments import config_options, parse_pair
from winnow.run.config.files import read_config_file
from winnow.run.config.settings import MAPPING_KEYS
from winnow.run.resolve.default_data import default_data

_LOOKING_OPTION = re.compile(
    r"--((d3)?dag|(rule|file)graph|lint|(detailed-)?summary|list[a-z-]*|lt|print-compilation)(=.*)?|-[SDl]"
    r"|(--executor|-e)[= ]dryrun"
)


def configure(config: dict[str, Any], workflow: Any, default_files: Sequence[Path]) -> None:
    """Fill `config` with all that the user set, and with the default data if that names none."""
    _read_given(config, workflow, default_files)
    if workflow.is_main_process:
        keys, notice = default_data(config)
        config.update(keys)
        if notice:
            tell(f"Notice: {notice}")


def only_looks(workflow: Any) -> bool:
    """Return whether Snakemake will run no job. Its settings tell that only of a dry run."""
    options = (*sys.argv[1:], *map(" ".join, pairwise(sys.argv)))
    return workflow.output_settings.dryrun or any(map(_LOOKING_OPTION.fullmatch, options))


def only_inspects() -> bool:
    """Return whether `inspect` is the only target. Snakemake tells the targets only after it has read the Snakefile."""
    from snakemake.cli import get_argument_parser

    return "inspect" in sys.argv and get_argument_parser().parse_known_args(sys.argv[1:])[0].targets == ["inspect"]


def _read_given(config: dict[str, Any], workflow: Any, default_files: Sequence[Path]) -> None:
    """Apply those of `default_files` that exist, then each --configfile, and then each --config."""
    if workflow.modifier.skip_configfile:  # a module that was given its config
        return
    given = workflow.config_settings
    if not workflow.is_main_process:
        config.update(map(parse_pair, given.config_args[-1:]))
        return
    if given.replace_workflow_config and given.overwrite_config:
        default_files = []
    files = [*filter(Path.exists, default_files), *_earlier_files(given), *given.configfiles]
    for key in given.overwrite_config:  # as Snakemake read it
        config.pop(key, None)
    for keys in (*(_file_keys(path, given) for path in files), *_typed_keys(given)):
        for key, value in keys.items():
            config[key] = _merged(config.get(key), value) if key in MAPPING_KEYS else value
    workflow.configfiles.extend(path for path in files if path not in given.configfiles)
    # A cluster's job gets these arguments. It needs only the results folder, where it finds the whole run.
    given.config_args = [*given.config_args, f"results={config.get('results', 'results')}"]


def _earlier_files(given: Any) -> list[Path]:
    """Return the files of every --configfile before the last."""
    options = config_options(sys.argv[1:] if given.configfiles else [])
    paths = [path for group in options.configfile[:-1] for path in group]
    if options.directory and not all(path.is_absolute() for path in paths):  # Snakemake has left the first folder
        raise WinnowError("With --directory, name all the files after one --configfile, as in --configfile a b.")
    return paths


def _file_keys(path: Path, given: Any) -> dict[str, Any]:
    if path.is_fifo():  # Snakemake has emptied it
        return dict(given.overwrite_config)
    keys = read_config_file(path)
    return load_configfile(path) if "__use_yte__" in keys else keys  # a template, which Snakemake fills in


def _typed_keys(given: Any) -> list[dict[str, Any]]:
    """Return each pair of every --config, in order."""
    from snakemake.cli import parse_config  # it imports pandas

    words = list(given.config_args)
    if repr(parse_config(words)) != repr(dict(given.config)):  # Snakemake's API was given values, and no text
        return [dict(given.config)]
    groups = config_options(sys.argv[1:]).config
    if groups and groups[-1] == words:
        words = [word for group in groups for word in group]
    pairs = list(map(parse_pair, words))
    earlier: dict[str, str] = {}
    for word, (key, value) in zip(words, pairs, strict=True):
        if earlier.setdefault(key, word) != word and not (key in MAPPING_KEYS and isinstance(value, Mapping)):
            first, second = map(public_argument, (earlier[key], word))
            tell(f"Warning: --config sets `{key}` twice, and {second} replaces {first}.")
        earlier[key] = word
    return [{key: value} for key, value in pairs]


def _merged(earlier: Any, later: Any) -> Any:
    """Return the later value. A mapping that has entries adds them to an earlier mapping."""
    if not (isinstance(earlier, Mapping) and isinstance(later, Mapping) and later):
        return later
    return {**earlier, **{key: _merged(earlier.get(key), value) for key, value in later.items()}}
