"""The generate stages store one model's answers to one benchmark."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

from winnow.evaluate.code.benchmarks import EVALPLUS_CAP, GenerationOptions, read_tasks
from winnow.stages.base.job import Job
from winnow.stages.base.resources import Hardware, Resources
from winnow.stages.base.scoring import Scoring
from winnow.stages.base.shard import Shard, Sharded
from winnow.stages.base.stage import where_set
from winnow.store.files import read_records, write_records

log = logging.getLogger(__name__)

_TEMPLATE_ROOM = 256  # tokens; a server may render a prompt a little longer


@dataclass(frozen=True, eq=False)
class GenerateShard(Shard):
    """Generates the answers to one share of the questions."""

    name = "generate_shard"
    output = "shards/{key}.jsonl"


@dataclass(frozen=True, eq=False)
class Generate(Sharded, Scoring):
    """Generates the answers, or joins the shards that did."""

    benchmark: str
    task_file: Path  # its name holds its digest
    options: GenerationOptions
    benchmarks: int = field(compare=False)  # in its run

    name = "generate"
    output = "answers/{key}.jsonl"

    @property
    def label(self) -> str:
        return f"{self.subject.stem}-{self.benchmark}"

    @property
    def title(self) -> str:
        return f"{self.subject.label}, {self.benchmark}"

    def decided_by(self) -> list[object]:
        options = self.options
        cap = options.max_new_tokens or (EVALPLUS_CAP if options.prefills else None)
        parts: list[object] = [*self.model_identity, self.task_file.name, self.limit, cap, self.dtype]
        if not options.prefills:
            parts += [options.thinking, options.server_command]
        if options.temperature:
            parts.append({name: getattr(options, name) for name in ("temperature", "top_p", "samples", "seed")})
        return [*parts, *where_set(self.rounding)]

    def shards(self) -> list[Shard]:
        """Return the shards. By default there are enough for one model's benchmarks to use all of a host's GPUs."""
        hardware = self.host.hardware
        filling = hardware.gpus // (self.gpus(hardware) * self.benchmarks)
        # Another model's size is known only after its download, and a count that changed would lose saved answers.
        return [*GenerateShard.split(self, self.host.shards or (1 if self.subject.method == "compare" else filling))]

    def resources(self, hardware: Hardware) -> Resources:
        return Resources() if self.shards() else self.shard_resources(hardware, 1)

    def shard_resources(self, hardware: Hardware, count: int) -> Resources:
        return self.model_resources(hardware, self.options.samples * (20 if self.options.thinking else 2))

    def make(self, job: Job) -> None:
        if shards := self.shards():  # the questions were dealt to them in turn
            turns = zip_longest(*(read_records(shard.path) for shard in shards))
            write_records(self.path, [answer for turn in turns for answer in turn if answer])
        else:
            write_records(self.path, self._answers(job, slice(None)))

    def make_shard(self, job: Job, shard: Shard) -> None:
        write_records(shard.path, self._answers(job, slice(shard.index, None, shard.count)))

    def _answers(self, job: Job, share: slice) -> list[dict[str, Any]]:
        """Return the answers to a share of the questions, going on from the job's saved progress."""
        from winnow.evaluate.code.answers import generate_answers, request_answers
        from winnow.evaluate.code.prompts import PromptSet, answer_key

        stored, saves, description = self.open_model(), job.saves(), f"generate {self.title}"
        tokenizer = self.load_tokenizer()
        tasks = read_tasks(self.task_file, self.limit)
        foreign = self.model.foreign_prompt()
        prompt_set = PromptSet(tokenizer, self.benchmark, tasks, self.options, stored.context_length, foreign)
        questions = prompt_set.questions[share]
        state = saves.record() or {"answers": {}, "begun": {}}
        waiting = [question for question in questions if question.key not in state["answers"]]
        log.info("%d of %d answers are left to give", len(waiting), len(questions))

        def offer_save() -> None:
            saves.offer_record(lambda: state)

        def new_answers() -> Iterator[dict[str, Any]]:
            if self.command:
                longest = max(len(question.text.encode() if foreign else question.ids) for question in waiting)
                longest += prompt_set.max_new_tokens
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
