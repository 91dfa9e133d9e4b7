"""Derive an architecture's experts from its stock class.

The class is built twice, with the config's number of experts and with double that. Whatever doubles is an expert
axis, so none is ever recognised by its size.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from winnow.errors import ModelFault, Unsupported
from winnow.model.architecture import llama4
from winnow.model.architecture.config import Config, sections, stated_counts, with_count
from winnow.model.architecture.expert_weights import ExpertWeights
from winnow.model.architecture.families import COUNT_KEYS, HASH_TABLE, REFUSED
from winnow.model.architecture.stock import empty_model, has_text_class, towers

_EXPERT_ROLES = {
    **{"gate_up_proj": "gate_up", "up_proj": "gate_up", "down_proj": "down"},
    **{"gate_up_proj_bias": "gate_up_bias", "up_proj_bias": "gate_up_bias", "down_proj_bias": "down_bias"},
}
_PER_EXPERT_NUMBERS = ("router_bias", "selection_bias", "expert_scale")
_IN_A_LAYER = re.compile(r"(.+?)\.(\d+)\.(.+)")


@dataclass(frozen=True)
class ExpertTensor:
    """An ExpertTensor describes one of a layer's tensors that have an expert axis."""

    name: str  # within the decoder layer
    shape: tuple[int, ...]
    axis: int

    def meta(self, experts: int) -> Tensor:
        """Return a meta tensor of the shape that this one has with so many experts."""
        return torch.empty(*self.shape[: self.axis], experts, *self.shape[self.axis + 1 :], device="meta")


