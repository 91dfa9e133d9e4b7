"""The base classes that describe what a run stores, and the stages that make it.

A subclass is a frozen dataclass whose fields say which instance it is, such as a variant or a benchmark. Its key,
its rule's inputs, its scheduler request, the disk forecast, `winnow gc` and the manual's diagram all derive from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from winnow.model.checkpoint.headers import CONFIG, any_weight_files, companion_files
from winnow.run.config.settings import MACHINE_KEYS, Settings
from winnow.run.resolve.run import Run
from winnow.stages.pipeline.job import Job
from winnow.stages.pipeline.keys import new_key
from winnow.stages.pipeline.resources import Hardware, Resources

if TYPE_CHECKING:
    from winnow.stages.pipeline.graph import Pipeline

Inputs = dict[str, Sequence["Artifact"]]


class UndeclaredSetting(AttributeError):
    """A stage read a setting that is missing from its fingerprint."""


class _DeclaredSettings:
    """Gives an artifact the settings that it declares and the machine settings, and refuses all others."""

    def __init__(self, settings: Settings, reader: type["Artifact"]) -> None:
        self._settings, self._reader = settings, reader

    def __getattr__(self, name: str) -> Any:
        if name not in MACHINE_KEYS and name not in self._reader.setting_names:
            raise UndeclaredSetting(f"{self._reader.__name__} reads `{name}`. Add it to its setting_names.")
        return getattr(self._settings, name)


@dataclass(frozen=True)
class Artifact:
    """A file or folder in the results folder, named by a fingerprint of everything that decides its content."""

    pipeline: "Pipeline" = field(repr=False)

    name: ClassVar[str]  # for a stage, that of its rule
    output: ClassVar[str]  # in the results folder. Under `{key}/`, it marks that folder as finished.
    version: ClassVar[int] = 1  # raise it when the same inputs would give something else
    setting_names: ClassVar[tuple[str, ...]] = ()  # the config keys that decide it
    is_result: ClassVar[bool] = True  # false for markers and shards, which have no checksums and are not kept

    @property
    def label(self) -> str:
        """The readable start of its key."""
        return self.run.model.short_name

    def inputs(self) -> Inputs:
        """Return the artifacts that decide its content, by the names that they have in its rule."""
        return {}

    def facts(self) -> dict[str, object]:
        """Return whatever else decides its content, such as the digest of a file outside the results folder."""
        return {}

    def stored_bytes(self) -> float:
        """Estimate its size. Small artifacts leave it at 0."""
        return 0

    def is_stale(self) -> bool:
        """Return whether the output must be deleted, because files that it stands for are gone."""
        return False

    @property
    def measures(self) -> "Artifact | None":
        """The stored artifact to whose bytes this one belongs: by default a checkpoint that is its input `model`."""
        return next((item for item in self.inputs().get("model", ()) if item.output.startswith("checkpoints/")), None)

    @property
    def is_reproducible(self) -> bool:
        """Whether making it again is expected to give the same bytes, whatever the host and its tools."""
        return False

    @property
    def run(self) -> Run:
        return self.pipeline.run

    @property
    def settings(self) -> Settings:
        """The settings in `setting_names`, and the machine settings."""
        return cast(Settings, _DeclaredSettings(self.pipeline.unrestricted_settings, type(self)))

    def setting_values(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self.settings, name) for name in names}

    @property
    def key(self) -> str:
        if self not in self.pipeline.keys:
            self.pipeline.keys[self] = self._new_key()
        return self.pipeline.keys[self]

    @property
    def identity(self) -> str:
        return self.key

    @property
    def path(self) -> Path:
        return self.pipeline.results / self.output.format(key=self.key)

    @property
    def location(self) -> Path:
        """Its folder if it has one to itself, and otherwise its file."""
        return self.path.parent if "{key}/" in self.output else self.path

    def depends_on(self, other: "Artifact") -> bool:
        """Return whether that artifact is among its inputs, or among theirs."""
        return any(item == other or item.depends_on(other) for items in self.inputs().values() for item in items)

    def exists(self) -> bool:
        return self.path.exists() and self.path not in self.pipeline.outdated

    def remove_all_outputs(self) -> None:
        """Delete this kind's output for every key. It is for markers of which run a shared table describes."""
        for path in self.pipeline.results.glob(self.output.format(key="*")):
            path.unlink()

    def _new_key(self) -> str:
        """Return a key from the fields, inputs, settings and facts."""
        # A setting at its default is left out, so that declaring a new one changes no key that users have.
        values = self.setting_values(*self.setting_names)
        deciding = {name: value for name, value in values.items() if value != Settings.model_fields[name].default}
        deciding |= {f"<{name}": [item.key for item in items] for name, items in self.inputs().items() if items}
        deciding |= self.facts()
        if recipe := self.pipeline.recipes.get(type(self)):
            added = {name: value for name, value in deciding.items() if name.removeprefix("<") not in recipe.covers}
            return new_key(self.label, recipe.tag, self.version, *recipe.parts(self), *([added] if added else []))
        instance = [getattr(self, item.name) for item in fields(self)[1:]]
        identities = [getattr(value, "identity", value) for value in instance]
        return new_key(self.label, self.name, self.version, identities, deciding)


