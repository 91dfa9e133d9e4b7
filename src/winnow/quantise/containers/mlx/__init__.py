"""The container that mlx-lm loads, on Macs. `targets` names its tensors and chooses their bits."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from winnow.errors import WinnowError, naming_model
from winnow.model.architecture.layout import Layout
from winnow.quantise.containers.base import Container, Format, FormatSizes, Record, Serving, Sizing

if TYPE_CHECKING:
    from winnow.model.checkpoint.tensor_map import TensorMap
    from winnow.quantise.containers.mlx.targets import MlxTargets


class Mlx(Container):
    """Holds safetensors files with a layer's experts in stacks, and each matrix's bits in config.json."""

    name = "MLX"
    runtimes = ("mlx",)
    # In other families, mlx-lm's own checkpoints have more tensors changed than the experts.
    readable = ("glm4_moe", "granitemoe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe")

    def targets(self, stored: "TensorMap", format: Format, gpus: int | None = None) -> "MlxTargets":
        from winnow.quantise.containers.mlx.targets import MlxTargets

        return MlxTargets(stored, format)

    def predict(self, formats: Sequence[Format], sizing: Sizing) -> dict[str, FormatSizes]:
        (format,), stored = formats, sizing.stored
        try:
            with naming_model(sizing.model.name):
                targets = self.targets(stored, format)
        except WinnowError as error:
            return {format.name: FormatSizes(fault=str(error))}
        ranges = {count: targets.size_range(count) for count in sizing.counts}
        least, most = ({count: sizes[end] for count, sizes in ranges.items()} for end in (0, 1))
        return {format.name: FormatSizes(size_bytes=least, most_bytes=most, runtimes=targets.runtimes)}

    def serving_commands(self, folder: Path, record: Record, layout: Layout | None, serving: Serving) -> dict[str, str]:
        return {"mlx": shlex.join(["mlx_lm.server", "--model", str(folder)])}

    def library(self, record: Record) -> str:
        return "mlx"
