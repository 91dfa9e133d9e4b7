"""The container that llama.cpp loads. `quantise.llama_cpp` drives the programs that assemble it."""

import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from winnow.errors import naming_model
from winnow.model.architecture.layout import Layout
from winnow.quantise.containers.base import Container, Format, FormatSizes, Record, Sizing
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
        from winnow.quantise.llama_cpp.sizes import predicted_sizes

        model, names = sizing.model, [format.name for format in formats]
        predicted = partial(
            predicted_sizes,
            sizing.stored,
            file_types=names,
            gguf_converter=sizing.gguf_converter,
            companions=model.folder(),
        )
        with naming_model(model.name):
            smaller = predicted(sizing.counts, keeps_mtp=sizing.keeps_mtp)
            whole = smaller if sizing.keeps_mtp else predicted(sizing.counts[-1:])
        template_bytes = len((model.chat_template or "").encode())
        return {
            name: FormatSizes(
                size_bytes={count: size + template_bytes for count, size in (smaller[name] | whole[name]).items()},
                runtimes=list(self.runtimes),
            )
            for name in names
        }

    def serving_commands(
        self, folder: Path, record: Record, layout: Layout | None, gpu_bytes: float = 0
    ) -> dict[str, str]:
        path = folder / record["quantisation"]["file"]
        return {"llama.cpp": shlex.join(["llama-server", "--jinja", "--model", str(path)])}

    def library(self, record: Record) -> str:
        return "gguf"
