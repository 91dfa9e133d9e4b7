"""Find what decides the scores of lm_eval_tasks, without importing lm-eval."""

import glob
from importlib.metadata import version
from pathlib import Path

import yaml

from winnow.data.values import strings
from winnow.errors import WinnowError, first_line
from winnow.run.config.settings import Settings
from winnow.run.resolve.run import results_folder
from winnow.store.files import fingerprint, read_text
from winnow.store.pins import Pins

_MOST_BYTES = 10**7  # of a definition
_DEFINITIONS, _CODE_AND_DATA = (".yaml", ".yml"), (".py", ".json", ".jsonl", ".parquet", ".csv")
_LOGS = (".log", ".out", ".err")


def harness_folder(lm_eval_folder: str | None) -> Path | None:
    return Path(lm_eval_folder).expanduser() if lm_eval_folder else None


def harness_digests(settings: Settings, pins: Pins) -> dict[str, str]:
    """Return, by task, a digest of lm-eval's version, the folder's files, and the files that its definitions read."""
    if not settings.lm_eval_tasks:
        return {}
    watched, others = _files(settings)
    digests = pins.digests(watched) | pins.digests(others, watch=False)
    content = sorted((path.name, digest) for path, digest in digests.items())
    return dict.fromkeys(settings.lm_eval_tasks, fingerprint(version("lm_eval"), content))


def watched_files(settings: Settings) -> set[Path]:
    """Return the files whose change stops a job."""
    return _files(settings)[0]


def _files(settings: Settings) -> tuple[set[Path], set[Path]]:
    """Return the watched files, and the folder's others. Those may be logs, which grow while the run goes on."""
    files = _folder_files(settings)
    watched = {path for path in files if path.suffix in (*_DEFINITIONS, *_CODE_AND_DATA)}
    watched |= {data for path in files if path.suffix in _DEFINITIONS for data in _data_files(path)}
    return watched, set(files) - watched


def _folder_files(settings: Settings) -> list[Path]:
    if not (folder := harness_folder(settings.lm_eval_folder)):
        return []
    if not folder.is_dir():
        raise WinnowError(f"lm_eval_folder={settings.lm_eval_folder}: no such folder. Check the path.")
    files = [path for path in _matches(f"{glob.escape(str(folder))}/**") if "__pycache__" not in path.parts]
    files = [path for path in files if path.suffix not in _LOGS]
    results = results_folder(settings).resolve()  # with lm_eval_folder=. it lies within, and changes as jobs run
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
