"""generate: one model's answers to one benchmark."""

from winnow.data.render import load_tokenizer
from winnow.evaluate.benchmarks import read_tasks
from winnow.evaluate.exam import Exam, answer_key
from winnow.evaluate.generate import generate_answers
from winnow.evaluate.served import request_answers
from winnow.pipeline.job import Job
from winnow.stages.machine import compute_for, server_for, stored_for
from winnow.storage import write_records


def generate(job: Job) -> None:
    artifacts, settings = job.artifacts, job.artifacts.settings
    evaluation = artifacts.evaluation(job.key)
    benchmark, folder = evaluation.benchmark, job.folder(evaluation.subject)
    stored = stored_for(job, folder)
    tasks = read_tasks(artifacts.task_file(artifacts.run.benchmarks[benchmark]), settings.limit)
    exam = Exam(load_tokenizer(folder, settings.trust_remote_code), benchmark, tasks, settings, stored.context_length)
    description = f"{benchmark}: {evaluation.subject.label}"
    if settings.server_command:
        with server_for(job, folder) as server:
            answers = list(request_answers(server, exam, exam.questions, description))
    else:
        compute = stored.with_batch(compute_for(job, stored))
        answers = list(generate_answers(stored.load(compute), compute, exam, exam.questions, description))
    by_question = {answer_key(answer): answer for answer in answers}
    write_records(job.output, [by_question[question.key] for question in exam.questions])
