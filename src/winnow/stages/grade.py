"""grade: a verdict for each of one model's answers to one benchmark."""

from winnow.config import EVALPLUS_CAP
from winnow.evaluate.benchmarks import read_tasks
from winnow.evaluate.grade import Grader
from winnow.pipeline.job import Job
from winnow.storage import read_records, write_record


def grade(job: Job) -> None:
    artifacts, settings = job.artifacts, job.artifacts.settings
    evaluation = artifacts.evaluation(job.key)
    tasks = read_tasks(artifacts.task_file(artifacts.run.benchmarks[evaluation.benchmark]))
    answers = read_records(artifacts.path("answers", evaluation.answers))
    grader = Grader(evaluation.benchmark, job.threads, settings.allow_unsandboxed, job.saves())
    grader.check(tasks[: settings.limit])
    verdicts = grader.grade(tasks, answers, f"grade {evaluation.benchmark}: {evaluation.subject.label}")
    # Answers that name no settings were stored when there was one way to ask.
    usual = {"thinking": False, "temperature": 0.0, "top_p": 1.0, "samples": 1}
    asked = answers[0].get("settings") or usual | {"max_new_tokens": settings.max_new_tokens or EVALPLUS_CAP}
    asked |= {"dtype": answers[0].get("dtype")}
    write_record(job.output, {"tasks_in_benchmark": len(tasks), "settings": asked, "verdicts": verdicts})