@dataclass(frozen=True)
class Stage(Artifact):
    """An artifact that a job makes. Each subclass has a Snakemake rule of the same name."""

    def make(self, job: Job) -> None:
        """Write the output. Import torch in here, since the Snakefile imports every stage."""
        raise NotImplementedError

    @classmethod
    def wanted(cls, pipeline: "Pipeline") -> Sequence[Self]:
        """Return the instances that a whole run makes even if no other stage needs them."""
        return []

    @classmethod
    def early_checks(cls, pipeline: "Pipeline") -> Sequence[Self]:
        """Return the instances that can refuse a user's input. Costly stages wait for them."""
        return []

    def waits_for(self) -> Inputs:
        """Return the artifacts that its job needs, but that do not decide its content."""
        return {}

    def input_files(self) -> set[Path]:
        """Return the user's files that its job may read, as they are listed now. A change to one stops the job.

        Unless a stage says otherwise, those are all that the run has hashed but the sources' rows.
        """
        run = self.run
        rows = {file for source in (*run.sources, *run.heldout, *run.off_calibration) for file in source.files}
        files = run.hashed_files.keys() - rows
        for model in (run.model, *run.compared.values()):
            if not model.commit and (folder := model.folder()) / CONFIG in run.hashed_files:
                files |= {folder / name for name in (*companion_files(folder), *any_weight_files(folder))}
        return files

    def side_outputs(self) -> Sequence[Artifact]:
        """Return what its job stores besides the output. Snakemake is not told, so it never deletes these."""
        return []

    def resources(self, hardware: Hardware) -> Resources:
        """Estimate what its job needs, beyond a Python process."""
        return Resources()

    def jobs_at_once(self, gpus: int) -> int:
        """Return how many of this stage's jobs share the host, if each takes that many of its devices."""
        return max(1, min(len(self.run.devices.ids) // gpus, len(self.pipeline.jobs(self.name)))) if gpus else 1

    def warnings(self, hardware: Hardware) -> list[str]:
        """Return what the user should know before the run starts."""
        return []

    def check_tools(self, has_conda: bool) -> None:
        """Raise if this host lacks a program that its job needs. `has_conda` says that rules get their environments."""

    @property
    def needs_llama_cpp(self) -> bool:
        return False

    @property
    def can_run(self) -> bool:
        """False where this host can't make it, and the run goes on without it."""
        return True

    @property
    def title(self) -> str:
        """What its line in the run's output says, after the stage's name."""
        return self.label

    def prerequisites(self) -> Inputs:
        """Return every input of its rule."""
        return self.inputs() | self.waits_for()
