"""The container that vLLM and transformers load quantised weights from.

`targets` names its tensors, adds them up and says which runtime takes them, and `write` assembles them.
"""

from collections.abc import Sequence
from dataclasses import replace

from winnow.errors import WinnowError, naming_model
from winnow.model.architecture.layout import Layout
from winnow.model.architecture.split import Split
from winnow.quantise.containers.base import Format, FormatSizes, Record, Sizing
from winnow.quantise.containers.safetensors import Safetensors


class CompressedTensors(Safetensors):
    """Holds safetensors files with a codec for the experts and projections, which config.json describes."""

    name = "compressed-tensors"
    quantises = True

    def predict(self, formats: Sequence[Format], sizing: Sizing) -> dict[str, FormatSizes]:
        from winnow.quantise.containers.compressed_tensors.targets import Targets, predicted_bytes

        stored, counts, found = sizing.stored, sizing.counts, {}
        for format in formats:
            try:
                with naming_model(sizing.model.name):
                    targets = Targets(stored, format.name)
            except WinnowError as error:
                found[format.name] = FormatSizes(fault=str(error))
            else:
                sizes = {n: predicted_bytes(targets, n, sizing.keeps_mtp or n == counts[-1]) for n in counts}
                found[format.name] = FormatSizes(size_bytes=sizes, runtimes=targets.runtimes)
        return found

    def _offered(self, record: Record) -> Sequence[str]:
        return record["quantisation"]["runtimes"]

    def _split(self, record: Record, layout: Layout) -> Split:
        written = record["quantisation"]  # 0.6.0 planned for one GPU, and did not say so
        return replace(layout.split, group_size=written["scheme"]["group_size"] or 1, planned=written.get("gpus", 1))
