"""A checkpoint's tensors, read lazily by name."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from winnow.models.families import LAYERS, Role
from winnow.models.headers import CONFIG, read_headers, read_json
from winnow.models.layout import layer_of, read_layout

# One layer's tensors with an expert axis, which comes first. With E experts of width I on a stream of width D:
# router [E, D], selection_bias [E], gate_up [E, 2I, D] (gate rows, then up rows), down [E, D, I].
ExpertWeights = dict[Role, Tensor]


class Weights:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_json(folder / CONFIG)
        self.headers = read_headers(folder)
        self.layout = read_layout(str(folder), self.config, self.headers)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        by_shard = defaultdict(list)
        for name in names:
            by_shard[self.headers[name].shard].append(name)
        tensors = {}
        for shard, shard_names in by_shard.items():
            with safe_open(self.folder / shard, "pt") as file:
                tensors.update({name: file.get_tensor(name) for name in shard_names})
        return tensors

    def experts(self, layer: int) -> ExpertWeights:
        """A layer's router and experts, fused, in their stored types."""
        layout = self.layout
        stored = self.read(layout.all_names(layer))

        def fused(role: Role) -> Tensor:
            if layout.is_fused(role):
                return stored[layout.names(layer, role)[0]]
            parts = [stored[name] for e in range(layout.experts) for name in layout.names(layer, role, e)]
            return torch.cat(parts).unflatten(0, (layout.experts, -1))

        return {role: fused(role) for role in layout.stored_names}

    def layer_state(self, layer: int, experts: ExpertWeights | None = None) -> dict[str, Tensor]:
        """A decoder layer's tensors as its stock class names them, optionally with other experts."""
        names = {name for name in self.headers if layer_of(name) == layer}
        state = {}
        if layer in self.layout.moe_layers:
            names -= self.layout.all_names(layer)
            for role, tensor in (experts or self.experts(layer)).items():
                state[self.layout.family.tensors[role].loaded] = tensor
        for name, tensor in self.read(names).items():
            state[name.removeprefix(f"{LAYERS}.{layer}.")] = tensor
        return state

    def outer_state(self) -> dict[str, Tensor]:
        """The tensors outside the decoder layers: embeddings, final norm and head."""
        return self.read(name for name in self.headers if layer_of(name) is None)
