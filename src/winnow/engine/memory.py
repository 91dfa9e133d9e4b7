"""Keep the names that the stages call, until they take the budgets themselves."""

from winnow.engine.budget import Machine, Needs
from winnow.engine.evaluate_memory import cache_bytes, fidelity_budget, generation_needs
from winnow.engine.prune_memory import observation_budget, planning_needs, refit_budget, writing_needs
from winnow.model.architecture.layout import Layout

__all__ = ["Machine", "Needs", "cache_bytes", "generation_needs", "planning_needs", "writing_needs"]


def observation_needs(layout: Layout, machine: Machine, **sizes: int) -> Needs:
    return observation_budget(layout, machine, **sizes).needs


def refit_needs(layout: Layout, machine: Machine, **sizes: int) -> Needs:
    return refit_budget(layout, machine, **sizes).needs


def fidelity_needs(layout: Layout, machine: Machine, **sizes: int) -> Needs:
    return fidelity_budget(layout, machine, **sizes).needs
