"""The base classes of what a run stores, and of the stages that make it.

A subclass is a dataclass whose fields are its inputs and its settings, and it can reach nothing else of the run. Its
key, its rule's inputs, `winnow gc` and the manual's diagram all derive from those fields.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from winnow.stages.base.host import Host
from winnow.stages.base.job import Job
from winnow.stages.base.resources import Hardware, Resources
from winnow.store.files import fingerprint

Inputs = Mapping[str, Sequence["Artifact"]]


@dataclass(frozen=True, eq=False)
class Artifact:
    """A file or folder in the results folder, named by a fingerprint of everything that decides its content.

    A field that decides nothing, such as a text for its record, has `compare=False`.
    """

    host: Host = field(compare=False, repr=False)

    name: ClassVar[str]  # for a stage, that of its rule
    output: ClassVar[str]  # in the results folder. Under `{key}/`, it marks that folder as finished.
    version: ClassVar[int] = 1  # raise it when the same inputs would give something else
    tag: ClassVar[str] = ""  # what its fingerprint calls its kind, if not `name`
    is_result: ClassVar[bool] = True  # false for markers and shards, which have no checksums and are not kept

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Artifact) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    @property
    def label(self) -> str:
        """The readable start of its key."""
        raise NotImplementedError

    def decided_by(self) -> list[object]:
        """Return what its fingerprint covers: by default every field, whatever its value.

        A stage that overrides this must keep the order and the form, since users' results are found by them.
        """
        return [{name: _identity(value) for name, value in self._deciding_fields().items()}]

    def inputs(self) -> Inputs:
        """Return the artifacts among its fields, by the names that they have in its rule too."""
        return {name: found for name, value in self._deciding_fields().items() if (found := _artifacts_in(value))}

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

    @cached_property
    def key(self) -> str:
        """Its label and its fingerprint. That covers the keys upstream, so runs share what they can."""
        return self.host.renames.current(new_key(self.label, self.tag or self.name, self.version, *self.decided_by()))

    @cached_property
    def path(self) -> Path:
        return self.host.results / self.output.format(key=self.key)

    @property
    def location(self) -> Path:
        """Its folder if it has one to itself, and otherwise its file."""
        return self.path.parent if "{key}/" in self.output else self.path

    def exists(self) -> bool:
        return self.path.exists() and self.path not in self.host.outdated

    def remove_all_outputs(self) -> None:
        """Delete this kind's output for every key. It is for markers of which run a shared table describes."""
        for path in self.host.results.glob(self.output.format(key="*")):
            path.unlink()

    def _deciding_fields(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.compare}


@dataclass(frozen=True, eq=False)
class Stage(Artifact):
    """An artifact that a job makes. Each subclass has a Snakemake rule of the same name."""

    waits_for: Inputs = field(default_factory=dict, compare=False, repr=False, kw_only=True)  # beside or for its inputs

    reads_models: ClassVar[bool] = True  # so a change to a local model's files stops its job

    def make(self, job: Job) -> None:
        """Write the output."""
        raise NotImplementedError

    @property
    def title(self) -> str:
        """What its line in the run's output says, after the stage's name."""
        return self.label

    def prerequisites(self) -> Inputs:
        """Return every input of its rule."""
        return {**self.inputs(), **self.waits_for}

    def data_files(self) -> set[Path]:
        """Return the user's data files that its job reads, as they are listed now. A change to one stops the job."""
        return set()

    def side_outputs(self) -> Sequence[Artifact]:
        """Return what its job stores besides the output. Snakemake is not told, so it never deletes these."""
        return []

    def resources(self, hardware: Hardware) -> Resources:
        """Estimate what its job needs, beyond a Python process."""
        return Resources()

    def warnings(self, hardware: Hardware) -> list[str]:
        """Return what the user should know before the run starts."""
        return []

    def check_tools(self, has_conda: bool) -> None:
        """Raise if this host lacks a program that its job needs. `has_conda` says that rules get their environments."""

    @property
    def needs_llama_cpp(self) -> bool:
        return False


def new_key(label: str, tag: str, version: int, *parts: object) -> str:
    readable = re.sub(r"[^A-Za-z0-9_.+]+", "-", label).strip("-.")[:90] or tag
    return f"{readable}-{fingerprint(tag, version, *parts)}"


def keys(artifacts: Iterable[Artifact]) -> list[str]:
    return [artifact.key for artifact in artifacts]


def where_set(parts: Mapping[str, object]) -> list[object]:
    """Return the end of `decided_by` for parts that most runs lack, so that those runs' keys stay as they are."""
    present = {name: value for name, value in parts.items() if value}
    return [present] if present else []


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


def _artifacts_in(value: object) -> list[Artifact]:
    return [item for item in (value if isinstance(value, list | dict) else [value]) if isinstance(item, Artifact)]


def _identity(value: Any) -> object:
    """Return what a fingerprint takes of a field."""
    if isinstance(value, dict):
        return {_identity(key): _identity(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_identity, value))
    return value.key if isinstance(value, Artifact) else getattr(value, "identity", value)
