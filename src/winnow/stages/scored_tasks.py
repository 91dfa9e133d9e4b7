"""List the tasks that a run scores and must therefore keep out of calibration, besides those of `decontaminate`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from winnow.evaluate.benchmarks import read_tasks
from winnow.run.resolve.task_files import task_folder
from winnow.stages.pipeline.artifact import Stage
from winnow.stages.pipeline.graph import Pipeline

if TYPE_CHECKING:
    from winnow.data.decontaminate import BenchmarkOverlap

_LEAST_WORDS = 6  # of a text of lm-eval's; a shorter one identifies no task


@dataclass(frozen=True)
class TaskSets:
    """Benchmarks with their task files' names, and entries of lm_eval_tasks with their digests."""

    pipeline: Pipeline
    files: dict[str, str]
    harness: dict[str, str]

    @property
    def names(self) -> list[str]:
        return [*self.files, *self.harness]

    @property
    def identities(self) -> set[str]:
        return {*self.files.values(), *(f"{name} {digest}" for name, digest in self.harness.items())}

    def fetches(self) -> list[Stage]:
        """Return the job that puts lm-eval's rows in the cache, if they are needed."""
        return [self.pipeline.stages["fetch_harness_data"](self.pipeline)] if self.harness else []

    def overlap(self) -> "BenchmarkOverlap":
        from winnow.data.decontaminate import BenchmarkOverlap

        folder = task_folder(self.pipeline.results)
        tasks = [task for file in self.files.values() for task in read_tasks(folder / file)]
        prompts = [*(task["prompt"] for task in tasks), *self._harness_texts()]
        return BenchmarkOverlap(prompts, (task["canonical_solution"] for task in tasks))

    def _harness_texts(self) -> set[str]:
        from winnow.stages.harness import FetchHarnessData  # which imports the sample stages

        if not self.harness:
            return set()
        catalog = FetchHarnessData(self.pipeline).catalog()
        tasks = (task for name in self.harness for task in catalog.load(name)["tasks"].values())
        return {text for task in tasks for text in _questions(task)}


def _questions(task: Any) -> set[str]:
    """Return the fields that an lm-eval task puts in its prompts, without the wording around them."""
    found = set()
    for row in task.eval_docs:
        prompt = task.doc_to_text(row)
        fields = [value for value in row.values() if isinstance(value, str) and len(value.split()) >= _LEAST_WORDS]
        # Some tasks rewrite a field, or have their text in the target or the choices.
        found.update([value for value in fields if value.strip() in str(prompt)] or fields)
    return found
