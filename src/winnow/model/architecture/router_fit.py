"""Find the formula of an architecture's router, by trying each that Winnow has against the stock module."""

import copy
import inspect
from collections.abc import Iterator
from functools import lru_cache
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import linear

from winnow.errors import first_line
from winnow.model.architecture import llama4
from winnow.model.architecture.derive import Architecture
from winnow.model.architecture.expert_weights import ExpertWeights
from winnow.model.architecture.families import GROUP_KEYS
from winnow.model.architecture.layout import Routing
from winnow.model.architecture.routing import route

_TOKENS = 256


@lru_cache(32)
def fit_routing(architecture: Architecture) -> Routing:
    """Return the router's formula. Where none fits, `scoring` is "other", and only the top k and groups are known."""
    config = architecture.text_config
    if llama4.is_llama4(architecture.experts_module):
        return Routing(top_k=config.num_experts_per_tok, scoring="sigmoid", normalise=False)
    if tables := architecture.hash_tables:
        return Routing(top_k=config.num_experts_per_tok, scoring="other", hash_layers=tuple(tables))
    try:
        weights, logits, index, gates = _try_router(architecture)
    except Exception as error:  # from the router's code
        architecture.refuse(f"its router can't be run alone ({type(error).__name__}: {first_line(error)})")
    groups = next(filter(None, (getattr(config, key, None) for key in GROUP_KEYS)), 1)
    top_groups = getattr(config, "topk_group", None) or groups
    known = Routing(top_k=index.shape[1], groups=groups, top_groups=min(groups, top_groups), scoring="other")
    wanted = torch.zeros_like(logits).scatter(1, index, gates) / weights.get("expert_scale", 1)
    for routing in _formulas(known):
        everyone = torch.ones_like(logits, dtype=torch.bool)
        given = torch.zeros_like(logits).scatter(1, *route(routing, logits, weights.get("selection_bias"), everyone))
        scale = float(wanted.sum() / given.sum())
        if torch.allclose(given * scale, wanted, rtol=1e-3, atol=0):
            return routing.model_copy(update={"scale": float(f"{scale:.5g}")})
    return known


def _formulas(known: Routing) -> Iterator[Routing]:
    choices: dict[str, list[object]] = {
        "top_groups": [known.groups, known.top_groups],  # some routers ignore the groups in their config
        "group_best": [2, 1],
        "bias_on": ["scores", "logits"],
        "scoring": ["softmax", "sigmoid"],
        "normalise": [True, False],
    }
    for values in product(*choices.values()):
        yield known.model_copy(update=dict(zip(choices, values, strict=True)))


@torch.no_grad()
def _try_router(architecture: Architecture) -> tuple[ExpertWeights, Tensor, Tensor, Tensor]:
    """Run the router on random weights and inputs, and return the weights, logits [T, E], and ids and gates [T, K]."""
    generator = torch.Generator().manual_seed(0)
    layer = copy.deepcopy(architecture.typical_moe_layer)
    router = layer.get_submodule(architecture.router_path).to_empty(device="cpu")
    for tensor in (*router.parameters(), *router.buffers()):
        tensor.fill_(1)
    experts, width = architecture.tensors["router"].shape
    spreads = {"router": width**-0.5, "router_bias": 0.5, "selection_bias": 0.5 / experts, "expert_scale": 0.1}
    drawn = {
        tensor.name: torch.randn(tensor.shape, generator=generator) * spreads[role] + (role == "expert_scale")
        for role, tensor in architecture.tensors.items()
        if role in spreads
    }
    layer.load_state_dict(drawn, strict=False, assign=True)
    weights = architecture.weights_of(layer)

    seen = []
    layer.get_submodule(architecture.router_owner).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    # Some blocks keep the selection bias themselves, and hand it over.
    takes_bias = len(inspect.signature(router.forward).parameters) > 1
    arguments = [weights.get("selection_bias")] if takes_bias else []
    hidden = torch.randn(_TOKENS, width, generator=generator)
    try:
        outputs = router(hidden, *arguments)
    except ValueError:  # it unpacks a batch axis
        outputs = router(hidden[None], *arguments)
    gates, index = outputs[1], next(output for output in outputs if not output.is_floating_point())  # first or last
    logits = linear(seen[-1].reshape(_TOKENS, width), weights["router"], weights.get("router_bias"))
    return weights, logits, index, gates.float()
