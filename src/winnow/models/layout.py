"""A model's expert layout, from its config and tensor headers."""

import math
import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel

from winnow.errors import WinnowError
from winnow.models.families import FAMILIES, LAYERS, Family, Role
from winnow.models.headers import Header

_FLOAT_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_LAYER_TENSOR = re.compile(rf"{re.escape(LAYERS)}\.(\d+)\.")


class Routing(BaseModel, frozen=True):
    """How a router turns logits into gates."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalise: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1


class Layout(BaseModel, frozen=True):
    model_type: str
    experts: int
    routing: Routing
    output_scale: float
    moe_layers: list[int]  # decoder layer indices
    mtp_layers: list[int]  # stored after the decoder's layers; no forward pass reaches them
    stored_names: dict[Role, tuple[str, ...]]  # see ExpertTensor.published
    dtype: str
    parameters: int
    size_bytes: int

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    def names(self, layer: int, role: Role, expert: int = 0) -> list[str]:
        """The stored tensors that hold one expert's share of a role."""
        return [f"{LAYERS}.{layer}.{name.format(expert=expert)}" for name in self.stored_names[role]]

    def all_names(self, layer: int) -> set[str]:
        """Every stored tensor of a layer that belongs to experts or has an expert axis."""
        experts = range(self.experts)
        return {name for role in self.stored_names for e in experts for name in self.names(layer, role, e)}

    def is_fused(self, role: Role) -> bool:
        return "{expert}" not in self.stored_names[role][0]


def layer_of(tensor_name: str) -> int | None:
    match = _LAYER_TENSOR.match(tensor_name)
    return int(match[1]) if match else None


def find_family(model: str, config: Mapping[str, Any]) -> Family:
    """Refuses what Winnow can't shrink. It needs no more than the config."""
    model_type = config.get("model_type")
    if model_type not in FAMILIES:
        keys = {**config, **(config.get("text_config") or {})}
        has_experts = any("expert" in key and value for key, value in keys.items())
        fault = "is not supported" if has_experts else "is dense: it has no experts to remove"
        raise WinnowError(
            f"model={model}: this model ({model_type}) {fault}. "
            f"Choose a Mixture-of-Experts model of one of these types: {', '.join(FAMILIES)}."
        )
    if config.get("quantization_config"):
        raise WinnowError(f"model={model}: quantised checkpoints are not supported. Choose the unquantised one.")
    return FAMILIES[model_type]


def read_layout(model: str, config: Mapping[str, Any], headers: Mapping[str, Header]) -> Layout:
    family = find_family(model, config)

    def required(*keys: str) -> int:
        values = {config[key] for key in keys if config.get(key) is not None}
        if len(values) != 1:
            raise WinnowError(f"model={model}: config.json must give one value for {' or '.join(keys)}.")
        return values.pop()

    layers = {layer for name in headers if (layer := layer_of(name)) is not None}
    depth = required("num_hidden_layers")
    spellings = {role: (tensor.published, (tensor.loaded,)) for role, tensor in family.tensors.items()}

    def spelling(layer: int, role: Role) -> tuple[str, ...]:
        found = (n for n in spellings[role] if n and f"{LAYERS}.{layer}.{n[0].format(expert=0)}" in headers)
        return next(found, ())

    sparse = sorted(layer for layer in layers if any(spelling(layer, role) for role in spellings))
    if not sparse or sparse[0] >= depth:
        raise WinnowError(f"model={model}: no layer has experts. Choose a Mixture-of-Experts model.")
    for name, header in headers.items():
        if header.dtype not in _FLOAT_TYPES:
            raise WinnowError(f"model={model}: {name} is {header.dtype}. Choose an unquantised checkpoint.")
    sizes = {name: math.prod(header.shape) for name, header in headers.items()}
    layout = Layout(
        model_type=config["model_type"],
        experts=required(*family.count_keys),
        routing=_routing(family, config, required("num_experts_per_tok")),
        output_scale=config.get(family.output_scale_key or "", 1.0),
        moe_layers=[layer for layer in sparse if layer < depth],
        mtp_layers=[layer for layer in sparse if layer >= depth],
        stored_names={role: spelling(sparse[0], role) or next(filter(None, spellings[role])) for role in spellings},
        dtype=_FLOAT_TYPES[headers[max(sizes, key=sizes.__getitem__)].dtype],
        parameters=sum(sizes.values()),
        size_bytes=sum(size * (4 if headers[name].dtype == "F32" else 2) for name, size in sizes.items()),
    )
    _check_expert_tensors(model, layout, headers)
    return layout


def _routing(family: Family, config: Mapping[str, Any], top_k: int) -> Routing:
    return Routing(
        top_k=top_k,
        scoring=family.scoring,
        normalise=config.get(family.normalise_key or "", family.normalises),
        scale=config.get(family.gate_scale_key or "", 1.0),
        groups=config.get("n_group", 1) if family.grouped else 1,
        top_groups=config.get("topk_group", 1) if family.grouped else 1,
    )


def _check_expert_tensors(model: str, layout: Layout, headers: Mapping[str, Header]) -> None:
    """The routers and experts must hold just the tensors that the family declares, or one would go uncut."""

    def refuse(name: str, fault: str) -> WinnowError:
        return WinnowError(
            f"model={model}: {name} {fault}, for a {layout.model_type} model with {layout.experts} experts. "
            "Check that config.json belongs to these weights."
        )

    layers = layout.moe_layers + layout.mtp_layers
    expected = {name for layer in layers for name in layout.all_names(layer)}
    if missing := expected - set(headers):
        raise refuse(min(missing), "is missing")
    relative = (name for names in layout.stored_names.values() for name in names)
    modules = tuple({name.partition(".{expert}")[0] + "." if "{" in name else _parent(name) for name in relative})
    for name in headers.keys() - expected:
        if layer_of(name) is not None and _LAYER_TENSOR.sub("", name).startswith(modules):
            raise refuse(name, "is unexpected")
    for layer in layers:
        for name in (layout.names(layer, role)[0] for role in layout.stored_names if layout.is_fused(role)):
            if headers[name].shape[:1] != (layout.experts,):
                raise refuse(name, f"has the shape {list(headers[name].shape)}")


def _parent(name: str) -> str:
    return name.rpartition(".")[0] + "."
