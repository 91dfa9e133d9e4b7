"""Draw each of the report's figures once. Many tests report on the same tiny run, and drawing is half of their time."""

import pickle
from functools import wraps

from winnow.report import figures

_drawn = {}


def install():
    figures.against_size = _once(figures.against_size, _plotted)
    figures.expert_usage = _once(figures.expert_usage, lambda *arguments: pickle.dumps(arguments))


def forget():
    """Have the next report drawn anew, as a test must that compares two pages."""
    _drawn.clear()


def _plotted(model_results, panels, unit=""):
    """Return all that `against_size` shows. The models' folders are no part of it."""
    models = [(item.subject.label, item.subject.method, item.subject.variant, item.size_gb) for item in model_results]
    return repr((models, {title: list(map(measure, model_results)) for title, measure in panels.items()}, unit))


def _once(draw, key_of):
    @wraps(draw)
    def remembered(*arguments):
        if (key := key_of(*arguments)) not in _drawn:
            _drawn[key] = draw(*arguments)
        return _drawn[key]

    return remembered
