"""Find the stages in this package, and build a run's pipeline from them."""

import importlib
import inspect
import pkgutil
from functools import cache

from winnow import stages
from winnow.run.config.settings import Settings
from winnow.run.resolve.run import Run
from winnow.stages.format_1 import RECIPES
from winnow.stages.pipeline.artifact import Artifact
from winnow.stages.pipeline.graph import Pipeline


@cache
def artifact_kinds() -> list[type[Artifact]]:
    """Return every kind of artifact. A base class has no `name`."""
    names = (module.name for module in pkgutil.iter_modules(stages.__path__, f"{stages.__name__}."))
    members = (member for name in names for member in vars(importlib.import_module(name)).values())
    found = (member for member in members if inspect.isclass(member) and issubclass(member, Artifact))
    return list(dict.fromkeys(kind for kind in found if "name" in vars(kind)))


def build_pipeline(settings: Settings, run: Run) -> Pipeline:
    return Pipeline(settings, run, artifact_kinds(), RECIPES)
