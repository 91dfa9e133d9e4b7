"""A run with everything resolved. The submitting process writes it; jobs only read it."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from winnow.architecture.layout import Layout
from winnow.config import Settings
from winnow.data.spec import SourceSpec


class Model(BaseModel, frozen=True):
    name: str  # a Hub id or a folder
    commit: str | None  # None for a folder
    # Digests of the content of
    weights: str  # the shards and config.json
    tokenizer: str
    generation: str  # generation_config.json
    companions: str  # every file without weights


class Original(Model, frozen=True):
    layout: Layout


class Source(BaseModel, frozen=True):
    spec: SourceSpec
    kind: Literal["stdlib", "local", "hub"]
    content: str  # a digest of the files, the Hub commit or the Python version
    files: list[Path] = []
    columns: dict[str, str] = {}  # a part of a row -> its column
    columns_optional: bool = False  # they were named for whichever sources have them
    decontaminate: dict[str, str] = {}  # benchmark -> its task file's name


class Devices(BaseModel, frozen=True):
    variable: str = ""  # of the environment, which lists those that a process sees
    ids: list[str] = []


class Run(BaseModel, frozen=True):
    settings: Settings
    model: Original
    sources: list[Source]
    heldout: list[Source]
    benchmarks: dict[str, str]  # name -> its task file's name
    harness: dict[str, str] = {}  # a name in lm_eval_tasks -> a digest of what defines it
    compared: dict[str, Model] = {}  # by the name in `compare`
    devices: Devices = Devices()  # of the submitting host
    can_grade: bool
    notices: list[str]


def results_folder(settings: Settings) -> Path:
    return Path(settings.results).expanduser()
