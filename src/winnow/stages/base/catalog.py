"""Find every kind of artifact that the stages' modules define."""

import importlib
import inspect
import pkgutil
from functools import cache

from winnow import stages
from winnow.stages.base.stage import Artifact


@cache
def artifact_kinds() -> dict[str, type[Artifact]]:
    """Return every kind by its name. A base class has none."""
    names = (module.name for module in pkgutil.iter_modules(stages.__path__, f"{stages.__name__}."))
    members = (member for name in names for member in vars(importlib.import_module(name)).values())
    found = (member for member in members if inspect.isclass(member) and issubclass(member, Artifact))
    return {kind.name: kind for kind in found if "name" in vars(kind)}