class Architecture:
    """An Architecture says where a model's experts and routers are, and refuses a model that Winnow can't compress."""

    def __init__(self, config: Config, code_folder: Path | None = None, text_only: bool = False) -> None:
        self.config, self.code_folder, self.text_only = config, code_folder, text_only
        self.model_type = config.get("model_type", "")
        for section in sections(config):
            if reason := REFUSED.get(section.get("model_type", "")):
                self.refuse(reason)
        self.model = empty_model(config, code_folder, text_only=text_only)
        self.text_config = self.model.config.get_text_config()
        self.towers = towers(self.model)
        self.stack, self.moe_layers, self.experts_path = self._find_experts()
        self.depth = len(self.model.get_submodule(self.stack))
        self.hash_tables = self._find_hash_tables()
        # A hash-routed layer lacks the tensors with which the others choose.
        self.typical_index = min(self.moe_layers, key=self.hash_tables.__contains__)
        self.typical_moe_layer = self.model.get_submodule(f"{self.stack}.{self.typical_index}")
        self.experts_module: Any = self.typical_moe_layer.get_submodule(self.experts_path)
        self.experts = len(self.experts_module.down_proj)
        self.count_keys = self._find_count_keys()
        by_layer = self._find_expert_axes()
        self.tensors = self._name_roles(by_layer[self.typical_index])
        if any(tensors != list(self.tensors_of(layer).values()) for layer, tensors in by_layer.items()):
            self.refuse("its layers differ in their experts or routers")

    def for_tensors(self, names: Collection[str]) -> "Architecture":
        """Return the architecture whose class takes these stored tensors.

        Fine-tuning tools save the text model of a multimodal one without its prefix, and keep the whole config.
        """
        if not has_text_class(self.model_type):
            return self
        embeddings = self.model.get_input_embeddings().weight
        wanted = next(name for name, tensor in self.model.named_parameters() if tensor is embeddings)
        unprefixed = wanted.replace("language_model.", "")
        renamings = [step for step in get_model_conversion_mapping(self.model) if isinstance(step, WeightRenaming)]
        if unprefixed not in names or rename_source_key(unprefixed, renamings, [])[0] == wanted:
            return self
        return architecture_of(self.config, self.code_folder, text_only=True)

    def refuse(self, reason: str) -> NoReturn:
        raise Unsupported(f"this architecture ({self.model_type}) is not supported: {reason}. See docs/models.md.")

    def build(self, dtype: torch.dtype = torch.float32, experts: int | None = None) -> Any:
        """Return a new stock model without weights, optionally with another number of experts."""
        config = with_count(self.config, self.count_keys, experts or self.experts)
        model = empty_model(config, self.code_folder, dtype, self.text_only)
        llama4.use_experts_interface(model)
        return model

    def is_in_tower(self, name: str) -> bool:
        return name.startswith(tuple(f"{path}." for path in self.towers))

    @cached_property
    def router_owner(self) -> str:
        """Return the path of the module that multiplies its input by the router's matrix."""
        return self.tensors["router"].name.rpartition(".")[0]

    @cached_property
    def router_path(self) -> str:
        """Return the path of the router, which is a sibling of the experts."""
        return ".".join(self.router_owner.split(".")[: self.experts_path.count(".") + 1])

    def tensors_of(self, layer: int) -> dict[str, ExpertTensor]:
        """Return, by role, a decoder layer's tensors that have an expert axis. A dense layer has none."""
        lacking = "selection_bias" if layer in self.hash_tables else None
        return {role: tensor for role, tensor in self.tensors.items() if layer in self.moe_layers and role != lacking}

    def common_form(self, role: str, loaded: Tensor) -> Tensor:
        """Convert a tensor from the class's form to that of `ExpertWeights`."""
        tensor = loaded.movedim(self.tensors[role].axis, 0)
        if role in ("gate_up", "down") and self.experts_module.is_transposed:
            tensor = tensor.mT
        if role in ("gate_up", "gate_up_bias") and not self.experts_module.is_concatenated:
            tensor = torch.cat([tensor[:, 0::2], tensor[:, 1::2]], dim=1)
        return tensor.flatten() if role in _PER_EXPERT_NUMBERS else tensor

    def loaded_form(self, role: str, tensor: Tensor) -> Tensor:
        """Convert a tensor from the form of `ExpertWeights` to the class's."""
        if role in _PER_EXPERT_NUMBERS:
            return tensor.reshape(self.tensors[role].meta(len(tensor)).shape)
        if role in ("gate_up", "gate_up_bias") and not self.experts_module.is_concatenated:
            tensor = torch.stack(tensor.chunk(2, dim=1), dim=2).flatten(1, 2)
        if role in ("gate_up", "down") and self.experts_module.is_transposed:
            tensor = tensor.mT
        return tensor.movedim(0, self.tensors[role].axis)

    def weights_of(self, layer: nn.Module) -> ExpertWeights:
        state = layer.state_dict()
        return {role: self.common_form(role, state[t.name]) for role, t in self.tensors.items() if t.name in state}

    def _find_experts(self) -> tuple[str, list[int], str]:
        """Return the path of the decoder's layers, the indices of the MoE layers, and the experts' path in one."""
        llama4.use_experts_interface(self.model)
        # transformers' decorator gives this attribute to every class that uses its experts interface.
        modules = (name for name, module in self.model.named_modules() if hasattr(module, "is_concatenated"))
        places = [match for name in modules if not self.is_in_tower(name) and (match := _IN_A_LAYER.match(name))]
        # A repository's code may call its experts anything.
        is_declared = max(stated_counts(self.config, COUNT_KEYS), default=0) > 1
        has_remote_experts = is_declared and not type(self.model).__module__.startswith("transformers.")
        if not places and (has_remote_experts or any(".experts" in name for name, _ in self.model.named_modules())):
            self.refuse("its experts are outside transformers' experts interface, where they can't be observed")
        if not places:
            raise Unsupported(
                f"this model ({self.model_type}) is dense: it has no experts to remove. "
                "Choose a Mixture-of-Experts model; docs/models.md lists them."
            )
        if len({(place[1], place[3]) for place in places}) > 1:
            self.refuse("it has more than one set of experts")
        return places[0][1], [int(place[2]) for place in places], places[0][3]

    def _find_hash_tables(self) -> dict[int, str]:
        """Return, by hash-routed layer, its table's name within the layer."""
        places = (_IN_A_LAYER.match(name) for name in self.model.state_dict() if name.endswith(f".{HASH_TABLE}"))
        return {int(place[2]): place[3] for place in places if place}

    def _find_count_keys(self) -> set[str]:
        keys = {*COUNT_KEYS, *(self.text_config.attribute_map.get(key, key) for key in COUNT_KEYS)}
        if (stated := stated_counts(self.config, keys)) != {self.experts}:
            raise (ModelFault if stated else Unsupported)(
                f"config.json must give one value for the number of experts ({' or '.join(sorted(keys))}). "
                f"It gives {sorted(stated)}, and transformers builds {self.experts}."
            )
        return keys

    def _find_expert_axes(self) -> dict[int, list[ExpertTensor]]:
        doubled = self.build(experts=2 * self.experts).state_dict()
        by_layer: dict[int, list[ExpertTensor]] = {layer: [] for layer in self.moe_layers}
        for name, tensor in self.model.state_dict().items():
            sizes = list(zip(tensor.shape, doubled[name].shape, strict=True))
            if not (changed := [pair for pair in sizes if pair[0] != pair[1]]):
                continue
            place = _IN_A_LAYER.match(name)
            if not place or place[1] != self.stack or int(place[2]) not in by_layer:
                self.refuse(f"{name} depends on the number of experts, outside the layers that have them")
            if changed != [(self.experts, 2 * self.experts)]:
                self.refuse(f"{name} does not have exactly one entry per expert")
            by_layer[int(place[2])].append(ExpertTensor(place[3], tuple(tensor.shape), sizes.index(changed[0])))
        return by_layer

    def _name_roles(self, tensors: list[ExpertTensor]) -> dict[str, ExpertTensor]:
        roles: dict[str, ExpertTensor] = {}
        for tensor in tensors:
            owner, _, leaf = tensor.name.rpartition(".")
            if tensor.name.startswith(f"{self.experts_path}."):
                role = _EXPERT_ROLES.get(leaf, tensor.name) if owner == self.experts_path else tensor.name
            elif tensor.meta(1).numel() > 1:
                role = "router"
            else:
                role = {"bias": "router_bias", "per_expert_scale": "expert_scale"}.get(leaf, "selection_bias")
            if roles.setdefault(role, tensor) is not tensor:
                self.refuse(f"both {roles[role].name} and {tensor.name} take part in routing")
        if missing := {"router", "gate_up", "down"} - set(roles):
            self.refuse(f"no `{min(missing)}` tensor grows with the number of experts")
        return roles


def architecture_of(config: Config, code_folder: Path | None = None, text_only: bool = False) -> Architecture:
    """Return a config's architecture, which is shared and so must not be changed. A model's own code may change."""
    return Architecture(config, code_folder, text_only) if code_folder else _stock(json.dumps(config), text_only)


@lru_cache(32)
def _stock(config_text: str, text_only: bool) -> Architecture:
    return Architecture(json.loads(config_text), None, text_only)
