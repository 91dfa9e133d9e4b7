"""The smaller model's experts: selected, merged and refitted as a plan says."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from winnow.checkpoint.plan import ALIGNMENTS, LayerPlan, Plan
from winnow.models.weights import ExpertWeights, Weights
from winnow.tensor_files import read_tensors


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

    def changes_values(self, layer: int) -> bool:
        """False where the layer's tensors are only a selection of the source's."""
        return layer in self.plan.layers and bool(self.plan.layers[layer].groups or self.refit_folder)

    def layer(self, layer: int) -> ExpertWeights:
        weights = apply_plan(self.source.experts(layer), self.plan.layers[layer], self.alignments.get(layer))
        refitted = read_tensors(refit_file(self.refit_folder, layer))[0] if self.refit_folder else {}
        return {role: refitted.get(role, tensor) for role, tensor in weights.items()}


def refit_file(folder: Path, layer: int) -> Path:
    """It holds the layer's replacement tensors by role, and none if the refit left the layer alone."""
    return folder / f"layer-{layer}.safetensors"


def apply_plan(weights: ExpertWeights, plan: LayerPlan, orders: Tensor | None = None) -> ExpertWeights:
    """In the stored types. `orders` is each expert's order of neurons in a merge: [E, I]."""
    smaller = {role: tensor[plan.keep] for role, tensor in weights.items()}
    for group, shares in zip(plan.groups or [], plan.weights or [], strict=True):
        if len(group) == 1:
            continue
        gate_up, down = (torch.zeros_like(weights[role][0], dtype=torch.float32) for role in ("gate_up", "down"))
        for member, share in zip(group, shares, strict=True):
            order = torch.arange(down.shape[1]) if orders is None else orders[member]
            gate_up += share * weights["gate_up"][member][torch.cat([order, order + len(order)])].float()
            down += share * weights["down"][member][:, order].float()
        for slot, expert in enumerate(plan.keep):
            if expert in group:
                smaller["gate_up"][slot], smaller["down"][slot] = gate_up, down
    return smaller
