"""The report stage writes the tables and the page."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from winnow.errors import WinnowError
from winnow.evaluate.inference.server_secrets import with_public_command
from winnow.evaluate.subjects import Subject
from winnow.report.files import TABLES, BenchmarkFiles, ModelFiles, RunFiles
from winnow.run.config.settings import MACHINE_KEYS, Settings
from winnow.stages.fidelity import Fidelity
from winnow.stages.grade import Grade
from winnow.stages.harness import Harness
from winnow.stages.inspect import DescribeLayout
from winnow.stages.observe import ObserveSources
from winnow.stages.pipeline.artifact import Artifact, Inputs, Stage
from winnow.stages.pipeline.graph import Pipeline
from winnow.stages.pipeline.job import Job
from winnow.stages.sample import sample_files
from winnow.stages.step import steps_of
from winnow.stages.subjects import model_source
from winnow.store.garbage import record_needs
from winnow.store.measured import hold_doubtful


@dataclass(frozen=True)
class History(Artifact):
    """A finished run's rows of `runs.csv`."""

    name = "history"
    output = "runs/{key}.summary.json"
    version = 2
    is_result = False

    @property
    def label(self) -> str:
        return "run"

    def inputs(self) -> Inputs:
        return Report(self.pipeline).inputs()


@dataclass(frozen=True)
class Report(Stage):
    """Waits for all that a run wants. Its output marks which run the tables describe."""

    name = "report"
    output = "runs/{key}.reported"
    setting_names = tuple(name for name in Settings.model_fields if name not in MACHINE_KEYS)  # it shows them
    is_result = False

    @classmethod
    def wanted(cls, pipeline: Pipeline) -> list[Self]:
        return [cls(pipeline)]

    @property
    def label(self) -> str:
        return "summary"

    def inputs(self) -> Inputs:
        stages = (stage for stage in self.pipeline.stages.values() if stage not in (Report, DescribeLayout))
        return {"results": [job for stage in stages for job in stage.wanted(self.pipeline) if job.can_run]}

    def facts(self) -> dict[str, object]:
        return {"notices": self.run.notices}

    def input_files(self) -> set[Path]:
        return set()  # it reads only results, and rewrites model cards, which a model in `compare` may hold

    def is_stale(self) -> bool:
        has_tables = all((self.pipeline.results / name).exists() for name in TABLES)
        return not (has_tables and all(job.exists() for job in self.inputs()["results"]))

    def make(self, job: Job) -> None:
        self.write_tables(is_finished=True)
        record_needs(self.pipeline, "finished")
        self.path.touch()

    def write_tables(self, is_finished: bool) -> None:
        """Write the tables from whatever has finished."""
        from winnow.report.write import write_report

        if (held := hold_doubtful(self.pipeline)) and is_finished:
            raise WinnowError(
                f"{held[0].path} was measured on other bytes than this run has written. "
                "Run the same command again, which measures these."
            )
        self.remove_all_outputs()  # so that going back to an earlier run writes them again
        pipeline, history = self.pipeline, History(self.pipeline)
        observed = ObserveSources(pipeline).side_outputs()
        files = RunFiles(
            results=pipeline.results,
            run=self.run,
            settings=Settings.model_construct(**with_public_command(self.setting_values(*Settings.model_fields))),
            models=[self._model_files(subject) for subject in self.run.subjects],
            samples=sample_files(pipeline),
            statistics={statistics.sample.source.spec.label: statistics.path for statistics in observed},
            history_key=history.key,
            history_pattern=History.output,
        )
        write_report(files, is_finished)

    def _model_files(self, subject: Subject) -> ModelFiles:
        pipeline, variant, fidelity = self.pipeline, subject.variant, Fidelity(self.pipeline, subject)
        grades = [grade for grade in Grade.wanted(pipeline) if grade.answers.subject == subject]
        harnesses = [harness for harness in Harness.wanted(pipeline) if harness.subject == subject]
        return ModelFiles(
            subject=subject,
            record=model_source(pipeline, subject).path,
            plan=steps_of(pipeline, variant)[0].path if variant and variant.steps else None,
            fidelity=fidelity.path if fidelity in Fidelity.wanted(pipeline) else None,
            benchmarks={grade.answers.benchmark: BenchmarkFiles(grade.answers.path, grade.path) for grade in grades},
            harness={scores.task: scores.path for harness in harnesses for scores in harness.side_outputs()},
        )
