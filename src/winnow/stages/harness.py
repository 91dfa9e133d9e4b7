"""The harness stages score each model on lm_eval_tasks."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from winnow.evaluate.harness.options import TaskOptions
from winnow.evaluate.inference.server_secrets import with_public_command
from winnow.evaluate.subjects import Subject
from winnow.run.config.settings import HARNESS_OPTIONS
from winnow.run.config.values import ANY_TASK
from winnow.run.resolve.harness_files import harness_folder, watched_files
from winnow.stages.machine import compute_for
from winnow.stages.pipeline.artifact import Artifact, Inputs, Stage
from winnow.stages.pipeline.graph import Pipeline
from winnow.stages.pipeline.job import Job
from winnow.stages.pipeline.resources import Hardware, Resources
from winnow.stages.scoring import Scoring
from winnow.stages.subjects import gguf_file, model_source, rounding_facts
from winnow.store.checksums import record_checksums
from winnow.store.files import read_record, write_record

log = logging.getLogger(__name__)

_GGUF_CONTEXT = 4096  # tokens of a request to llama-server, which must fit in one batch


@dataclass(frozen=True)
class FetchHarnessData(Stage):
    """Loads each task, which checks its definition and puts its rows in the `datasets` cache."""

    name = "fetch_harness_data"
    output = "fetched/{key}.lm-eval.json"
    setting_names = ("lm_eval_folder", "lm_eval_metric")

    @classmethod
    def early_checks(cls, pipeline: Pipeline) -> list[Self]:
        return [cls(pipeline)] if pipeline.run.harness else []

    @property
    def label(self) -> str:
        return "tasks"

    def is_stale(self) -> bool:
        return any(harness.is_stale() for harness in Harness.wanted(self.pipeline))  # the cache may have been emptied

    def input_files(self) -> set[Path]:
        return watched_files(self.settings)

    def catalog(self) -> Any:
        import datasets  # it reads the offline switch when it is imported

        from winnow.evaluate.harness.tasks import Catalog

        datasets.disable_progress_bars()
        return Catalog(list(self.run.harness), harness_folder(self.settings.lm_eval_folder))

    def make(self, job: Job) -> None:
        catalog = self.catalog()
        tasks = {name: catalog.load(name)["tasks"] for name in self.run.harness}
        for name, members in tasks.items():
            TaskOptions.of(name, ANY_TASK, False, metric=self.settings.lm_eval_metric).check(
                name, list(members.values())
            )
        write_record(self.path, {"tasks": {name: sorted(members) for name, members in tasks.items()}})


@dataclass(frozen=True)
class TaskScores(Artifact):
    """One model's scores on one entry of lm_eval_tasks."""

    subject: Subject
    task: str

    name = "task_scores"
    output = "lm-eval/{key}.json"
    option_names = (*HARNESS_OPTIONS, "thinking")  # only this task's part of them is in its key
    setting_names = (*Scoring.setting_names, *option_names)

    @property
    def options(self) -> TaskOptions:
        by_task = {name.removeprefix("lm_eval_"): getattr(self.settings, name) for name in HARNESS_OPTIONS}
        by_task["generation"] = {
            task: kwargs.model_dump(exclude_none=True) for task, kwargs in by_task["generation"].items()
        }
        return TaskOptions.of(self.task, ANY_TASK, self.settings.thinking, **by_task)

    def facts(self) -> dict[str, object]:
        rounding = {} if Harness(self.pipeline, self.subject).server_command else rounding_facts(self.subject)
        return rounding | ({"options": changes} if (changes := self.options.changes) else {})

    @property
    def label(self) -> str:
        return f"{self.subject.stem}-{self.task}"

    def inputs(self) -> Inputs:
        return {"model": [model_source(self.pipeline, self.subject)]}


@dataclass(frozen=True)
class Harness(Scoring):
    """Loads a model once for all the tasks that it has no scores on yet.

    The output is only a list of the scores, so that each task's outlive a failure.
    """

    name = "harness"
    output = "lm-eval/{key}.done"

    @classmethod
    def wanted(cls, pipeline: Pipeline) -> list[Self]:
        return [cls(pipeline, subject) for subject in pipeline.run.scored_subjects if pipeline.run.harness]

    def side_outputs(self) -> list[TaskScores]:
        return [TaskScores(self.pipeline, self.subject, task) for task in self.run.harness]

    def is_stale(self) -> bool:
        return not all(scores.exists() for scores in self.side_outputs())

    def input_files(self) -> set[Path]:
        return super().input_files() | FetchHarnessData(self.pipeline).input_files()

    def resources(self, hardware: Hardware) -> Resources:
        return self.model_resources(hardware, 4 * len(self.run.harness))

    def stored_dtype(self) -> str | None:
        records = (read_record(scores.path) for scores in self.side_outputs() if scores.exists())
        return next((record["settings"].get("dtype") for record in records), None)

    def make(self, job: Job) -> None:
        os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"  # a node may have no network to wait for
        from winnow.data.render import use_template
        from winnow.evaluate.harness.scores import run_task

        if missing := [scores for scores in self.side_outputs() if not scores.exists()]:
            catalog = FetchHarnessData(self.pipeline).catalog()
            with self._model(job) as (model, settings):
                use_template(model.tokenizer, self.subject.model.chat_template)  # lm-eval loads a server's itself
                for scores in missing:
                    record = run_task(model, catalog, scores.task, self.settings.limit, scores.options)
                    write_record(scores.path, record | {"settings": settings})
                    record_checksums(self.pipeline.results, scores.path)
                    log.info("Scored %s", scores.task)
        write_record(self.path, {"scores": {scores.task: scores.key for scores in self.side_outputs()}})

    @contextmanager
    def _model(self, job: Job) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Yield the model as lm-eval wants it, and the settings to store beside its scores."""
        from winnow.evaluate.harness.gguf_model import ServedGguf
        from winnow.evaluate.harness.models import LoadedModel, ServedModel
        from winnow.evaluate.inference.server_gguf import running_gguf

        stored = self.open_model()
        if self.subject.is_gguf:
            context, settings = min(stored.context_length or _GGUF_CONTEXT, _GGUF_CONTEXT), self.settings
            path, log_path = gguf_file(self.pipeline, self.subject), job.log.with_suffix(".server.log")
            new_tokens = max(scores.options.generation.get("max_gen_toks", context) for scores in self.side_outputs())
            device = compute_for(self, job, stored, "float32").device
            with running_gguf(
                path, context, log_path, job.threads, settings.server_timeout, device, new_tokens=new_tokens
            ) as served:
                yield (
                    ServedGguf(
                        served, self.folder, context, stored.context_length, self.subject.model.trust_remote_code
                    ),
                    {},
                )
        elif self.server_command:
            with self.serving(job, stored) as server:
                recorded = with_public_command(self.setting_values("server_command"))
                yield ServedModel(server, self.folder, stored.context_length), recorded
        else:
            compute = stored.with_batch(self.compute(job, stored), with_logits=True)
            tokenizer = self.load_tokenizer()
            yield LoadedModel(stored.load(compute), tokenizer, compute.batch_tokens), {"dtype": compute.dtype_name}
