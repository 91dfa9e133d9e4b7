"""Select and merge the smaller model's experts as a plan says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from winnow.engine.devices import CPU
from winnow.model.architecture.expert_weights import ExpertWeights
from winnow.model.checkpoint.weights import Weights
from winnow.model.tensors.files import read_tensors
from winnow.model.tensors.transfer import to_device
from winnow.prune.checkpoint.plan import ALIGNMENTS, LayerPlan, Plan

# What a merge averages, with the axis of one expert's neurons. All else stays that of the expert whose router row does.
_MERGED = {"gate_up": 0, "gate_up_bias": 0, "down": 1, "down_bias": None}


@dataclass(frozen=True)
class PlannedExperts:
    """PlannedExperts joins a plan to its source's weights, and gives the experts as they are before any refit."""

    source: Weights
    plan: Plan
    alignments: Mapping[int, Tensor] = field(default_factory=dict)
    refit_folder: Path | None = None  # whose tensors replace the planned ones in the checkpoint

    @classmethod
    def load(cls, source: Weights, plan_path: Path, refit_folder: Path | None = None) -> Self:
        plan = Plan.load(plan_path)
        stored = read_tensors(plan_path.with_name(ALIGNMENTS))[0] if plan.aligned else {}
        return cls(source, plan, {int(layer): orders for layer, orders in stored.items()}, refit_folder)

    def changes(self, layer: int, role: str, expert: int) -> bool:
        """Return whether a merge makes a kept expert's tensor of this role differ from the source's."""
        if layer not in self.plan.layers:
            return False
        is_merged = any(expert in group and len(group) > 1 for group in self.plan.layers[layer].groups or [])
        return is_merged and role in _MERGED

    def expert(self, layer: int, slot: int, device: torch.device = CPU) -> ExpertWeights:
        """Return one expert of the smaller layer, on an axis of length 1. Only the experts that go into it are read."""
        plan = self.plan.layers[layer]
        kept = plan.keep[slot]
        groups = zip(plan.groups or [], plan.weights or [], strict=True)
        members, shares = next(((ids, shares) for ids, shares in groups if kept in ids), ([kept], [1.0]))
        orders = self.alignments.get(layer)
        member_orders = None if orders is None else to_device(orders[members], device)
        weights = merged(self.source.experts(layer, members, device), shares, members.index(kept), member_orders)
        if len(members) > 1 and self.source.map.format:  # as they will be stored
            weights |= {role: self.source.rounded(layer, role, weights[role]) for role in ("gate_up", "down")}
        return weights

    def layer(
        self, layer: int, device: torch.device = CPU, dtypes: Mapping[str, torch.dtype] | None = None
    ) -> ExpertWeights:
        """Return all of the smaller layer's experts. `dtypes` is as in `Weights.experts`."""
        keep = self.plan.layers[layer].keep
        weights = self.source.experts(layer, keep, device, dtypes)
        for slot in (slot for slot, expert in enumerate(keep) if self.changes(layer, "down", expert)):
            for role, tensor in self.expert(layer, slot, device).items():
                weights[role][slot] = tensor[0]
        return weights | (
            {"hash_table": self.hash_table(layer)} if layer in self.source.architecture.hash_tables else {}
        )

    def hash_table(self, layer: int) -> Tensor:
        """Return a hash-routed layer's table for the smaller model."""
        return smaller_table(self.source.hash_table(layer), self.plan.layers[layer], self.source.architecture.experts)


def merged(members: ExpertWeights, shares: Sequence[float], kept: int, orders: Tensor | None = None) -> ExpertWeights:
    """Return the members' weighted mean, in the stored types. `orders` holds their orders of neurons: [members, I]."""
    expert = {role: tensor[kept, None].clone() for role, tensor in members.items()}
    width = members["down"].shape[2]

    def aligned(role: str, member: int) -> Tensor:
        tensor, axis = members[role][member].float(), _MERGED[role]
        if axis is None or orders is None:
            return tensor
        return tensor.unflatten(axis, (-1, width)).index_select(axis + 1, orders[member]).flatten(axis, axis + 1)

    for role in _MERGED.keys() & members.keys() if len(shares) > 1 else ():
        expert[role][0] = reduce(torch.add, [share * aligned(role, member) for member, share in enumerate(shares)])
    return expert


def smaller_table(table: Tensor, plan: LayerPlan, experts: int) -> Tensor:
    """Return a hash-routed layer's table of each token id's experts, [vocabulary, K], in the survivors' new numbers.

    A survivor keeps its places. A removed expert's place goes to the first of its substitutes that the row lacks,
    since an expert that a row names twice would count double, and crashes llama.cpp on CUDA.
    """
    ids, top_k = table.long().clone(), table.shape[1]
    new_numbers = torch.full((experts,), -1).index_put_((torch.tensor(plan.keep),), torch.arange(len(plan.keep)))
    substitutes = torch.zeros(experts, top_k, dtype=torch.long)
    for expert in set(range(experts)) - set(plan.keep):
        substitutes[expert] = torch.tensor((plan.substitutes or {})[expert])
    for place in range(top_k):
        rows = (new_numbers[ids[:, place]] < 0).nonzero()[:, 0]
        choices = substitutes[ids[rows, place]]
        is_free = (choices[:, :, None] != ids[rows, None, :]).all(2)  # one is, since the row has K - 1 other places
        ids[rows, place] = choices.gather(1, is_free.byte().argmax(1, keepdim=True))[:, 0]
    return new_numbers[ids].to(table.dtype)
