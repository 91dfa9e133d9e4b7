"""Lay out the smaller checkpoint's stored tensors: their names, shards and shapes, and how to make each."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial

import torch
from torch import Tensor
from transformers.core_model_loading import dot_natural_key

from winnow.model.architecture.expert_weights import ExpertWeights
from winnow.model.checkpoint.inspection import check_mtp_can_be_dropped
from winnow.model.checkpoint.stored_experts import StoredExperts, renumbered
from winnow.model.checkpoint.weights import Weights
from winnow.model.tensors.files import Pending, Shards
from winnow.prune.checkpoint.apply import PlannedExperts

Entry = tuple[str, str, Pending]  # a tensor's name, its shard, and the tensor


def lay_out(experts: PlannedExperts, replacements: Iterable[Entry] = ()) -> Shards:
    """Return the checkpoint's shards. Nothing is read until a tensor is made.

    Every tensor stays in the shard that it came from, unless one of `replacements` has its name.
    """
    source, plan = experts.source, experts.plan
    planned = plan.layers | plan.mtp_layers
    left_out = {name for layer in planned for name in source.map.expert_names(layer)}
    if plan.mtp == "drop":
        check_mtp_can_be_dropped(source.map)
        left_out |= source.map.mtp_names
    maker = _Maker(source, experts.changes, experts.expert)
    made = [
        maker.copied(stored, stored)
        for name, packed in source.map.tensors.items()
        for stored in (packed.stored if name not in left_out else ())
    ]
    for layer, layer_plan in planned.items():
        for role in source.map.experts[layer]:
            made += maker.of_role(layer, role, layer_plan.keep)
    made += [maker.hash_table(layer, experts.hash_table) for layer in source.architecture.hash_tables]
    by_name = {name: (shard, pending) for name, shard, pending in (*made, *replacements)}
    shards = Shards()
    # In this order each expert's tensors come together, so its new values are computed once.
    for name in sorted(by_name, key=dot_natural_key):
        shard, pending = by_name[name]
        shards.setdefault(shard, {})[name] = pending
    return shards


def in_stored_form(
    experts: PlannedExperts, roles: Mapping[int, Iterable[str]], load: Callable[[int], ExpertWeights]
) -> Iterator[Entry]:
    """Yield new values for each layer's `roles`, in the checkpoint's names, types and quantisation.

    `load` gives the values of one layer, and is not called until a tensor is made.
    """

    def expert(layer: int, slot: int) -> ExpertWeights:
        return {role: tensor[slot : slot + 1] for role, tensor in load(layer).items()}

    maker = _Maker(experts.source, lambda layer, role, expert: True, expert)
    for layer, layer_roles in roles.items():
        for role in layer_roles:
            yield from maker.of_role(layer, role, experts.plan.layers[layer].keep)


class _Maker:
    """A _Maker makes stored tensors, from the source's bytes or, where `changes` says so, from `expert`'s values."""

    def __init__(
        self, source: Weights, changes: Callable[[int, str, int], bool], expert: Callable[[int, int], ExpertWeights]
    ) -> None:
        self._source, self._changes = source, changes
        # Not a method: a cycle through it would keep a layer's tensors until the collector runs.
        self._encoded = lru_cache(1)(partial(_encode, source, lru_cache(1)(expert)))

    def of_role(self, layer: int, role: str, keep: list[int]) -> Iterator[Entry]:
        stored = self._source.map.experts[layer][role]
        return (self._separate if stored.is_separate else self._fused)(layer, role, stored, keep)

    def copied(self, name: str, origin: str) -> Entry:
        return self._entry(name, origin, self._source.headers[origin].shape, lambda: [self._source.stored(origin)])

    def hash_table(self, layer: int, make: Callable[[int], Tensor]) -> Entry:
        name = self._source.map.hash_table_name(layer)
        return self._entry(name, name, self._source.headers[name].shape, lambda: [make(layer)])

    def _separate(self, layer: int, role: str, stored: StoredExperts, keep: list[int]) -> Iterator[Entry]:
        for slot, expert in enumerate(keep):
            for part in stored.names:
                packed = self._source.map.tensors[renumbered(part, expert)]
                for place, origin in enumerate(packed.stored):
                    if origin in packed.parts and self._changes(layer, role, expert):
                        make = partial(self._new_values, layer, role, slot, part, renumbered(part, expert), place)
                        yield self._entry(renumbered(origin, slot), origin, self._source.headers[origin].shape, make)
                    else:
                        yield self.copied(renumbered(origin, slot), origin)

    def _fused(self, layer: int, role: str, stored: StoredExperts, keep: list[int]) -> Iterator[Entry]:
        axis = stored.axis
        for part in stored.names:
            packed = self._source.map.tensors[part]
            for place, origin in enumerate(packed.stored):
                shape = self._source.headers[origin].shape
                if origin not in packed.shared:
                    make = partial(self._fused_pieces, layer, role, part, place, keep)
                    yield self._entry(origin, origin, (*shape[:axis], len(keep), *shape[axis + 1 :]), make)
                elif origin.endswith("_shape"):  # compressed-tensors records the stack's shape
                    smaller = torch.tensor([len(keep), *packed.shape[1:]], dtype=self._source.stored_dtype(origin))
                    yield origin, self._source.headers[origin].shard, Pending.of(smaller)
                else:
                    yield self.copied(origin, origin)

    def _fused_pieces(self, layer: int, role: str, part: str, place: int, keep: list[int]) -> Iterator[Tensor]:
        """Return a fused tensor expert by expert, so that those which the plan leaves alone keep their bits."""
        axis, packed = self._source.map.experts[layer][role].axis, self._source.map.tensors[part]
        origin = packed.stored[place]

        def piece(slot: int, expert: int) -> Tensor:
            if origin in packed.parts and self._changes(layer, role, expert):
                return self._encoded(layer, role, slot, part, part)[place].select(axis, 0)
            return self._source.stored(origin).select(axis, expert)

        pieces = (piece(slot, expert) for slot, expert in enumerate(keep))
        return pieces if axis == 0 else iter([torch.stack(list(pieces), axis)])

    def _new_values(self, layer: int, role: str, slot: int, part: str, origin: str, place: int) -> list[Tensor]:
        return [self._encoded(layer, role, slot, part, origin)[place]]

    def _entry(self, name: str, origin: str, shape: tuple[int, ...], make: Callable[[], Iterable[Tensor]]) -> Entry:
        return name, self._source.headers[origin].shard, Pending(self._source.stored_dtype(origin), shape, make)


def _encode(
    source: Weights,
    expert: Callable[[int, int], ExpertWeights],
    layer: int,
    role: str,
    slot: int,
    part: str,
    origin: str,
) -> list[Tensor]:
    """Return one expert's share of a part, in the format of the tensor `origin`."""
    loaded = source.architecture.loaded_form(role, expert(layer, slot)[role])
    return source.encoded(origin, source.map.experts[layer][role].views(loaded)[part])
