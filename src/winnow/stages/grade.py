"""The grade stage runs one model's answers to one benchmark against its tests, in the sandbox."""

from dataclasses import dataclass

from winnow.evaluate.code.benchmarks import read_tasks
from winnow.stages.base.job import Job
from winnow.stages.base.resources import Hardware, Resources
from winnow.stages.base.stage import Stage
from winnow.stages.generate import Generate
from winnow.store.files import read_records, write_record

_GRADERS = 8  # processes on a cluster, of a gigabyte each


@dataclass(frozen=True, eq=False)
class Grade(Stage):
    """Writes a verdict for each answer."""

    answers: Generate

    name = "grade"
    output = "grades/{key}.json"
    version = 3

    @property
    def label(self) -> str:
        return self.answers.label

    @property
    def title(self) -> str:
        return self.answers.title

    @property
    def measures(self) -> Generate:
        return self.answers

    def decided_by(self) -> list[object]:
        return [self.answers.key]

    def resources(self, hardware: Hardware) -> Resources:
        return Resources(host_bytes=_GRADERS * 1e9, minutes=5 * self.answers.options.samples, cores=_GRADERS)

    def make(self, job: Job) -> None:
        from winnow.evaluate.code.grade import Grader

        tasks, answers = read_tasks(self.answers.task_file), read_records(self.answers.path)
        grader = Grader(self.answers.benchmark, job.threads, self.host.allow_unsandboxed, job.saves())
        grader.check(tasks[: self.answers.limit])
        verdicts = grader.grade(tasks, answers, f"grade {self.title}")
        options = answers[0]["settings"] | {"dtype": answers[0].get("dtype")}  # a server names no type
        write_record(self.path, {"tasks_in_benchmark": len(tasks), "settings": options, "verdicts": verdicts})
