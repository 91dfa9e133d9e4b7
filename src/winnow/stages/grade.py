"""grade: a verdict for each of one model's answers to one benchmark."""

from winnow.evaluate.benchmarks import read_tasks
from winnow.evaluate.grade import grade_answers
from winnow.pipeline.job import Job
from winnow.storage import read_records, write_record


def grade(job: Job) -> None:
    artifacts, settings = job.artifacts, job.artifacts.settings
    evaluation = artifacts.evaluation(job.key)
    tasks = read_tasks(artifacts.task_file(artifacts.run.benchmarks[evaluation.benchmark]))
    answers = read_records(artifacts.path("answers", evaluation.answers))
    verdicts = grade_answers(
        evaluation.benchmark,
        tasks[: settings.limit],
        {answer["task_id"]: answer["code"] for answer in answers},
        workers=job.threads,
        allow_unsandboxed=settings.allow_unsandboxed,
        description=f"grade {evaluation.benchmark}",
    )
    write_record(job.output, {"tasks_in_benchmark": len(tasks), "verdicts": verdicts})
