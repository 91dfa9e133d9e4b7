"""The grade stage runs one model's answers to one benchmark against its tests, in the sandbox."""

from dataclasses import dataclass
from typing import Self

from winnow.evaluate.benchmarks import read_tasks
from winnow.evaluate.options import EVALPLUS_CAP
from winnow.stages.generate import Generate
from winnow.stages.pipeline.artifact import Inputs, Stage
from winnow.stages.pipeline.graph import Pipeline
from winnow.stages.pipeline.job import Job
from winnow.stages.pipeline.resources import Hardware, Resources
from winnow.store.files import read_records, write_record

_GRADERS = 8  # processes on a cluster, of a gigabyte each


@dataclass(frozen=True)
class Grade(Stage):
    """Writes a verdict for each answer."""

    answers: Generate

    name = "grade"
    output = "grades/{key}.json"
    version = 3
    setting_names = ("limit", "samples", "max_new_tokens")

    @classmethod
    def wanted(cls, pipeline: Pipeline) -> list[Self]:
        return [cls(pipeline, answers) for answers in Generate.wanted(pipeline)]

    @property
    def label(self) -> str:
        return self.answers.label

    @property
    def title(self) -> str:
        return self.answers.title

    @property
    def can_run(self) -> bool:
        return self.run.can_grade

    def inputs(self) -> Inputs:
        return {"answers": [self.answers]}

    @property
    def measures(self) -> Generate:
        return self.answers

    def resources(self, hardware: Hardware) -> Resources:
        return Resources(host_bytes=_GRADERS * 1e9, minutes=5 * self.settings.samples, cores=_GRADERS)

    def make(self, job: Job) -> None:
        from winnow.evaluate.grade import Grader

        settings = self.settings
        tasks, answers = read_tasks(self.answers.task_file), read_records(self.answers.path)
        grader = Grader(self.answers.benchmark, job.threads, settings.allow_unsandboxed, job.saves())
        grader.check(tasks[: settings.limit])
        verdicts = grader.grade(tasks, answers, f"grade {self.title}")
        # Answers that name no settings were stored when generation had no options but this cap.
        usual = {"thinking": False, "temperature": 0.0, "top_p": 1.0, "samples": 1}
        options = answers[0].get("settings") or usual | {"max_new_tokens": settings.max_new_tokens or EVALPLUS_CAP}
        options |= {"dtype": answers[0].get("dtype")}
        write_record(self.path, {"tasks_in_benchmark": len(tasks), "settings": options, "verdicts": verdicts})
