"""Keep the names that the stages call, until they take the budgets themselves."""

from winnow.engine.budget import Machine, Needs
from winnow.engine.gptq_memory import importance_budget
from winnow.model.architecture.layout import Layout


def importance_needs(layout: Layout, machine: Machine, **sizes: int) -> Needs:
    return importance_budget(layout, machine, **sizes).needs
