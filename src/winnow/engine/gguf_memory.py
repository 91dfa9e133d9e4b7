"""Keep the names that the stages call, until they take the budgets themselves."""

from winnow.engine.evaluate_memory import REQUESTS_IN_FLIGHT, gguf_fidelity_needs

__all__ = ["REQUESTS_IN_FLIGHT", "gguf_fidelity_needs"]
