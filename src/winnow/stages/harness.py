"""The harness stage scores one model on lm_eval_tasks."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from winnow.errors import WinnowError
from winnow.evaluate.harness.options import TaskOptions
from winnow.evaluate.servers.secrets import with_public_command
from winnow.stages.base.job import Job
from winnow.stages.base.resources import Hardware, Resources
from winnow.stages.base.scoring import Scoring
from winnow.stages.base.stage import Artifact, Inputs, where_set
from winnow.stages.fetch_tasks import FetchHarnessData
from winnow.store.checksums import record_checksums
from winnow.store.files import write_record

log = logging.getLogger(__name__)

_GGUF_CONTEXT = 4096  # tokens of a request to llama-server, which must fit in one batch


@dataclass(frozen=True, eq=False)
class TaskScores(Artifact):
    """One model's scores on one entry of lm_eval_tasks."""

    harness: "Harness"
    task: str

    name = "task_scores"
    output = "lm-eval/{key}.json"
    tag = "harness"

    @property
    def label(self) -> str:
        return f"{self.harness.label}-{self.task}"

    @property
    def options(self) -> TaskOptions:
        return self.harness.options[self.task]

    def inputs(self) -> Inputs:
        return self.harness.inputs()

    def decided_by(self) -> list[object]:
        harness = self.harness
        scoring = (harness.model_identity, harness.limit, harness.dtype, harness.server_command)
        changes = where_set(harness.rounding | {"options": self.options.changes})
        return [self.task, harness.tasks.tasks[self.task], scoring, *changes]


@dataclass(frozen=True, eq=False)
class Harness(Scoring):
    """Loads a model once for all the tasks that it has no scores on yet.

    The output is only a list of the scores, so that each task's outlive a failure.
    """

    tasks: FetchHarnessData
    options: dict[str, TaskOptions]  # by entry of lm_eval_tasks

    name = "harness"
    output = "lm-eval/{key}.done"

    def decided_by(self) -> list[object]:
        return [{scores.task: scores.key for scores in self.side_outputs()}]

    def side_outputs(self) -> list[TaskScores]:
        return [TaskScores(self.host, self, task) for task in self.options]

    def is_stale(self) -> bool:
        return not all(scores.exists() for scores in self.side_outputs())

    def data_files(self) -> set[Path]:
        return self.tasks.data_files()

    def resources(self, hardware: Hardware) -> Resources:
        return self.model_resources(hardware, 4 * len(self.options))

    def make(self, job: Job) -> None:
        os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"  # a node may have no network to wait for
        from winnow.data.chat.render import use_template
        from winnow.evaluate.harness.scores import run_task

        if missing := [scores for scores in self.side_outputs() if not scores.exists()]:
            catalog = self.tasks.catalog()
            with self._model(job) as (model, settings):
                use_template(model.tokenizer, self.subject.model.chat_template)  # lm-eval loads a server's itself
                for scores in missing:
                    record = run_task(model, catalog, scores.task, self.limit, scores.options)
                    write_record(scores.path, record | {"settings": settings})
                    record_checksums(self.host.results, scores.path)
                    log.info("Scored %s", scores.task)
        write_record(self.path, {"scores": {scores.task: scores.key for scores in self.side_outputs()}})

    @contextmanager
    def _model(self, job: Job) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Yield the model as lm-eval wants it, and the settings to store beside its scores."""
        from winnow.evaluate.harness.gguf_model import ServedGguf
        from winnow.evaluate.harness.models import LoadedModel, ServedModel
        from winnow.evaluate.servers.gguf_model import running_gguf

        stored, folder = self.open_model(), self.model.folder
        if self.model.foreign_prompt():
            raise WinnowError(
                f"compare={self.subject.name}: lm-eval needs a GGUF file to have the original's tokenizer. Name that "
                "model's transformers checkpoint in its place, or unset lm_eval_tasks."
            )
        if self.subject.is_gguf:
            context = min(stored.context_length or _GGUF_CONTEXT, _GGUF_CONTEXT)
            new_tokens = max(options.generation.get("max_gen_toks", context) for options in self.options.values())
            where = (job.server_log, job.threads, self.host.server_timeout, job.compute(stored, "float32").device)
            with running_gguf(self.model.served_path, context, *where, new_tokens=new_tokens) as served:
                yield ServedGguf(served, folder, context, stored.context_length, self.original.trust_remote_code), {}
        elif self.command:
            with self.serving(job, stored) as server:
                recorded = with_public_command({"server_command": self.server_command})
                yield ServedModel(server, folder, stored.context_length), recorded
        else:
            compute = stored.with_batch(self.compute(job, stored), with_logits=True)
            tokenizer = self.load_tokenizer()
            yield LoadedModel(stored.load(compute), tokenizer, compute.batch_tokens), {"dtype": compute.dtype_name}
