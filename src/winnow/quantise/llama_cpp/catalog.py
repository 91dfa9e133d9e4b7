"""List llama.cpp's file types, as `llama-quantize` names them. This module imports no torch."""

# From the most bits to the fewest. Its ternary and 1-bit types are left out: they suit only models trained for them.
TYPES = (
    *("BF16", "F16", "Q8_0", "Q6_K", "Q5_1", "Q5_K_M", "Q5_K_S", "Q5_0"),
    *("Q4_1", "Q4_K_M", "Q4_K_S", "Q4_0", "IQ4_NL", "MXFP4_MOE", "IQ4_XS"),
    *("Q3_K_L", "Q3_K_M", "IQ3_M", "IQ3_S", "Q3_K_S", "IQ3_XS", "IQ3_XXS"),
    *("Q2_K", "Q2_K_S", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"),
)
# `llama-quantize` refuses the first without an importance matrix, and makes no use of one for the second.
NEED_IMPORTANCE = frozenset(("IQ3_XS", "IQ3_XXS", "Q2_K_S", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"))
IGNORE_IMPORTANCE = frozenset(("BF16", "F16", "Q8_0", "MXFP4_MOE"))

_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
_FOR_A_BUDGET = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_K_S", "IQ4_XS", "Q3_K_M"),
    *("IQ3_S", "IQ3_XS", "IQ3_XXS", "Q2_K", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS"),
)


def canonical_type(name: str) -> str | None:
    """Return the entry of `TYPES` for a name or an alias in any letter case, or None if there is none."""
    name = _ALIASES.get(name.upper(), name.upper())
    return name if name in TYPES else None


def budget_types(quantisation: str | None = None) -> tuple[str, ...]:
    """Return the types that are worth trying for a size budget, best first. `quantisation` is the original's.

    MXFP4 experts are best copied as they are: any other type rounds them again.
    """
    return ("MXFP4_MOE",) if (quantisation or "").upper() == "MXFP4" else _FOR_A_BUDGET
