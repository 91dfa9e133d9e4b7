"""The stage that checks lm_eval_tasks and downloads their rows, and the sets of tasks that calibration avoids."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from winnow.evaluate.code.benchmarks import read_tasks
from winnow.evaluate.harness.files import watched_files
from winnow.evaluate.harness.options import TaskOptions
from winnow.stages.base.job import Job
from winnow.stages.base.stage import Stage, where_set
from winnow.store.files import write_record

if TYPE_CHECKING:
    from winnow.data.sampling.decontaminate import BenchmarkOverlap

_LEAST_WORDS = 6  # of a text of lm-eval's; a shorter one identifies no task


@dataclass(frozen=True, eq=False)
class FetchHarnessData(Stage):
    """Loads each task, which checks its definition and puts its rows in the `datasets` cache."""

    tasks: dict[str, str]  # an entry of lm_eval_tasks -> a digest of what defines it
    lm_eval_folder: str | None
    lm_eval_metric: dict[str, str]
    lacks_scores: Callable[[], bool] = field(compare=False)

    name = "fetch_harness_data"
    output = "fetched/{key}.lm-eval.json"
    tag = "fetch"
    reads_models = False

    @property
    def label(self) -> str:
        return "tasks"

    def decided_by(self) -> list[object]:
        return [self.tasks, *where_set({"lm_eval_metric": self.lm_eval_metric})]

    def is_stale(self) -> bool:
        return self.lacks_scores()  # the cache may have been emptied

    def data_files(self) -> set[Path]:
        return watched_files(self.lm_eval_folder, self.host.results)

    def catalog(self) -> Any:
        import datasets  # it reads the offline switch when it is imported

        from winnow.evaluate.harness.tasks import Catalog

        datasets.disable_progress_bars()
        return Catalog(list(self.tasks), Path(self.lm_eval_folder).expanduser() if self.lm_eval_folder else None)

    def make(self, job: Job) -> None:
        catalog = self.catalog()
        tasks = {name: catalog.load(name)["tasks"] for name in self.tasks}
        for name, members in tasks.items():
            TaskOptions.of(name, False, metric=self.lm_eval_metric).check(name, list(members.values()))
        write_record(self.path, {"tasks": {name: sorted(members) for name, members in tasks.items()}})

    def questions(self) -> set[str]:
        """Return the fields that the tasks put in their prompts, without the wording around them."""
        catalog, found = self.catalog(), set()
        for task in (task for name in self.tasks for task in catalog.load(name)["tasks"].values()):
            for row in task.eval_docs:
                prompt = str(task.doc_to_text(row))
                texts = [text for text in row.values() if isinstance(text, str) and len(text.split()) >= _LEAST_WORDS]
                # Some tasks rewrite a field, or have their text in the target or the choices.
                found.update([text for text in texts if text.strip() in prompt] or texts)
        return found


@dataclass(frozen=True)
class TaskSets:
    """Benchmarks with their task files, and the stage that has the rows of lm_eval_tasks."""

    files: dict[str, Path] = field(default_factory=dict)
    harness: FetchHarnessData | None = None

    @property
    def names(self) -> list[str]:
        return [*self.files, *(self.harness.tasks if self.harness else ())]

    @property
    def identities(self) -> set[str]:
        digests = self.harness.tasks if self.harness else {}
        return {*(path.name for path in self.files.values()), *(f"{name} {digest}" for name, digest in digests.items())}

    def overlap(self) -> "BenchmarkOverlap":
        from winnow.data.sampling.decontaminate import BenchmarkOverlap

        tasks = [task for path in self.files.values() for task in read_tasks(path)]
        prompts = [*(task["prompt"] for task in tasks), *(self.harness.questions() if self.harness else ())]
        return BenchmarkOverlap(prompts, (task["canonical_solution"] for task in tasks))
