"""The stage that writes a GGUF file with Winnow's own types and rounding."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from winnow.data.chat.template_files import with_template
from winnow.engine.budget import stream_bytes
from winnow.quantise.formats import find_format
from winnow.quantise.llama_cpp.tools import find_converter
from winnow.quantise.memory import DISTIL_STEPS, distil_budget, quantise_needs
from winnow.stages.base.job import Job, open_weights
from winnow.stages.base.resources import Hardware, Resources, on_device, reading_minutes
from winnow.stages.gguf import GgufCheckpoint, Repairs
from winnow.stages.sample import Calibration
from winnow.stages.sensitivity import Sensitivity
from winnow.stages.write import RoundedCheckpoint

if TYPE_CHECKING:
    from winnow.engine.runner import LayerRunner
    from winnow.model.checkpoint.tensor_map import TensorMap
    from winnow.quantise.llama_cpp.outline import Outline
    from winnow.quantise.llama_cpp.rounding import Rounded

_ROUNDING_PASSES = 6  # forward passes that the rounding costs
_DISTIL_PASSES = 4
# Distillation reads the starts of sequences: a share of the rounding's tokens, or more where those are few.
_DISTIL_LENGTH, _DISTIL_SHARE, _LEAST_DISTIL_TOKENS = 512, 0.25, 12288


@dataclass(frozen=True, eq=False)
class RoundGguf(GgufCheckpoint, RoundedCheckpoint):
    """Chooses each tensor's type within a budget or a stock mix's bytes, rounds with feedback, and tunes the scales."""

    sensitivity: Sensitivity
    tokens: Calibration
    most_tokens: int  # of them, that it reads
    dtype: str
    tensor_types: list[tuple[str, str]]

    name = "round_gguf"
    version = 3
    resumes = True

    def recorded_settings(self) -> dict[str, Any]:
        pins = {"tensor_types": dict(self.tensor_types)} if self.tensor_types else {}
        budget = {"fit_gb": self.variant.predicted_bytes / 1e9, "runtime": "llama.cpp"}
        settings = {"quantiser": "winnow", "refit_tokens": self.most_tokens} | pins
        return settings | budget if self.variant.stored_as.fills_budget else settings

    def check_tools(self, has_conda: bool) -> None:
        super().check_tools(has_conda)
        find_converter(self.host.gguf_converter)

    def resources(self, hardware: Hardware) -> Resources:
        tokens, bits = min(self.most_tokens, self.tokens.most_tokens), 8 * self.stored_bytes() / self.layout.parameters
        sizes = {"kept": self.variant.experts, "tokens": tokens, "seq_len": self.tokens.seq_len}
        needs = quantise_needs(self.layout, hardware.machine, bits, True, against_original=False, **sizes)
        # The converter's process makes a layer's tensors from float32 copies, and they wait on disk.
        layer = self.layout.parts.largest_layer
        needs = replace(needs, host_bytes=needs.host_bytes + 4 * layer, disk_bytes=needs.disk_bytes + 2 * layer)
        distilled, length = _distilled_tokens(tokens), min(_DISTIL_LENGTH, self.tokens.seq_len)
        tuning = distil_budget(self.layout, hardware.machine, tokens=distilled // DISTIL_STEPS + length, seq_len=length)
        states = 2 * distilled * stream_bytes(self.layout, hardware.machine.itemsize)  # the original's, with padding
        needs = replace(
            needs,
            device_bytes=max(needs.device_bytes, tuning.needs.device_bytes),
            host_bytes=max(needs.host_bytes, tuning.needs.host_bytes + states),
        )
        passed = _ROUNDING_PASSES * tokens + _DISTIL_PASSES * distilled
        read_again = 2 * (DISTIL_STEPS + 1) * self.stored_bytes() + self.layout.size_bytes
        return on_device(hardware, needs, hardware.forward_minutes(self.layout, passed) + reading_minutes(read_again))

    def _write(self, job: Job, path: Path, repairs: Repairs) -> dict[str, object]:
        from winnow.prune.methods.calibration import split_sequences
        from winnow.quantise.llama_cpp.conversion import converting
        from winnow.quantise.llama_cpp.draft import file_type_keys
        from winnow.quantise.llama_cpp.outline import read_outline
        from winnow.quantise.llama_cpp.rounding import write_rounded

        runner = job.runner(weights := self._open_unquantised(job), self.dtype, self.tokens.seq_len)
        outline = read_outline(weights.map, self.host.gguf_converter, weights.folder)
        types, mix = self._types(weights.map, outline)
        parts = split_sequences(self.tokens.load(), self.most_tokens, self.tokens.seed)
        companions = with_template(weights.folder, self.original.chat_template, job.scratch)
        converted_path, title = job.scratch / "converted.gguf", f"round {self.title}"
        with converting(weights, companions, converted_path, path.stem, self.host.gguf_converter) as converted:
            metadata = repairs(converted.path) | file_type_keys(mix)
            rounded = write_rounded(runner, outline, converted, types, metadata, parts, path, job.saves(), title)
        tokens = sum(part.tokens.count for part in parts)
        distilled = self._distil(job, runner, outline, rounded, _distilled_tokens(tokens))
        return {"calibration_tokens": tokens, "types": types, "distilled": distilled}

    def _distil(
        self, job: Job, runner: "LayerRunner", outline: "Outline", rounded: "Rounded", tokens: int
    ) -> dict[str, Any] | None:
        from winnow.quantise.llama_cpp.scales import distil_scales
        from winnow.quantise.sensitivity import drawn_starts

        data = drawn_starts(self.tokens.load(), _DISTIL_LENGTH, tokens, 2 * tokens, self.tokens.seed)
        original = runner
        if self.checkpoint:
            original = job.runner(open_weights(self.original), runner.compute.dtype_name, _DISTIL_LENGTH)
        return distil_scales(runner, outline, rounded, original, data, job.saves(), f"distil {self.title}")

    def _types(self, stored: "TensorMap", outline: "Outline") -> tuple[dict[str, str], str]:
        """Return the tensors' new types, and the stock mix that the file's metadata names."""
        from winnow.quantise.llama_cpp.inputs import tensor_sensitivities
        from winnow.quantise.llama_cpp.sizes import header_bytes, stock_types, tensor_bytes
        from winnow.quantise.llama_cpp.tensor_types import TypeChoice, main_type, quantised_names

        format, experts = self.variant.stored_as, self.variant.experts
        stock = stock_types(outline, [experts], [format.stock_mix])[format.stock_mix][experts]
        measured = tensor_sensitivities(stored, outline, self.sensitivity.load())
        choice = TypeChoice(outline.tensors, quantised_names(stock), self.tensor_types, measured)
        if not format.fills_budget:
            return choice.within(tensor_bytes(outline, stock, experts)), format.name
        new_template = None if self.checkpoint else self.original.chat_template  # a checkpoint holds it already
        taken = self.variant.projector_bytes + header_bytes(outline, new_template)
        types = choice.within(self.variant.predicted_bytes - taken)
        return types, find_format(main_type(outline.tensors, types)).name


def _distilled_tokens(rounding_tokens: int) -> int:
    return min(rounding_tokens, max(_LEAST_DISTIL_TOKENS, int(_DISTIL_SHARE * rounding_tokens)))
