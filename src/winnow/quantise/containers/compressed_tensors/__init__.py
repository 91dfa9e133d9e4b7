"""The container that vLLM and transformers load quantised weights from.

`targets` names its tensors and says which runtime takes them, and `mixed` chooses their bits.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from winnow.errors import WinnowError, naming_model
from winnow.model.architecture.layout import Layout
from winnow.model.architecture.split import Split
from winnow.quantise.containers.base import Format, FormatSizes, Record, Sizing
from winnow.quantise.containers.safetensors import Safetensors

if TYPE_CHECKING:
    from winnow.model.checkpoint.tensor_map import TensorMap
    from winnow.quantise.containers.compressed_tensors.targets import CompressedTargets


class CompressedTensors(Safetensors):
    """Holds safetensors files with a codec for the experts and projections, which config.json describes."""

    name = "compressed-tensors"
    quantises = True

    def targets(self, stored: "TensorMap", format: Format, gpus: int | None = None) -> "CompressedTargets":
        from winnow.quantise.containers.compressed_tensors.targets import CompressedTargets

        return CompressedTargets(stored, format, gpus)

    def predict(self, formats: Sequence[Format], sizing: Sizing) -> dict[str, FormatSizes]:
        from winnow.quantise.containers.compressed_tensors.mixed import added_bytes

        stored, counts, found = sizing.stored, sizing.counts, {}
        for format in formats:
            try:
                with naming_model(sizing.model.name):
                    targets = self.targets(stored, format)
            except WinnowError as error:
                found[format.name] = FormatSizes(fault=str(error))
            else:
                sizes = {n: targets.predicted_bytes(n, sizing.keeps_mtp or n == counts[-1]) for n in counts}
                added = {n: added_bytes(targets, n).values() for n in counts if format.fills_budget}
                most = {n: sizes[n] + sum(parts) for n, parts in added.items()}
                sizes |= {n: sizes[n] + min(parts) for n, parts in added.items()}  # with less it would be `int4`
                found[format.name] = FormatSizes(size_bytes=sizes, most_bytes=most, runtimes=targets.runtimes)
        return found

    def _offered(self, record: Record) -> Sequence[str]:
        return record["quantisation"]["runtimes"]

    def _split(self, record: Record, layout: Layout) -> Split:
        written = record["quantisation"]  # 0.6.0 planned for one GPU, and did not say so
        return replace(layout.split, group_size=written["scheme"]["group_size"] or 1, planned=written.get("gpus", 1))
