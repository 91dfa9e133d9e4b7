"""The generate stages store one model's answers to one benchmark."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self

from winnow.evaluate.benchmarks import read_tasks
from winnow.evaluate.options import GenerationOptions
from winnow.run.resolve.task_files import task_folder
from winnow.stages.pipeline.artifact import Inputs
from winnow.stages.pipeline.graph import Pipeline
from winnow.stages.pipeline.job import Job
from winnow.stages.pipeline.resources import Hardware, Resources
from winnow.stages.pipeline.shard import Shard, shard_count_warnings
from winnow.stages.scoring import Scoring
from winnow.stages.subjects import rounding_facts
from winnow.store.files import read_records, write_records

log = logging.getLogger(__name__)

_TEMPLATE_ROOM = 256  # tokens; a server may render a prompt a little longer
_OPTIONS = [option.name for option in fields(GenerationOptions)]


@dataclass(frozen=True)
class Generate(Scoring):
    """Generates the answers, or joins the shards that did."""

    benchmark: str

    name = "generate"
    output = "answers/{key}.jsonl"
    setting_names = (*Scoring.setting_names, *_OPTIONS)

    @classmethod
    def wanted(cls, pipeline: Pipeline) -> list[Self]:
        run = pipeline.run
        return [cls(pipeline, subject, benchmark) for subject in run.scored_subjects for benchmark in run.benchmarks]

    @property
    def label(self) -> str:
        return f"{self.subject.stem}-{self.benchmark}"

    @property
    def title(self) -> str:
        return f"{self.subject.label}, {self.benchmark}"

    @property
    def options(self) -> GenerationOptions:
        return GenerationOptions(**self.setting_values(*_OPTIONS))

    @property
    def task_file(self) -> Path:
        return task_folder(self.pipeline.results) / self.run.benchmarks[self.benchmark]

    def facts(self) -> dict[str, object]:
        return {} if self.server_command else rounding_facts(self.subject)

    def waits_for(self) -> Inputs:
        return super().waits_for() | {"shards": self.shards()}

    def shards(self) -> list["GenerateShard"]:
        """Return the shards. By default there are enough for one model's benchmarks to use all of a host's GPUs."""
        hardware = self.pipeline.hardware()
        filling = hardware.gpus // (self.gpus(hardware) * len(self.run.benchmarks))
        # Another model's size is known only after its download, and a count that changed would lose saved answers.
        return GenerateShard.split(self, self.settings.shards or (1 if self.subject.method == "compare" else filling))

    def warnings(self, hardware: Hardware) -> list[str]:
        return super().warnings(hardware) + shard_count_warnings(self, len(self.shards()))

    def resources(self, hardware: Hardware) -> Resources:
        return Resources() if self.shards() else self.share_resources(hardware)

    def share_resources(self, hardware: Hardware) -> Resources:
        return self.model_resources(hardware, self.settings.samples * (20 if self.settings.thinking else 2))

    def stored_dtype(self) -> str | None:
        return read_records(self.path)[0].get("dtype") if self.exists() else None

    def make(self, job: Job) -> None:
        if shards := self.shards():  # the questions were dealt to them in turn
            turns = zip_longest(*(read_records(shard.path) for shard in shards))
            write_records(self.path, [answer for turn in turns for answer in turn if answer])
        else:
            write_records(self.path, self.answers(job, slice(None)))

    def answers(self, job: Job, share: slice) -> list[dict[str, Any]]:
        """Return the answers to a share of the questions, going on from the job's saved progress."""
        from winnow.evaluate.generate import generate_answers
        from winnow.evaluate.prompt_set import PromptSet, answer_key
        from winnow.evaluate.served import request_answers

        stored, saves, description = self.open_model(), job.saves(), f"generate {self.title}"
        tokenizer = self.load_tokenizer()
        tasks = read_tasks(self.task_file, self.settings.limit)
        prompt_set = PromptSet(tokenizer, self.benchmark, tasks, self.options, stored.context_length)
        questions = prompt_set.questions[share]
        state = saves.record() or {"answers": {}, "begun": {}}
        waiting = [question for question in questions if question.key not in state["answers"]]
        log.info("%d of %d answers are left to give", len(waiting), len(questions))

        def offer_save() -> None:
            saves.offer_record(lambda: state)

        def new_answers() -> Iterator[dict[str, Any]]:
            if self.server_command:
                longest = max(len(question.ids) for question in waiting) + prompt_set.max_new_tokens
                with self.serving(job, stored, longest + _TEMPLATE_ROOM) as server:
                    yield from request_answers(server, prompt_set, waiting, description)
            else:
                compute = stored.with_batch(self.compute(job, stored))
                model = stored.load(compute)
                yield from generate_answers(
                    model, compute, prompt_set, waiting, description, state["begun"], offer_save
                )

        try:
            for answer in new_answers() if waiting else ():
                state["answers"][answer_key(answer)] = answer
                state["begun"].pop(answer_key(answer), None)
                offer_save()
        finally:
            saves.save_record(state)
        return [state["answers"][question.key] for question in questions]


@dataclass(frozen=True)
class GenerateShard(Shard):
    """Generates the answers to one share of the questions."""

    whole: Generate

    name = "generate_shard"
    output = "shards/{key}.jsonl"

    def waits_for(self) -> Inputs:
        return Scoring.waits_for(self.whole)

    @property
    def needs_llama_cpp(self) -> bool:
        return self.whole.needs_llama_cpp

    def resources(self, hardware: Hardware) -> Resources:
        return self.whole.share_resources(hardware)

    def make(self, job: Job) -> None:
        write_records(self.path, self.whole.answers(job, slice(self.index, None, self.count)))
