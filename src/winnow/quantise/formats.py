"""List the formats that Winnow writes. Other modules ask a row, and never compare a name. It imports no torch."""

from dataclasses import replace
from functools import partial

from winnow.errors import WinnowError
from winnow.quantise.containers.base import Container, Format, Record
from winnow.quantise.containers.compressed_tensors import CompressedTensors
from winnow.quantise.containers.gguf import Gguf
from winnow.quantise.containers.mlx import Mlx
from winnow.quantise.containers.safetensors import Safetensors

SAFETENSORS, COMPRESSED_TENSORS, GGUF, MLX = Safetensors(), CompressedTensors(), Gguf(), Mlx()
SOURCE = Format("source", SAFETENSORS)

_fitted = partial(Format, container=COMPRESSED_TENSORS, reads_data=True, needs_data=True)  # by GPTQ
_stock = partial(Format, container=GGUF)  # a mix of ggml's codecs, as `llama-quantize` names and chooses it
_mix = partial(_stock, reads_data=True, is_allocatable=True)  # or Winnow's own mix, in as many bytes
AUTO = _mix("auto", needs_data=True, for_budget=False, fills_budget=True, has_any_size=True)
_INT4 = _fitted(
    "int4",
    codec="integers:INT4",
    bits=4.5,
    group_sizes=(128, 64, 32, 16),
    least_served_group=32,
    preset="W4A16",
    packing="pack-quantized",
)

_ROWS = (
    SOURCE,
    Format(
        "fp8",
        COMPRESSED_TENSORS,
        rounds_inputs=True,  # vLLM's experts take FP8 weights only with FP8 inputs, which it scales token by token
        codec="fp8:ChannelFP8",
        bits=8.1,
        group_sizes=(1,),
        preset="FP8_DYNAMIC",
        packing="float-quantized",
    ),
    _INT4,
    replace(_INT4, name="mixed", bits=8.5, fills_budget=True),  # with 8 bits in some layers
    _fitted(
        "nvfp4",
        codec="fp4:NVFP4",
        bits=4.5,
        group_sizes=(16,),
        has_global_scale=True,
        preset="NVFP4A16",
        packing="nvfp4-pack-quantized",
    ),
    _fitted("mlx", container=MLX, bits=9, fills_budget=True, has_any_size=True),
    AUTO,
    # From the most bits to the fewest. The ternary and 1-bit types suit only models that were trained for them.
    _stock("BF16", for_budget=False),
    _stock("F16", for_budget=False),
    _stock("Q8_0"),
    _mix("Q6_K"),
    _mix("Q5_1", for_budget=False),
    _mix("Q5_K_M", aliases=("Q5_K",)),
    _mix("Q5_K_S", for_budget=False),
    _mix("Q5_0", for_budget=False),
    _mix("Q4_1", for_budget=False),
    _mix("Q4_K_M", aliases=("Q4_K",)),
    _mix("Q4_K_S"),
    _mix("Q4_0", for_budget=False),
    _mix("IQ4_NL", for_budget=False),
    _stock("MXFP4_MOE", for_budget=False, copies="MXFP4"),
    _mix("IQ4_XS"),
    _mix("Q3_K_L", for_budget=False),
    _mix("Q3_K_M", aliases=("Q3_K",)),
    _mix("IQ3_M", for_budget=False),
    _mix("IQ3_S"),
    _mix("Q3_K_S", for_budget=False),
    _mix("IQ3_XS", needs_data=True),
    _mix("IQ3_XXS", needs_data=True),
    _mix("Q2_K"),
    _mix("Q2_K_S", needs_data=True, for_budget=False),
    _mix("IQ2_M", needs_data=True),
    _mix("IQ2_S", needs_data=True),
    _mix("IQ2_XS", needs_data=True),
    _mix("IQ2_XXS", needs_data=True),
    _stock("IQ1_M", reads_data=True, needs_data=True, for_budget=False),
    _stock("IQ1_S", reads_data=True, needs_data=True, for_budget=False),
)
FORMATS = {format.name: format for format in _ROWS}


def find_format(name: str, container: Container | None = None) -> Format:
    """Return the row for a name or an alias in any letter case, among all rows or a container's."""
    rows = [format for format in _ROWS if container in (None, format.container)]
    for format in rows:
        if name.upper() in (format.name.upper(), *format.aliases):
            return format
    kind = f"{container.name} format" if container else "format"
    raise WinnowError(f"format={name} is no {kind}. Choose from {', '.join(format.name for format in rows)}.")


def budget_formats(runtime: str, quantiser: str, quantisation: str | None = None) -> list[str]:
    """Return the formats that `fit_gb` tries for a runtime, best first. `quantisation` is the original's."""
    if runtime == "transformers":  # it decodes the others as it loads, so none takes less memory there
        return [SOURCE.name]
    loaded = [format for format in _ROWS if runtime in format.container.runtimes]
    filling = [AUTO] if AUTO in loaded and quantiser == "winnow" else []
    exact = [format for format in loaded if quantisation and format.copies == quantisation]
    return [format.name for format in filling + exact or (format for format in loaded if format.for_budget)]


def container_of(record: Record) -> Container:
    """Return the container of the checkpoint that has this winnow.json."""
    return FORMATS[record["settings"]["format"]].container if "quantisation" in record else SAFETENSORS
