"""generate: one model's answers to one benchmark."""

import logging
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from winnow.evaluate.benchmarks import read_tasks
from winnow.pipeline.job import Job
from winnow.storage import read_records, write_records

log = logging.getLogger(__name__)


def generate(job: Job) -> None:
    if job.artifacts.settings.shards == 1:
        generate_shard(job)
    else:  # they were dealt in turn
        shards = map(read_records, job.artifacts.shards("answered", job.key))
        write_records(job.output, [answer for turn in zip_longest(*shards) for answer in turn if answer])


def generate_shard(job: Job) -> None:
    # transformers is slow to import, and joining shards needs none of it.
    from winnow.data.render import load_tokenizer
    from winnow.evaluate.generate import generate_answers
    from winnow.evaluate.prompt_set import PromptSet, answer_key
    from winnow.evaluate.served import request_answers
    from winnow.stages.machine import compute_for, server_for, stored_for

    artifacts, settings, saves = job.artifacts, job.artifacts.settings, job.saves()
    evaluation = artifacts.evaluation(job.key)
    benchmark, folder = evaluation.benchmark, job.folder(evaluation.subject)
    stored = stored_for(job, folder)
    tasks = read_tasks(artifacts.task_file(artifacts.run.benchmarks[benchmark]), settings.limit)
    prompt_set = PromptSet(
        load_tokenizer(folder, settings.trust_remote_code), benchmark, tasks, settings, stored.context_length
    )
    questions, description = (
        prompt_set.questions[job.shard[0] :: job.shard[1]],
        f"{benchmark}: {evaluation.subject.label}",
    )
    state = saves.record() or {"answers": {}, "begun": {}}
    waiting = [question for question in questions if question.key not in state["answers"]]
    log.info("%d of %d answers are left to give", len(waiting), len(questions))

    def tick() -> None:
        saves.offer_record(lambda: state)

    def answers() -> Iterator[dict[str, Any]]:
        if settings.server_command:
            with server_for(job, folder) as server:
                yield from request_answers(server, prompt_set, waiting, description)
        else:
            compute = stored.with_batch(compute_for(job, stored))
            yield from generate_answers(
                stored.load(compute), compute, prompt_set, waiting, description, state["begun"], tick
            )

    try:
        for answer in answers() if waiting else ():
            state["answers"][answer_key(answer)] = answer
            state["begun"].pop(answer_key(answer), None)
            tick()
    finally:
        saves.save_record(state)
    write_records(job.output, [state["answers"][question.key] for question in questions])
