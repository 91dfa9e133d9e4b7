"""Read a checkpoint's tensors lazily by name, and dequantise them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from winnow.architecture.derive import Architecture
from winnow.architecture.expert_weights import ExpertWeights
from winnow.architecture.layout import Layout
from winnow.architecture.stock import head_path
from winnow.errors import WinnowError, naming_model
from winnow.formats.damage import check_shard_end, check_tensor
from winnow.formats.expert_entries import check_entries, read_settings_files
from winnow.formats.fp8 import FP8
from winnow.formats.headers import CONFIG, read_headers, read_json
from winnow.formats.inspection import read_layout
from winnow.formats.shard_reader import map_tensor
from winnow.formats.stored_experts import expert_number, renumbered
from winnow.formats.tensor_map import TensorMap
from winnow.tensors.names import DTYPES

_CPU = torch.device("cpu")


class Weights:
    """Reads a checkpoint's tensors as they are needed, and refuses each that is damaged when it is first read."""

    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        self.folder = folder
        self.config = read_json(folder / CONFIG)
        self.headers = read_headers(folder)
        with naming_model(folder):
            self.architecture = Architecture(self.config, folder if trust_remote_code else None).for_tensors(
                self.headers
            )
            self.map = TensorMap(self.architecture, self.headers)
        for shard in sorted({header.shard for header in self.headers.values()}):
            check_shard_end(folder / shard)
        self._checked: set[str] = set()

    @cached_property
    def layout(self) -> Layout:
        with naming_model(self.folder):
            for name, settings in read_settings_files(self.folder).items():
                check_entries(settings, name, self.architecture.experts)
            return read_layout(self.map)

    def stored(self, name: str) -> Tensor:
        """Return a tensor as it is in its shard. It maps the file, so it takes memory only while it is in use."""
        shard = self.folder / self.headers[name].shard
        tensor = map_tensor(shard, name)
        if name not in self._checked:
            check_tensor(shard, name, tensor)
            self._checked.add(name)
        return tensor

    def check_head(self) -> None:
        """Refuse a damaged head now. Observation never reads it, so it would otherwise show hours later."""
        head = f"{head_path(self.architecture.model)}."
        for name in self.map.source_names(lambda target: target.startswith(head)):
            for part in self.map.tensors[name].stored:
                self.stored(part)

    def read(
        self,
        name: str,
        device: torch.device = _CPU,
        dtype: torch.dtype | None = None,
        cut: Callable[[Tensor], Tensor] = lambda whole: whole,
    ) -> Tensor:
        """Return a tensor, by default in its stored type, or in float32 if it is quantised.

        `cut` picks experts before they are decoded.
        """
        packed = self.map.tensors[name]
        for bias in (part for part in packed.attached if part.endswith(".bias")):
            if self.stored(bias).any():
                raise WinnowError(f"{bias} in {self.folder} is not zero, but config.json gives that module no bias.")
        parts = [(self.stored(p) if p in packed.shared else cut(self.stored(p))).to(device) for p in packed.parts]
        if packed.format is None:
            return parts[0].to(dtype)
        if len(packed.shape) == 2:
            return packed.format.decode(*parts).to(dtype)
        decoded = torch.empty(len(parts[0]), *packed.shape[1:], dtype=dtype, device=device)
        for expert, matrix in enumerate(decoded):
            matrix_parts = (t if p in packed.shared else t[expert] for p, t in zip(packed.parts, parts, strict=True))
            matrix.copy_(packed.format.decode(*matrix_parts))
        return decoded

    def encoded(self, name: str, values: Tensor) -> list[Tensor]:
        """Return the parts that would hold `values` in the format of the tensor `name`."""
        packed = self.map.tensors[name]
        dtype = self.stored_dtype(packed.parts[-1])
        if packed.format is None:
            return [values.to(dtype)]
        if not isinstance(packed.format, FP8):
            raise WinnowError(f"{name} is in {packed.format.name}, which Winnow can't write. Only prune this model.")
        if values.ndim == 2:
            return list(packed.format.encode(values, dtype))
        return [torch.stack(parts) for parts in zip(*(packed.format.encode(m, dtype) for m in values), strict=True)]

    def rounded(self, layer: int, role: str, values: Tensor) -> Tensor:
        """Return one of `ExpertWeights`, as it would be read back after it was written."""
        loaded = self.architecture.loaded_form(role, values).clone()
        for name, view in self.map.experts[layer][role].views(loaded).items():
            quantised = self.map.tensors[name].format
            for matrix in view if quantised and view.ndim == 3 else [view]:
                parts = self.encoded(name, matrix)
                matrix.copy_(quantised.decode(*parts) if quantised else parts[0])
        return self.architecture.common_form(role, loaded)

    def loaded(
        self,
        layer: int,
        role: str,
        device: torch.device = _CPU,
        dtype: torch.dtype | None = None,
        only: Sequence[int] | None = None,
    ) -> Tensor:
        """Return a tensor with an expert axis, in the class's form, with all its experts or `only` some."""
        stored = self.map.experts[layer][role]

        def part(name: str, dtype: torch.dtype | None) -> Tensor:
            if only is None:
                return self.read(name, device, dtype)
            if stored.is_separate:
                return self.read(renumbered(name, only[expert_number(name)]), device, dtype)
            return self.read(name, device, dtype, lambda whole: whole.index_select(stored.axis, torch.tensor(only)))

        first = stored.names[0]
        if not stored.operations:
            return part(first, dtype)
        default_dtype = torch.float32 if self.map.tensors[first].format else self.stored_dtype(first)
        shape = stored.tensor.shape if only is None else stored.tensor.meta(len(only)).shape
        loaded = torch.empty(shape, dtype=dtype or default_dtype, device=device)
        for name, view in stored.views(loaded).items():
            view.copy_(part(name, loaded.dtype))
        return loaded

    def experts(self, layer: int, only: Sequence[int] | None = None) -> ExpertWeights:
        return {
            role: self.architecture.common_form(role, self.loaded(layer, role, only=only))
            for role in self.map.experts[layer]
        }

    def hash_table(self, layer: int) -> Tensor:
        """Return the experts of each token id in a hash-routed layer: [vocabulary, K]."""
        table = self.stored(name := self.map.hash_table_name(layer))
        if table.min() < 0 or table.max() >= self.architecture.experts:
            raise WinnowError(
                f"{name} in {self.folder} names experts from {int(table.min())} to {int(table.max())}, and the model "
                f"has {self.architecture.experts}. Check that config.json belongs to these weights."
            )
        return table

    def others(self, wanted: Callable[[str], bool]) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors without an expert axis, by their names in the stock model."""
        return self.map.convert(wanted, self.read)

    def dequantised(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return all that the model runs on, as a state dict for `from_pretrained`. Decoded tensors are in `dtype`."""
        state, left_out = {}, set(self.map.mtp_names)
        for layer in self.architecture.moe_layers if self.map.adds_converters else ():
            for role, stored in self.map.experts[layer].items():
                if stored.is_separate:
                    target = f"{self.architecture.stack}.{layer}.{stored.tensor.name}"
                    state[target] = self.loaded(layer, role, dtype=dtype)
                    left_out.update(stored.views(stored.tensor.meta(self.architecture.experts)))
        wanted = ((name, packed) for name, packed in self.map.tensors.items() if name not in left_out)
        return state | {name: self.read(name, dtype=dtype if packed.format else None) for name, packed in wanted}

    def stored_dtype(self, name: str) -> torch.dtype:
        return getattr(torch, DTYPES[self.headers[name].dtype][0])
