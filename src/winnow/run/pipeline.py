"""Hold a run's whole graph, and find its jobs and artifacts for Snakemake, the forecast and the upkeep of results."""

from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Self

from winnow.evaluate.servers.secrets import with_public_command
from winnow.evaluate.subjects import Subject
from winnow.report.files import BenchmarkFiles, ModelFiles, ReportSettings, RunFiles
from winnow.run import forecast
from winnow.run.config.settings import MACHINE_KEYS, Settings
from winnow.run.graph import Graph
from winnow.run.host import expected_hardware, host_of
from winnow.run.resolve.run import Run
from winnow.stages.base.catalog import artifact_kinds
from winnow.stages.base.host import Host
from winnow.stages.base.resources import Hardware
from winnow.stages.base.stage import Artifact, Stage, keys, with_prerequisites
from winnow.stages.inspect import DescribeLayout
from winnow.stages.report import Report
from winnow.store.files import fingerprint
from winnow.store.garbage import RunNeeds, StoredArtifacts


class Pipeline(Graph):
    """A pipeline is a graph with its last two stages, which describe all the others."""

    def __init__(self, settings: Settings, run: Run, host: Host | None = None) -> None:
        super().__init__(settings, run, host or host_of(settings, run))
        self.results = self.host.results

    def rebuilt(self) -> Self:
        """Return the pipeline as it is after a key has been renamed."""
        return type(self)(self.settings, self.run, self.host)

    @cached_property
    def report(self) -> Report:
        return Report(self.host, self.wanted, self._run_files(), self._needs())

    @cached_property
    def artifacts(self) -> list[Artifact]:
        """Every artifact of the run, each after its prerequisites."""
        layout = DescribeLayout(self.host, self.run.model, lambda: forecast.overview(self.run, self.jobs(), self.host))
        # The report reads stored grades even where this host can't grade, so they are checked and kept too.
        return with_prerequisites([layout, self.report, *self.grades])

    def jobs(self, *names: str) -> list[Stage]:
        """Return the run's instances of the named stages, or of all stages."""
        return [job for job in self.artifacts if isinstance(job, Stage) and job.name in (names or [job.name])]

    def pending_jobs(self) -> list[Stage]:
        """Return the jobs that a whole run has yet to do. A finished job needs none of its inputs again."""
        waiting: list[Artifact] = [*self.wanted, self.report]
        pending: dict[Stage, None] = {}
        while waiting:
            if isinstance(job := waiting.pop(), Stage) and job not in pending and not job.exists():
                pending[job] = None
                waiting += [item for items in job.prerequisites().values() for item in items]
        return list(pending)

    def job_for(self, output: Path | str) -> Stage | None:
        """Return the job that makes a file, if this run has one."""
        return self._by_path.get(Path(output))

    def stored_results(self) -> list[Path]:
        """Return every file or folder that the run keeps, on the way or at its end."""
        artifacts = with_prerequisites([*self.wanted, *self.grades])
        return [artifact.location for artifact in artifacts if artifact.is_result]

    def hardware(self, on_cluster: bool = False) -> Hardware:
        return expected_hardware(self.settings, self.run, on_cluster) if on_cluster else self.host.hardware

    @cached_property
    def _by_path(self) -> dict[Path, Stage]:
        return {job.path: job for job in self.jobs()}

    def _needs(self) -> RunNeeds:
        """Return what `winnow gc` must keep for this run."""
        models = [Path(model.name).expanduser().resolve() for model in (self.run.model, *self.run.compared.values())]
        models += [path.parent for path in models if path.suffix == ".gguf"]
        needed = set(map(stored_artifacts(self.results).fingerprint, (*self.stored_results(), *models))) - {""}
        # With the release, so that what an earlier version of a method made stays a separate run.
        settings = fingerprint(self.settings.model_dump(exclude=MACHINE_KEYS), version("winnow-moe"))
        return RunNeeds(settings, sorted(needed), keys(self.checkpoints.values()))

    def _run_files(self) -> RunFiles:
        run, values = self.run, with_public_command(self.settings.model_dump(mode="json"))
        chosen = [name for name, value in self.settings if value != Settings.model_fields[name].default]
        reported = {"fit_gb": max(run.budgets, default=None), "values": values, "chosen": chosen}
        return RunFiles(
            results=self.results,
            model=run.model,
            settings=ReportSettings.model_validate(values | reported),
            models=list(map(self._model_files, run.subjects)),
            samples=[sample.files for sample in (*self.samples, *self.heldout)],
            sources=[sample.source for sample in (*self.samples, *self.heldout)],
            statistics={statistics.sample.title: statistics.path for statistics in self.statistics.side_outputs()},
            importance=self.importance.path if self.importance else None,
            benchmarks=run.benchmarks,
            can_grade=run.can_grade,
            budgets=run.budgets,
            serving=run.serving,
            notices=run.notices,
            command=run.command,
        )

    def _model_files(self, subject: Subject) -> ModelFiles:
        grades = [grade for grade in self.grades if grade.answers.subject == subject]
        scores = [scores for job in self.harnesses if job.subject == subject for scores in job.side_outputs()]
        return ModelFiles(
            subject=subject,
            record=self.model(subject).path,
            plan=self.steps(subject.variant)[0].path if subject.variant and subject.variant.steps else None,
            fidelity=next((job.path for job in self.fidelities if job.subject == subject), None),
            benchmarks={grade.answers.benchmark: BenchmarkFiles(grade.answers.path, grade.path) for grade in grades},
            harness={task.task: task.path for task in scores},
        )


def stored_artifacts(results: Path) -> StoredArtifacts:
    return StoredArtifacts(results, (kind.output for kind in artifact_kinds().values()))
