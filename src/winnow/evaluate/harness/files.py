"""Find what decides the scores of lm_eval_tasks, without importing lm-eval."""

import glob
from importlib.metadata import version
from pathlib import Path

import yaml

from winnow.data.rows.values import strings
from winnow.errors import WinnowError, first_line
from winnow.store.files import fingerprint, read_text
from winnow.store.pins import Pins

_MOST_BYTES = 10**7  # of a definition
_DEFINITIONS, _CODE_AND_DATA = (".yaml", ".yml"), (".py", ".json", ".jsonl", ".parquet", ".csv")
_LOGS = (".log", ".out", ".err")


def harness_digests(tasks: list[str], lm_eval_folder: str | None, results: Path, pins: Pins) -> dict[str, str]:
    """Return, by task, a digest of lm-eval's version, the folder's files, and the files that its definitions read."""
    if not tasks:
        return {}
    watched = watched_files(lm_eval_folder, results)
    others = set(_folder_files(lm_eval_folder, results)) - watched  # which may be logs, and grow during the run
    digests = pins.digests(watched) | pins.digests(others, watch=False)
    content = sorted((path.name, digest) for path, digest in digests.items())
    return dict.fromkeys(tasks, fingerprint(version("lm_eval"), content))


def watched_files(lm_eval_folder: str | None, results: Path) -> set[Path]:
    """Return the files whose change stops a job."""
    files = _folder_files(lm_eval_folder, results)
    watched = {path for path in files if path.suffix in (*_DEFINITIONS, *_CODE_AND_DATA)}
    return watched | {data for path in files if path.suffix in _DEFINITIONS for data in _data_files(path)}


def _folder_files(lm_eval_folder: str | None, results: Path) -> list[Path]:
    if not lm_eval_folder:
        return []
    if not (folder := Path(lm_eval_folder).expanduser()).is_dir():
        raise WinnowError(f"lm_eval_folder={lm_eval_folder}: no such folder. Check the path.")
    files = [path for path in _matches(f"{glob.escape(str(folder))}/**") if "__pycache__" not in path.parts]
    files = [path for path in files if path.suffix not in _LOGS]
    results = results.resolve()  # with lm_eval_folder=. it lies within, and changes as jobs run
    if results.is_relative_to(folder.resolve()):
        files = [path for path in files if not path.resolve().is_relative_to(results)]
    return files


def _data_files(definition: Path) -> list[Path]:
    try:
        config = yaml.load(read_text(definition, _MOST_BYTES), yaml.BaseLoader)  # which reads `!function` as text
    except yaml.YAMLError as error:  # lm-eval would skip the file without a word
        raise WinnowError(
            f"lm_eval_folder: {definition} is not YAML ({first_line(error)}). Mend or move it."
        ) from error
    given = config if isinstance(config, dict) else {}
    options = given.get("dataset_kwargs")
    if isinstance(options, dict):
        options.pop("cache_dir", None)  # `datasets` writes there
    patterns = strings([given.get("dataset_path"), options])
    return [path for text in patterns for path in _matches(f"{text}/**" if text and Path(text).is_dir() else text)]


def _matches(pattern: str) -> list[Path]:
    return [path for path in map(Path, glob.glob(pattern, recursive=True)) if path.is_file()]  # noqa: PTH207
