"""List safetensors' names for its files and dtypes, and the sizes in which tensors are read. This imports no torch."""

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

TRANSFER_BYTES = 2**28  # from the host to a device, at most. A power of two, to which torch rounds pinned memory up.
DECODED_WEIGHTS = 2**25  # of quantised experts, at once on an accelerator

# By safetensors' name for a type: torch's, and its bytes.
DTYPES = {
    **{"F64": ("float64", 8), "F32": ("float32", 4), "BF16": ("bfloat16", 2), "F16": ("float16", 2)},
    **{"F8_E4M3": ("float8_e4m3fn", 1), "F8_E8M0": ("float8_e8m0fnu", 1), "U8": ("uint8", 1), "BOOL": ("bool", 1)},
    **{"I64": ("int64", 8), "I32": ("int32", 4), "I16": ("int16", 2), "I8": ("int8", 1), "U32": ("uint32", 4)},
}
