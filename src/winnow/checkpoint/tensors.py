"""The smaller checkpoint's stored tensors: their names, shards and shapes, and how to make each."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial

import torch
from torch import Tensor
from transformers.core_model_loading import dot_natural_key

from winnow.checkpoint.apply import PlannedExperts
from winnow.formats.stored_experts import StoredExperts, renumbered
from winnow.tensors.shards import Pending, Shards


def lay_out(experts: PlannedExperts) -> Shards:
    """Every tensor stays in the shard that it came from. Nothing is read until a tensor is made."""
    source, plan = experts.source, experts.plan
    planned = plan.layers | plan.mtp_layers
    left_out = {name for layer in planned for name in source.map.expert_names(layer)}
    left_out |= source.map.mtp_names if plan.mtp == "drop" else set()
    maker = _Maker(experts)
    made = [
        maker.copied(stored, stored)
        for name, packed in source.map.tensors.items()
        for stored in (packed.stored if name not in left_out else ())
    ]
    for layer, layer_plan in planned.items():
        for role, stored in source.map.experts[layer].items():
            made += (maker.separate if stored.is_separate else maker.fused)(layer, role, stored, layer_plan.keep)
    shards = Shards()
    # In this order an expert's own tensors come together, so its new values are computed once.
    for name, shard, pending in sorted(made, key=lambda entry: dot_natural_key(entry[0])):
        shards.setdefault(shard, {})[name] = pending
    return shards


_Entry = tuple[str, str, Pending]  # name, shard


class _Maker:
    def __init__(self, experts: PlannedExperts) -> None:
        self._experts, self._source = experts, experts.source
        self._expert = lru_cache(1)(experts.expert)
        self._encoded = lru_cache(1)(self._encode)

    def copied(self, name: str, origin: str) -> _Entry:
        return self._entry(name, origin, self._source.headers[origin].shape, lambda: [self._source.stored(origin)])

    def separate(self, layer: int, role: str, stored: StoredExperts, keep: list[int]) -> Iterator[_Entry]:
        for slot, expert in enumerate(keep):
            for part in stored.names:
                for place, origin in enumerate(self._source.map.tensors[renumbered(part, expert)].stored):
                    if self._experts.changes(layer, role, expert):
                        make = partial(self._new_values, layer, role, slot, part, renumbered(part, expert), place)
                        yield self._entry(renumbered(origin, slot), origin, self._source.headers[origin].shape, make)
                    else:
                        yield self.copied(renumbered(origin, slot), origin)

    def fused(self, layer: int, role: str, stored: StoredExperts, keep: list[int]) -> Iterator[_Entry]:
        axis = stored.axis
        for part in stored.names:
            for place, origin in enumerate(self._source.map.tensors[part].stored):
                shape = self._source.headers[origin].shape
                make = partial(self._fused_pieces, layer, role, part, place, keep)
                yield self._entry(origin, origin, (*shape[:axis], len(keep), *shape[axis + 1 :]), make)

    def _fused_pieces(self, layer: int, role: str, part: str, place: int, keep: list[int]) -> Iterator[Tensor]:
        """Expert by expert, so that those which the plan leaves alone keep their bits."""
        axis, origin = self._source.map.experts[layer][role].axis, self._source.map.tensors[part].stored[place]

        def piece(slot: int, expert: int) -> Tensor:
            if self._experts.changes(layer, role, expert):
                return self._encoded(layer, role, slot, part, part)[place].select(axis, 0)
            return self._source.stored(origin).select(axis, expert)

        pieces = (piece(slot, expert) for slot, expert in enumerate(keep))
        return pieces if axis == 0 else iter([torch.stack(list(pieces), axis)])

    def _new_values(self, layer: int, role: str, slot: int, part: str, origin: str, place: int) -> list[Tensor]:
        return [self._encoded(layer, role, slot, part, origin)[place]]

    def _encode(self, layer: int, role: str, slot: int, part: str, origin: str) -> list[Tensor]:
        """One expert's share of a part, in the format of the tensor `origin`."""
        source = self._source
        loaded = source.architecture.loaded_form(role, self._expert(layer, slot)[role])
        return source.encoded(origin, source.map.experts[layer][role].views(loaded)[part])

    def _entry(self, name: str, origin: str, shape: tuple[int, ...], make: Callable[[], Iterable[Tensor]]) -> _Entry:
        return name, self._source.headers[origin].shard, Pending(self._source.stored_dtype(origin), shape, make)
