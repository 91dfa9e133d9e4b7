"""The graph of one run's artifacts, which follows from the stages' descriptions."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from winnow.run.config.settings import Settings
from winnow.run.resolve.run import Run, results_folder
from winnow.stages.pipeline.artifact import Artifact, Stage
from winnow.stages.pipeline.keys import KeyRecipe
from winnow.stages.pipeline.resources import Hardware, expected_hardware


class Pipeline:
    """Holds a resolved run, and finds the artifacts that it needs."""

    def __init__(
        self, settings: Settings, run: Run, kinds: Sequence[type[Artifact]], recipes: Mapping[type[Artifact], KeyRecipe]
    ) -> None:
        self.unrestricted_settings = settings  # a stage reads `self.settings`, which checks what it declares
        self.run, self.results = run, results_folder(settings)
        self.kinds, self.recipes = kinds, recipes
        self.stages = {kind.name: kind for kind in kinds if issubclass(kind, Stage)}
        self.keys: dict[Artifact, str] = {}  # a cache
        self.outdated: set[Path] = set()  # in a dry run, the outputs that a real run would first clear away

    @cached_property
    def artifacts(self) -> list[Artifact]:
        """Every artifact of the run, each after its prerequisites."""
        return with_prerequisites(wanted for stage in self.stages.values() for wanted in stage.wanted(self))

    @cached_property
    def early_checks(self) -> list[Stage]:
        """The jobs that costly ones wait for, so that bad input is refused first."""
        return [check for stage in self.stages.values() for check in stage.early_checks(self)]

    def jobs(self, *names: str) -> list[Stage]:
        """Return the run's instances of the named stages, or of all stages. No two have the same output."""
        stages = (artifact for artifact in self._by_path.values() if isinstance(artifact, Stage))
        return [stage for stage in stages if stage.name in (names or self.stages)]

    def checkpoints(self) -> list[Stage]:
        """Return the jobs that write the run's models, without those whose checkpoints are only quantised."""
        writers = (stage for stage in self.stages.values() if stage.output.startswith("checkpoints/"))
        return [job for stage in writers for job in stage.wanted(self)]

    def job_for(self, output: Path | str) -> Stage | None:
        """Return the job that makes a file, if this run has one."""
        artifact = self._by_path.get(Path(output))
        return artifact if isinstance(artifact, Stage) else None

    def stored_results(self) -> list[Path]:
        """Return every file or folder that the run keeps, on the way or at its end."""
        return [artifact.location for artifact in self._by_path.values() if artifact.is_result]

    def hardware(self, on_cluster: bool = False) -> Hardware:
        return expected_hardware(self.unrestricted_settings, self.run, on_cluster)

    @cached_property
    def _by_path(self) -> dict[Path, Artifact]:
        return {artifact.path: artifact for artifact in self.artifacts}


def with_prerequisites(artifacts: Iterable[Artifact]) -> list[Artifact]:
    """Return the artifacts, their side outputs and everything upstream, each after its prerequisites."""
    ordered: dict[Artifact, None] = {}

    def add(artifact: Artifact) -> None:
        if artifact in ordered:
            return
        if isinstance(artifact, Stage):
            for items in artifact.prerequisites().values():
                for item in items:
                    add(item)
            ordered.update(dict.fromkeys(artifact.side_outputs()))
        ordered[artifact] = None

    for artifact in artifacts:
        add(artifact)
    return list(ordered)
