"""Read a checkpoint's tensors lazily by name, and dequantise them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from winnow.errors import WinnowError, naming_model
from winnow.model.architecture.derive import architecture_of
from winnow.model.architecture.expert_weights import ExpertWeights
from winnow.model.architecture.layout import Layout
from winnow.model.architecture.stock import head_path
from winnow.model.checkpoint.damage import check_shard_end, check_tensor
from winnow.model.checkpoint.expert_entries import check_entries, read_settings_files
from winnow.model.checkpoint.headers import CONFIG, Header, read_headers, read_json
from winnow.model.checkpoint.inspection import read_layout
from winnow.model.checkpoint.stored_experts import renumbered
from winnow.model.checkpoint.tensor_map import TensorMap
from winnow.model.codecs.fp8 import FP8
from winnow.model.codecs.mlx import Affine
from winnow.model.tensors.files import map_tensor
from winnow.model.tensors.names import DECODED_WEIGHTS, DTYPES, TRANSFER_BYTES
from winnow.model.tensors.transfer import in_parallel, stack_on, to_device

_CPU = torch.device("cpu")


class StoredMatrix(NamedTuple):
    """Names a tensor, or one expert's place in it."""

    name: str
    place: int | None = None
    axis: int = 0


class Weights:
    """Reads a checkpoint's tensors as they are needed, and refuses each that is damaged when it is first read."""

    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        self.folder, self.trusts_code = folder, trust_remote_code
        self.config = read_json(folder / CONFIG)
        self.headers = self._read_headers()
        with naming_model(folder):
            self.architecture = architecture_of(self.config, folder if trust_remote_code else None).for_tensors(
                self.headers
            )
            self.map = TensorMap(self.architecture, self.headers)
        self._check_shards()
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

    def read(self, name: str, device: torch.device = _CPU, dtype: torch.dtype | None = None) -> Tensor:
        """Return a tensor, by default in its stored type, or in float32 if it is quantised."""
        packed = self.map.tensors[name]
        if packed.codec and len(packed.shape) > 2:
            stack = torch.empty(packed.shape, dtype=dtype or torch.float32, device=device)
            self._fill(stack, [StoredMatrix(name, place) for place in range(len(stack))])
            return stack
        parts = [to_device(part, device) for part in self._parts(StoredMatrix(name))]
        if isinstance(packed.codec, Affine):  # it holds the embeddings too, and decoding takes 17 bytes a weight
            whole, rows = torch.empty(packed.shape, dtype=dtype or torch.float32, device=device), packed.shape[1]
            for decoded, *encoded in zip(*(tensor.split(rows) for tensor in (whole, *parts)), strict=True):
                decoded.copy_(packed.codec.decode(*encoded))
            return whole
        return (packed.codec.decode(*parts) if packed.codec else parts[0]).to(dtype)

    def encoded(self, name: str, values: Tensor) -> list[Tensor]:
        """Return the parts that would hold `values`, a matrix or a stack, in the format of the tensor `name`."""
        packed = self.map.tensors[name]
        dtype = self.stored_dtype(packed.parts[-1])
        if packed.codec is None:
            return [values.to(dtype)]
        if not isinstance(packed.codec, FP8):
            raise WinnowError(f"{name} is in {packed.codec.name}, which Winnow can't write. Only prune this model.")
        encode = partial(packed.codec.encode_blocks, scale_dtype=dtype)
        return list((encode if values.ndim == 2 else torch.vmap(encode))(values))

    def rounded(self, layer: int, role: str, values: Tensor) -> Tensor:
        """Return one of `ExpertWeights`, as it would be read back after it was written."""
        loaded = self.architecture.loaded_form(role, values).clone()
        for stack, matrices in self._stacks(layer, role, loaded, range(len(values))):
            for piece, alike in self._pieces(stack, matrices, _decoded_at_once(stack)):
                quantised, parts = self.map.tensors[alike[0].name].codec, self.encoded(alike[0].name, piece)
                piece.copy_(torch.vmap(quantised.decode)(*parts) if quantised else parts[0])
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
        first = stored.names[0]
        if only is None and not stored.operations:
            return self.read(first, device, dtype)
        experts = range(self.architecture.experts) if only is None else only
        default_dtype = torch.float32 if self.map.tensors[first].codec else self.stored_dtype(first)
        loaded = torch.empty(stored.tensor.meta(len(experts)).shape, dtype=dtype or default_dtype, device=device)
        for stack, matrices in self._stacks(layer, role, loaded, experts):
            self._fill(stack, matrices)
        return loaded

    def experts(
        self,
        layer: int,
        only: Sequence[int] | None = None,
        device: torch.device = _CPU,
        dtypes: Mapping[str, torch.dtype] | None = None,
    ) -> ExpertWeights:
        """Return a layer's tensors that have an expert axis. Roles that `dtypes` lacks are as `read` gives them."""
        return {
            role: self.architecture.common_form(role, self.loaded(layer, role, device, (dtypes or {}).get(role), only))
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

    def others(self, wanted: Callable[[str], bool], device: torch.device = _CPU) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors without an expert axis, by their names in the stock model."""
        return self.map.convert(wanted, partial(self.read, device=device))

    def dequantised(self, dtype: torch.dtype, device: torch.device = _CPU) -> dict[str, Callable[[], Tensor]]:
        """Return what reads each tensor that the model runs on, by the name that `from_pretrained` takes.

        Decoded tensors are in `dtype`.
        """
        readers, left_out = dict[str, Callable[[], Tensor]](), set(self.map.mtp_names)
        for layer in self.architecture.moe_layers:
            for role, stored in self.map.experts[layer].items():
                if stored.is_separate or self.map.is_mlx:  # read together, in a few transfers
                    target = f"{self.architecture.stack}.{layer}.{stored.tensor.name}"
                    readers[target] = partial(self.loaded, layer, role, device, dtype)
                    left_out.update(stored.views(stored.tensor.meta(self.architecture.experts)))
        wanted = ((name, packed) for name, packed in self.map.tensors.items() if name not in left_out)
        return readers | {name: partial(self.read, name, device, dtype if p.codec else None) for name, p in wanted}

    def stored_dtype(self, name: str) -> torch.dtype:
        return getattr(torch, DTYPES[self.headers[name].dtype][0])

    def _read_headers(self) -> dict[str, Header]:
        return read_headers(self.folder)

    def _check_shards(self) -> None:
        for shard in sorted({header.shard for header in self.headers.values()}):
            check_shard_end(self.folder / shard)

    def _stacks(
        self, layer: int, role: str, loaded: Tensor, experts: Sequence[int]
    ) -> Iterator[tuple[Tensor, list[StoredMatrix]]]:
        """Yield each part of the class's tensor, as a view with the experts first, and where those are stored."""
        stored = self.map.experts[layer][role]
        for name, stack in stored.stacks(loaded).items():
            if stored.is_separate:
                yield stack, [StoredMatrix(renumbered(name, expert)) for expert in experts]
            else:
                yield stack.movedim(stored.axis, 0), [StoredMatrix(name, expert, stored.axis) for expert in experts]

    def _fill(self, stack: Tensor, matrices: Sequence[StoredMatrix]) -> None:
        """Read the matrices into the stack. They go to its device as they are stored, and are decoded there."""
        stored_bytes = sum(part.nbytes for part in self._parts(matrices[0]))
        # A CPU takes one at a time, straight from the file.
        for piece, alike in self._pieces(stack, matrices, 1 if stack.is_cpu else TRANSFER_BYTES // stored_bytes):
            self._transfer(piece, alike)

    def _transfer(self, piece: Tensor, alike: Sequence[StoredMatrix]) -> None:
        parts = [stack_on(piece.device, part) for part in zip(*in_parallel(self._parts, alike), strict=True)]
        if (quantised := self.map.tensors[alike[0].name].codec) is None:
            piece.copy_(parts[0])
            return
        for decoded, *encoded in zip(*(t.split(_decoded_at_once(piece)) for t in (piece, *parts)), strict=True):
            decoded.copy_(torch.vmap(quantised.decode)(*encoded))

    def _pieces(
        self, stack: Tensor, matrices: Sequence[StoredMatrix], most: int
    ) -> Iterator[tuple[Tensor, Sequence[StoredMatrix]]]:
        """Cut a stack and its matrices into pieces of at most so many, which are all stored in the same way."""

        def form(place: int) -> object:
            packed = self.map.tensors[matrices[place].name]
            return packed.codec, [(self.headers[part].dtype, self.headers[part].shape) for part in packed.parts]

        for _, run in groupby(range(len(matrices)), form):
            places = list(run)
            for start in places[:: max(1, most)]:
                piece = slice(start, min(start + max(1, most), places[-1] + 1))
                yield stack[piece], matrices[piece]

    def _parts(self, matrix: StoredMatrix) -> list[Tensor]:
        """Return the stored tensors that hold a matrix, mapped from their files."""
        packed = self.map.tensors[matrix.name]
        for bias in (part for part in packed.attached if part.endswith(".bias")):
            if self.stored(bias).any():
                raise WinnowError(f"{bias} in {self.folder} is not zero, but config.json gives that module no bias.")
        return [
            self.stored(part)
            if matrix.place is None or part in packed.shared
            else self.stored(part).select(matrix.axis, matrix.place)
            for part in packed.parts
        ]


def _decoded_at_once(stack: Tensor) -> int:
    """Return how many of a stack's matrices to decode together. A CPU is fastest with what stays in its cache."""
    return 1 if stack.is_cpu else max(1, DECODED_WEIGHTS // stack[0].numel())
