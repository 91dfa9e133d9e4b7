"""A run with everything resolved. The submitting process writes it, and jobs only read it.

It holds no settings, so that a stage can reach only those that it declares. The `identity` of a part of a run is
what a fingerprint takes of it.
"""

from pathlib import Path

from pydantic import BaseModel

from winnow.data.sources.spec import Source
from winnow.evaluate.subjects import Subject, Variant
from winnow.model.resolved import Model, Original
from winnow.quantise.containers.base import Serving
from winnow.run.config.settings import Settings
from winnow.store.pins import HashedFile


class Devices(BaseModel, frozen=True):
    variable: str = ""  # of the environment, which lists the devices that a process sees
    ids: list[str] = []
    memory_bytes: int = 0  # of the smallest; 0 where it is not known


class Run(BaseModel, frozen=True):
    model: Original
    variants: list[Variant]
    budgets: dict[float, list[Variant]]  # the candidates, by the GB that their weights may take
    serving: Serving
    compared: dict[str, Model]  # by the name in `compare`
    scores_original: bool
    sources: list[Source]
    heldout: list[Source]  # empty with fidelity=false
    off_calibration: list[Source] = []
    benchmarks: dict[str, str]  # name -> its task file's name
    harness: dict[str, str]  # a name in lm_eval_tasks -> a digest of what defines it
    devices: Devices  # of the submitting host
    can_grade: bool
    notices: list[str]
    command: list[str] = []  # that started it
    hashed_files: dict[Path, HashedFile] = {}  # the user's files that fingerprints stand for

    @property
    def original(self) -> Subject:
        return Subject(method="baseline", name=self.model.name, model=self.model)

    def smaller(self, variant: Variant) -> Subject:
        return Subject(method=variant.method, name=self.model.name, model=self.model, variant=variant)

    @property
    def subjects(self) -> list[Subject]:
        """Every model of the run. The original comes first."""
        others = [Subject(method="compare", name=name, model=model) for name, model in self.compared.items()]
        return [self.original, *map(self.smaller, self.variants), *others]

    @property
    def scored_subjects(self) -> list[Subject]:
        return self.subjects[0 if self.scores_original else 1 :]


def results_folder(settings: Settings) -> Path:
    return Path(settings.results).expanduser()
