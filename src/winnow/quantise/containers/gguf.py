"""The container that llama.cpp loads. `quantise.llama_cpp` drives the programs that assemble it."""

import shlex
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, product
from pathlib import Path

from winnow.errors import WinnowError, naming_model
from winnow.model.architecture.layout import Layout
from winnow.quantise.containers.base import USUAL_CONTEXT, Container, Format, FormatSizes, Record, Serving, Sizing
from winnow.quantise.llama_cpp.tools import find_converter, find_program


class Gguf(Container):
    """Holds a model and its tokenizer in one file."""

    name = "llama.cpp"
    runtimes = ("llama.cpp",)
    in_engine = False
    programs = ("llama-quantize", "llama-server")
    note = "Figures for GGUF files come from llama-server, and include its rounding of activations."

    def check_tools(self, gguf_converter: str | None) -> None:
        for program in self.programs:
            find_program(program)
        find_converter(gguf_converter)

    def predict(self, formats: Sequence[Format], sizing: Sizing) -> dict[str, FormatSizes]:
        """The model's tokenizer must be in its folder."""
        with naming_model(sizing.model.name):
            smaller = _sizes(formats, sizing, sizing.counts, sizing.keeps_mtp)
            whole = smaller if sizing.keeps_mtp else _sizes(formats, sizing, sizing.counts[-1:], keeps_mtp=True)
        projector, fault = _projector(sizing)
        return {
            name: FormatSizes(
                size_bytes={n: size + projector for n, size in (sizes.size_bytes | whole[name].size_bytes).items()},
                most_bytes={n: size + projector for n, size in (sizes.most_bytes | whole[name].most_bytes).items()},
                projector_bytes=projector,
                projector_fault=fault,
                runtimes=list(self.runtimes),
                refusals=sizes.refusals | whole[name].refusals,
            )
            for name, sizes in smaller.items()
        }

    def placed(self, serving: Serving, folder: Path, record: Record) -> Serving:
        from winnow.quantise.llama_cpp.files import open_gguf

        path = folder / record["quantisation"]["file"]  # an mmproj file stays on the host
        if not serving.gpu_room or (excess := path.stat().st_size - serving.gpu_room) <= 0:
            return serving
        moved = Counter[int]()
        for tensor in open_gguf(path).tensors:
            if tensor.name.endswith("_exps.weight"):
                moved[int(tensor.name.split(".")[1])] += int(tensor.n_bytes)
        totals = accumulate(moved[layer] for layer in range(max(moved) + 1))
        return serving.model_copy(update={"host_layers": 1 + sum(total < excess for total in totals)})

    def serving_commands(self, folder: Path, record: Record, layout: Layout | None, serving: Serving) -> dict[str, str]:
        words = ["llama-server", "--jinja", "--ctx-size", str(serving.context or USUAL_CONTEXT), "--parallel", "1"]
        if serving.gpu_room is not None:
            words += ["--n-gpu-layers", "all"] if serving.gpu_room else ["--device", "none"]
        words += ["--n-cpu-moe", str(serving.host_layers)] if serving.host_layers else []
        # Or it would keep gigabytes of earlier prompts, and the file beside the weights that it rearranges.
        words += ["--cache-ram", "0", "--ctx-checkpoints", "0", "--no-mmap"] if serving.limits_host else []
        if projector := record["quantisation"].get("mmproj"):
            words += ["--mmproj", str(folder / projector)]
            words += ["--no-mmproj-offload"] if serving.gpu_room else []  # no room is left for its buffers
        return {"llama.cpp": shlex.join([*words, "--model", str(folder / record["quantisation"]["file"])])}

    def library(self, record: Record) -> str:
        return "gguf"


def _projector(sizing: Sizing) -> tuple[int, str | None]:
    """Return the size of the model's mmproj file, or why it can't have one. Its text is of use without."""
    from winnow.quantise.llama_cpp.outline import projector_bytes

    stored, folder = sizing.stored, sizing.model.folder()
    if not stored.source_names(stored.architecture.is_in_tower):
        return 0, None
    if not any((folder / name).is_file() for name in ("preprocessor_config.json", "processor_config.json")):
        return 0, "the model has no preprocessor_config.json"
    try:
        return projector_bytes(stored, sizing.gguf_converter, folder), None
    except WinnowError as error:
        return 0, f"llama.cpp's converter can't write its mmproj file ({str(error).splitlines()[-1].strip()})"


def _sizes(formats: Sequence[Format], sizing: Sizing, counts: list[int], keeps_mtp: bool) -> dict[str, FormatSizes]:
    """Return the formats' sizes. A stock mix's is that of llama-quantize's file, which Winnow's does not exceed."""
    from winnow.quantise.llama_cpp.outline import read_outline
    from winnow.quantise.llama_cpp.sizes import header_bytes, stock_types, tensor_bytes
    from winnow.quantise.llama_cpp.tensor_types import TypeChoice, quantised_names

    outline = read_outline(sizing.stored, sizing.gguf_converter, sizing.model.folder(), keeps_mtp)
    stock = stock_types(outline, counts, {format.stock_mix for format in formats})
    header, found = header_bytes(outline, sizing.model.chat_template), {row.name: FormatSizes() for row in formats}

    @lru_cache(4)  # nearly all formats quantise the same tensors
    def choice_among(count: int, quantised: frozenset[str]) -> TypeChoice:
        return TypeChoice([tensor.with_experts(count) for tensor in outline.tensors], quantised, sizing.tensor_types)

    for count, format in product(counts, formats):
        sizes, types = found[format.name], stock[format.stock_mix][count]
        sizes.size_bytes[count] = header + (stock_bytes := tensor_bytes(outline, types, count))
        if format.is_allocated(sizing.quantiser):
            choice = choice_among(count, quantised_names(types))
            if format.fills_budget:
                sizes.size_bytes[count] = header + choice.least_bytes
                sizes.most_bytes[count] = header + choice.most_bytes
            elif refusal := choice.refusal(stock_bytes):
                sizes.refusals[count] = f"format={format.name}: {refusal}"
    return found
