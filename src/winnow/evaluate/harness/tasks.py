"""Load lm-eval's tasks, with their data from the Hub or from a folder."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Kind
from lm_eval.tasks._yaml_loader import load_yaml

from winnow.errors import WinnowError, first_line

_SCORED_SPLITS = ("test", "validation")
_FORMATS = {".jsonl": "json", ".json": "json", ".parquet": "parquet"}


class Catalog:
    """A Catalog finds lm-eval's tasks.

    `folder` may hold more definitions, and a stock task's rows as TASK_SPLIT.jsonl.
    """

    def __init__(self, names: Sequence[str], folder: Path | None) -> None:
        self.manager = TaskManager(include_path=folder, include_defaults=False)
        in_folder = self.manager.task_index
        if not all(name in in_folder and in_folder[name].kind == Kind.TASK for name in names):
            self.manager = TaskManager(include_path=folder)  # it reads thousands of files
        for name in names:
            if name not in self.manager.task_index:
                near = difflib.get_close_matches(name, self.manager.all_tasks, n=1)
                remedy = f"Did you mean {near[0]}?" if near else "`lm-eval ls tasks` lists them."
                raise WinnowError(f"lm_eval_tasks: lm-eval has no task {name}, nor does lm_eval_folder. {remedy}")
        self.local_splits: dict[str, str] = {}  # by task, where that is not the split that lm-eval scores
        self._local_rows: dict[str, Path] = {}
        if folder:
            self._use_rows_in(folder)

    def load(self, name: str) -> dict[str, Any]:
        """Return what `TaskManager.load` does, after checking it. Data that `datasets` has not cached is downloaded."""
        try:
            loaded = self.manager.load([name])
        except Exception as error:  # a task's code runs here
            cause = error.__cause__ or error  # `datasets` wraps a parser's
            remedy = f"Check its definition and the network, or put its rows in lm_eval_folder as {name}_test.jsonl."
            if name in self._local_rows:
                remedy = f"{self._local_rows[name]} must hold the task's rows, in the Hub's schema."
            raise WinnowError(
                f"lm_eval_tasks: {name} can't be loaded ({type(cause).__name__}: {first_line(cause)}). {remedy}"
            ) from error
        for task_name in loaded["tasks"].keys() & self._local_rows.keys():
            _check_rows(loaded["tasks"][task_name], self._local_rows[task_name])
        if any(getattr(task, "UNSAFE_CODE", False) for task in loaded["tasks"].values()):
            raise WinnowError(
                f"lm_eval_tasks: {name} would run generated code outside the sandbox. Remove it, and use `benchmarks`."
            )
        return loaded

    def _use_rows_in(self, folder: Path) -> None:
        found: dict[str, dict[str, Path]] = {}
        for path in sorted(folder.iterdir()):
            name, _, split = path.stem.rpartition("_")
            if path.suffix in _FORMATS and name in self.manager.task_index:
                found.setdefault(name, {})[split] = path
        for name, files in found.items():
            entry = self.manager.task_index[name]
            if entry.kind != Kind.TASK or not entry.yaml_path or entry.yaml_path.is_relative_to(folder.resolve()):
                continue
            config = load_yaml(entry.yaml_path)
            usual = config.get("test_split") or config.get("validation_split")
            if not (scored := next((split for split in (usual, *_SCORED_SPLITS) if split in files), None)):
                continue
            self._local_rows[name] = files[scored]
            if scored != usual:
                self.local_splits[name] = scored
            splits = {key: split if split in files else None for key, split in config.items() if key.endswith("_split")}
            rows = {"data_files": {split: str(path) for split, path in files.items()}}
            source = {"dataset_path": _FORMATS[files[scored].suffix], "dataset_name": None, "dataset_kwargs": rows}
            entry.cfg, entry.yaml_path = config | splits | source | {"test_split": scored}, None


def _check_rows(task: Any, path: Path) -> None:
    """Refuse rows with an empty field or no right choice. lm-eval would prompt with "None", or score them as wrong."""
    if task.OUTPUT_TYPE != "multiple_choice":
        return
    for number, row in enumerate(task.eval_docs, 1):
        question, choices = task.doc_to_text(row), task.doc_to_choice(row)
        right = question if task.multiple_input else task.doc_to_target(row)
        if "None" in f"{question}{choices}" and (empty := [key for key, value in row.items() if value is None]):
            raise WinnowError(f"lm_eval_folder: row {number} of {path} has no {empty[0]}. Fill it in, or remove it.")
        if not isinstance(right, list) and right not in (*range(len(choices)), *choices):
            raise WinnowError(
                f"lm_eval_folder: the answer in row {number} of {path} is {right!r}, which names none of its "
                f"{len(choices)} choices. Use a split that has answers, in the Hub's schema."
            )
