"""Keep the names that the stages call, until they take the budgets themselves."""

from typing import Any

from winnow.engine import gptq_memory
from winnow.engine.budget import Machine, Needs
from winnow.model.architecture.layout import Layout


def quantise_needs(layout: Layout, machine: Machine, *, format: str, **sizes: Any) -> Needs:
    bits, reads_data = (8.1, False) if format == "fp8" else (4.5, True)
    return gptq_memory.quantise_needs(layout, machine, bits=bits, reads_data=reads_data, **sizes)
