IGNORE_IMPORTANCE = frozenset(("BF16", "F16", "Q8_0", "MXFP4_MOE"))
