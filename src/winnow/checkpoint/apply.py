"""The smaller model's experts: selected, merged and refitted as a plan says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from winnow.architecture.expert_weights import ExpertWeights
from winnow.checkpoint.plan import ALIGNMENTS, Plan
from winnow.formats.weights import Weights
from winnow.tensors.files import read_tensors

# What a merge averages, with the axis of one expert's neurons. All else stays that of the expert whose router row does.
_MERGED = {"gate_up": 0, "gate_up_bias": 0, "down": 1, "down_bias": None}


@dataclass(frozen=True)
class PlannedExperts:
    """A plan with the tensors that go with it."""

    source: Weights
    plan: Plan
    alignments: Mapping[int, Tensor] = field(default_factory=dict)
    refit_folder: Path | None = None

    @classmethod
    def load(cls, source: Weights, plan_path: Path, refit_folder: Path | None = None) -> Self:
        plan = Plan.load(plan_path)
        stored = read_tensors(plan_path.with_name(ALIGNMENTS))[0] if plan.aligned else {}
        return cls(source, plan, {int(layer): orders for layer, orders in stored.items()}, refit_folder)

    def changes(self, layer: int, role: str, expert: int) -> bool:
        """False where a kept expert's share of a role is the source's own."""
        if layer not in self.plan.layers:
            return False
        is_merged = any(expert in group and len(group) > 1 for group in self.plan.layers[layer].groups or [])
        return (is_merged and role in _MERGED) or role in self._refitted_roles[layer]

    def expert(self, layer: int, slot: int) -> ExpertWeights:
        """One of the smaller layer's, on an axis of length 1. Only the experts that go into it are read."""
        plan = self.plan.layers[layer]
        kept = plan.keep[slot]
        groups = zip(plan.groups or [], plan.weights or [], strict=True)
        members, shares = next((own for own in groups if kept in own[0]), ([kept], [1.0]))
        orders = self.alignments.get(layer)
        own_orders = None if orders is None else orders[members]
        weights = merged(self.source.experts(layer, members), shares, members.index(kept), own_orders)
        if len(members) > 1 and self.source.map.format:  # as they will be stored
            weights |= {role: self.source.rounded(layer, role, weights[role]) for role in ("gate_up", "down")}
        return weights | {role: tensor[slot : slot + 1] for role, tensor in self._refitted(layer).items()}

    def layer(self, layer: int) -> ExpertWeights:
        count, weights = len(self.plan.layers[layer].keep), ExpertWeights()
        for slot in range(count):
            for role, own in self.expert(layer, slot).items():
                if role not in weights:
                    weights[role] = own.new_empty(count, *own.shape[1:])
                weights[role][slot] = own[0]
        return weights

    def _refitted(self, layer: int) -> ExpertWeights:
        return read_tensors(refit_file(self.refit_folder, layer))[0] if self.refit_folder else {}

    @cached_property
    def _refitted_roles(self) -> dict[int, set[str]]:
        return {layer: set(self._refitted(layer)) for layer in self.plan.layers}


def refit_file(folder: Path, layer: int) -> Path:
    """It holds the layer's replacement tensors by role, and none if the refit left the layer alone."""
    return folder / f"layer-{layer}.safetensors"


def merged(members: ExpertWeights, shares: Sequence[float], kept: int, orders: Tensor | None = None) -> ExpertWeights:
    """One expert, in the stored types. `orders` is each member's order of neurons: [members, I]."""
    expert = {role: tensor[[kept]] for role, tensor in members.items()}
    width = members["down"].shape[2]

    def aligned(role: str, member: int) -> Tensor:
        tensor, axis = members[role][member].float(), _MERGED[role]
        if axis is None or orders is None:
            return tensor
        return tensor.unflatten(axis, (-1, width)).index_select(axis + 1, orders[member]).flatten(axis, axis + 1)

    for role in _MERGED.keys() & members.keys() if len(shares) > 1 else ():
        expert[role][0] = reduce(torch.add, [share * aligned(role, member) for member, share in enumerate(shares)])
    return expert
