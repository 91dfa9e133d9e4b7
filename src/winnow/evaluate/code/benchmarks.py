"""Define the benchmarks: their task files, in EvalPlus's format, and their options. This module imports no torch."""

import gzip
import json
import tomllib
import zlib
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, Literal
from urllib.request import urlopen

import platformdirs

from winnow.errors import WinnowError

Task = dict[str, Any]

_FIELDS = ("task_id", "prompt", "entry_point", "canonical_solution", "base_input", "plus_input", "atol")


# A base model continues the task. A chat model answers an instruction, freely or with its answer begun for it.
Form = Literal["base", "chat", "prefill"]

EVALPLUS_CAP = 768  # new tokens


@dataclass(frozen=True)
class Release:
    """A Release names one of EvalPlus's published task files."""

    stem: str
    version: str

    @property
    def url(self) -> str:
        repository = f"https://github.com/evalplus/{self.stem.lower()}_release"
        return f"{repository}/releases/download/{self.version}/{self.stem}.jsonl.gz"

    @property
    def file_names(self) -> list[str]:
        """Return the names that the file may have: as downloaded, unzipped, or in evalplus's cache."""
        return [
            f"{stem}.jsonl{zipped}" for stem in (self.stem, f"{self.stem}-{self.version}") for zipped in (".gz", "")
        ]


RELEASES = {"humaneval": Release("HumanEvalPlus", "v0.1.10"), "mbpp": Release("MbppPlus", "v0.2.0")}


def score_columns(benchmark: str) -> dict[str, str]:
    """Return the summary's columns for a benchmark, with the set of tests that each counts."""
    return {benchmark: "base", f"{benchmark}_plus": "plus"} if benchmark in RELEASES else {benchmark: "base"}


def find_release(benchmark: str, folder: str | None) -> Path | None:
    """Return the task file in `folder`, or in evalplus's cache if no folder is given. It is None if absent."""
    home = Path(folder).expanduser() if folder else platformdirs.user_cache_path("evalplus")
    return next((home / name for name in RELEASES[benchmark].file_names if (home / name).is_file()), None)


def read_release(path: Path) -> bytes:
    try:
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise WinnowError(f"{path} can't be read ({error}). Download it again.") from error


def download_release(benchmark: str) -> bytes | None:
    """Return the downloaded task file's content, or None if this host can't get it."""
    try:
        with urlopen(RELEASES[benchmark].url, timeout=10) as response:
            return gzip.decompress(response.read())
    except (OSError, EOFError, zlib.error):
        return None


def smoke_release() -> bytes:
    """Return Winnow's `smoke` tasks as the content of an EvalPlus task file."""
    tasks = tomllib.loads(resources.files(__package__).joinpath("smoke.toml").read_text(encoding="utf-8"))
    lines = [
        {
            "task_id": f"Smoke/{number}",
            "prompt": f'def {name}({task["arguments"]}):\n    """{task["description"]}\n    """\n',
            "entry_point": name,
            "canonical_solution": f"    return {task['solution']}\n",
            "base_input": task["inputs"],
            "plus_input": [],
            "atol": 0,
        }
        for number, (name, task) in enumerate(tasks.items())
    ]
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def parse_tasks(content: bytes, origin: object) -> list[Task]:
    try:
        rows = [json.loads(line) for line in content.splitlines() if line.strip()]
        tasks = [{field: row[field] for field in _FIELDS} for row in rows]
    except (ValueError, KeyError, TypeError) as error:
        raise WinnowError(f"{origin} is not an EvalPlus task file ({error!r}). Download it again.") from error
    if not tasks:
        raise WinnowError(f"{origin} holds no tasks. Download it again.")
    return tasks


def read_tasks(path: Path, limit: int | None = None) -> list[Task]:
    return parse_tasks(path.read_bytes(), path)[:limit]


@dataclass(frozen=True)
class GenerationOptions:
    """GenerationOptions holds the config keys of the same names. None stands for `auto` or for no value."""

    prefill: bool | None
    thinking: bool
    max_new_tokens: int | None
    temperature: float
    top_p: float
    samples: int
    seed: int
    server_command: str | None

    @property
    def prefills(self) -> bool:
        """Return whether a chat model's answer is begun for it."""
        return not (self.thinking or self.server_command) if self.prefill is None else self.prefill
