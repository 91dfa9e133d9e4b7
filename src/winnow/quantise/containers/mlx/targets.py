"""Name an MLX checkpoint's tensors, and choose each matrix's bits and group size within a budget."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from winnow.model.architecture.config import Config, without_mtp
from winnow.model.architecture.stock import head_path
from winnow.model.checkpoint.inspection import default_mtp_key
from winnow.model.checkpoint.stored_experts import MLX_STACKS
from winnow.model.checkpoint.tensor_map import TensorMap
from winnow.model.codecs.mlx import BITS, GROUP_SIZES, Affine
from winnow.quantise.allocate import EMBEDDINGS, HEAD, Option, allocate, expert_matrix
from winnow.quantise.containers.base import Format
from winnow.quantise.containers.mlx.families import add_published_keys, family_fault
from winnow.quantise.containers.targets import Targets
from winnow.quantise.matrix import EXPERT_ROLES, Matrix

# The codec's mean squared error on normal weights, as a share of their variance: by bits, for each of `GROUP_SIZES`.
ERRORS = {
    2: (0.0892, 0.105, 0.115),
    3: (0.0211, 0.0272, 0.0324),
    4: (0.00495, 0.00667, 0.00833),
    5: (0.0012, 0.00163, 0.00207),
    6: (0.0003, 0.000407, 0.000516),
    8: (2.18e-05, 2.79e-05, 3.41e-05),
}

_PROJECTION = re.compile(r".*\.(([qkvo]|q_[ab]|gate|up|down|out)_proj|kv_a_proj_with_mqa|in_proj_(qkv|z))\.weight")
_HEADER_BYTES = 24  # by which a module's entries may grow, with larger shapes and offsets


class MlxTargets(Targets):
    """Has every matrix at its smallest until the budget is spent. What mlx-lm would not run is left out."""

    def __init__(self, stored: TensorMap, format: Format) -> None:
        super().__init__(stored, format)
        architecture = stored.architecture
        if fault := family_fault(architecture):
            self._refuse(fault, "Set runtime=llama.cpp")
        self._sensitive_as: dict[str, list[str]] = {}  # each matrix's names among the sensitivities, by first module
        self.matrices = {layer: list(self._routed(layer)) for layer in architecture.moe_layers}
        for layer, matrix in self._dense():
            self.matrices.setdefault(layer, []).append(matrix)
        copies = stored.source_names(architecture.model.all_tied_weights_keys.__contains__)
        unread = {*stored.mtp_names, *copies, *stored.source_names(architecture.is_in_tower)}
        self.plain = {plain.source: plain for plain in self._untaken() if plain.source not in unread}
        self.runtimes = list(format.container.runtimes)

    def size_range(self, experts: int) -> tuple[int, int]:
        """Return the least and the most bytes that a budget can be spent in."""
        least, most = (
            sum(end(option.size_bytes for option in self._options(matrix, experts)) for matrix in self._all())
            for end in (min, max)
        )
        return (smallest := self._smallest_bytes(experts)), smallest + most - least

    def spend(self, budget: int, sensitivities: Mapping[str, float]) -> None:
        experts, options = self.stored.architecture.experts, {}
        for matrix in self._all():
            sensitivity = sum(sensitivities[name] for name in self._sensitive_as[matrix.modules[0]])
            options[matrix.modules[0]] = [o._replace(loss=sensitivity * o.loss) for o in self._options(matrix, experts)]
        least = sum(min(option.size_bytes for option in some) for some in options.values())
        chosen = allocate(options, budget - self._smallest_bytes(experts) + least)
        for matrices in self.matrices.values():
            for place, matrix in enumerate(matrices):
                group_size, bits = map(int, chosen[matrix.modules[0]].name.split())
                matrices[place] = replace(matrix, codec=Affine(self.dtype, group_size, bits))

    def config(self) -> Config:
        config = without_mtp(self._unquantised_config(), default_mtp_key(self.stored))
        add_published_keys(config, self.stored.architecture)
        return config | {"quantization": {"group_size": 64, "bits": 4, "mode": "affine"} | self._schemes()}

    def record(self) -> dict[str, Any]:
        types = {name: "{bits} bits by {group_size}".format(**scheme) for name, scheme in self._schemes().items()}
        return {"types": types, "lacks_towers": bool(self.stored.architecture.towers)}

    def _all(self) -> Iterator[Matrix]:
        return (matrix for matrices in self.matrices.values() for matrix in matrices)

    def _schemes(self) -> dict[str, dict[str, int]]:
        return {
            module: {"group_size": matrix.codec.group_size, "bits": matrix.codec.bits}
            for matrix in self._all()
            for module in matrix.modules
            if isinstance(matrix.codec, Affine)
        }

    def _smallest_bytes(self, experts: int) -> int:
        return self.predicted_bytes(experts) + _HEADER_BYTES * sum(len(matrix.modules) for matrix in self._all())

    def _options(self, matrix: Matrix, experts: int) -> list[Option]:
        weights = math.prod(matrix.shape) * len(matrix.modules) * (experts if matrix.is_routed else 1)
        return [
            Option(f"{size} {bits}", weights * bits // 8 + 2 * self.dtype.itemsize * weights // size, error)
            for bits in BITS
            for size, error in zip(GROUP_SIZES, ERRORS[bits], strict=True)
            if matrix.shape[1] % size == 0
        ]

    def _smallest(self, source: str, path: str, modules: tuple[str, ...], shape: tuple[int, int]) -> Matrix:
        if not (sizes := [size for size in GROUP_SIZES if shape[1] % size == 0]):
            self._refuse(
                f"has rows of {shape[1]} weights in {modules[0]}, and groups of {GROUP_SIZES[0]} must divide them"
            )
        return Matrix(source, path, modules, shape, 1.0, Affine(self.dtype, max(sizes), min(BITS)), is_whole=True)

    def _routed(self, layer: int) -> Iterator[Matrix]:
        architecture = self.stored.architecture
        for role in EXPERT_ROLES:
            stored = self.stored.experts[layer][role]
            start = re.split(r"\.(experts|(in|out)put_linear)\.", stored.names[0])[0]
            modules = tuple(f"{start}.{stack}" for stack in MLX_STACKS[role])
            rows, columns = architecture.common_form(role, stored.tensor.meta(1)).shape[1:]
            self._sensitive_as[modules[0]] = [expert_matrix(layer, part) for part in role.split("_")]
            yield self._smallest(role, stored.tensor.name, modules, (rows // len(modules), columns))

    def _dense(self) -> Iterator[tuple[int, Matrix]]:
        """Yield the projections with their layers, and the embeddings and the head with a layer beyond the last."""
        stored, model, stack = self.stored, self.stored.architecture.model, self.stored.architecture.stack
        head, embeddings = model.get_submodule(head_path(model)), model.get_input_embeddings()
        outer = {embeddings: [EMBEDDINGS, HEAD]} if head.weight is embeddings.weight else {}
        outer = outer or {embeddings: [EMBEDDINGS], head: [HEAD]}
        for path, module in model.named_modules():
            place = re.fullmatch(rf"{re.escape(stack)}\.(\d+)\.(.+)", target := f"{path}.weight")
            if module in outer or (place and type(module) is nn.Linear and _PROJECTION.fullmatch(target)):
                (source,) = stored.source_names(target.__eq__)
                name, (rows, columns) = source.removesuffix(".weight"), stored.tensors[source].shape
                self._sensitive_as[name] = outer.get(module, [path])
                layer, within = (int(place[1]), place[2]) if place else (stored.architecture.depth, target)
                if columns % GROUP_SIZES[0] == 0:
                    yield layer, self._smallest(source, within, (name,), (rows, columns))
