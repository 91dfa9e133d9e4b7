"""Choose the method of a run that names none."""

from winnow.model.architecture.layout import Layout
from winnow.prune.methods.catalog import BEST_METHOD, best_method
from winnow.run.config.settings import Settings, refit_data_fault


def with_method(settings: Settings, layout: Layout) -> tuple[Settings, list[str]]:
    """Return the settings with the best method that the model and the data allow, and a notice if that is another."""
    if "method" in settings.model_fields_set:
        return settings, []
    obstacles = {ability: layout.unable[ability] for ability in ("reroute", "refit") if ability in layout.unable}
    if fault := refit_data_fault(settings):
        obstacles.setdefault("refit", fault.removesuffix("."))
    method = best_method(obstacles)
    notice = f"The method is {method}, since {BEST_METHOD} can't be used here: {'; '.join(obstacles.values())}."
    is_noticed = obstacles and (any(settings.ratio) or settings.fit_gb)
    return settings.model_copy(update={"method": [method]}), [notice] if is_noticed else []
