"""Find or download benchmark tasks, and keep a copy in the results folder for the jobs."""

import hashlib
import time
from pathlib import Path

from huggingface_hub import is_offline_mode

from winnow.data.sources.spec import Source
from winnow.errors import WinnowError
from winnow.evaluate.code import benchmarks
from winnow.evaluate.code.benchmarks import RELEASES
from winnow.run.config.settings import Settings
from winnow.run.resolve.run import results_folder
from winnow.store.files import whole_file
from winnow.store.pins import Pins

_RETRY_SECONDS = 3600  # a host behind a firewall should not wait for a timeout on every run


def task_folder(results: Path) -> Path:
    return results / "tasks"


class TaskFiles:
    """Finds the benchmarks' tasks. Its methods map a benchmark's name to the name of its file in `task_folder`."""

    def __init__(self, settings: Settings, pins: Pins) -> None:
        self._settings, self._pins = settings, pins
        self._folder = task_folder(results_folder(settings))
        self.notices: list[str] = []
        folder = settings.benchmark_data
        if folder and not any(benchmarks.find_release(name, folder) for name in RELEASES):
            wanted = " or ".join(release.file_names[0] for release in RELEASES.values())
            raise WinnowError(f"benchmark_data={folder} holds no {wanted}. Give the folder that has them.")

    def to_score(self) -> dict[str, str]:
        if self._settings.benchmarks is not None:
            return {name: self._required("benchmarks", name) for name in self._settings.benchmarks}
        if found := self._available():
            return found
        self.notices.append(
            "HumanEval and MBPP are not at hand and could not be downloaded, so only `smoke` is scored: a few easy "
            "tasks that show whether a model still works. Set benchmark_data to a folder with EvalPlus's files."
        )
        return {"smoke": self._required("benchmarks", "smoke")}

    def to_keep_out(self, source: Source, scored: dict[str, str]) -> dict[str, str]:
        """Return the benchmarks that are part of a source's key. Its draw also avoids what else the run scores."""
        if (chosen := self._settings.decontaminate) is not None:
            exposed = " and ".join(name for name in scored if name in RELEASES and name not in chosen)
            notice = f"decontaminate leaves out {exposed}, so the smaller models' scores on that are marked."
            if exposed and notice not in self.notices:
                self.notices.append(notice)
            return {name: self._required("decontaminate", name) for name in chosen}
        # Settled once per source, so that getting the files later changes no key.
        names = self._pins.once(f"decontaminate {source.first_label} {source.content}", lambda: list(self._available()))
        return {name: self._required("decontaminate", name) for name in names}

    def _available(self) -> dict[str, str]:
        return {name: file for name in RELEASES if (file := self._find(name, retry=False))}

    def _required(self, key: str, name: str) -> str:
        if name == "smoke":
            return self._keep(name, benchmarks.smoke_release(), name)
        if file := self._find(name, retry=True):
            return file
        raise WinnowError(
            f"{key}: {name} is not at hand and can't be downloaded. Get {RELEASES[name].url} on another host, "
            "and set benchmark_data to its folder."
        )

    def _find(self, name: str, retry: bool) -> str | None:
        key = f"tasks {name}"
        if path := benchmarks.find_release(name, self._settings.benchmark_data):
            self._pins.set(key, self._keep(name, benchmarks.read_release(path), path))
        elif not self._is_kept(self._pins.get(key)):
            self._pins.set(key, self._download(name, retry))
        return self._pins.get(key)

    def _is_kept(self, file: str | None) -> bool:
        """Return whether the task folder has the file, with the digest that its name holds."""
        path = self._folder / (file or "")
        return path.is_file() and path.stem.endswith(_digest(path.read_bytes()))

    def _download(self, name: str, retry: bool) -> str | None:
        failed_at = self._pins.get(f"failed download {name}") or 0
        if is_offline_mode() or (not retry and time.time() < failed_at + _RETRY_SECONDS):
            return None
        if content := benchmarks.download_release(name):
            return self._keep(name, content, RELEASES[name].url)
        self._pins.set(f"failed download {name}", time.time())
        return None

    def _keep(self, name: str, content: bytes, origin: object) -> str:
        path = self._folder / f"{name}-{_digest(content)}.jsonl"
        if not self._is_kept(path.name):
            benchmarks.parse_tasks(content, origin)
            with whole_file(path) as partial:
                partial.write_bytes(content)
        return path.name


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
