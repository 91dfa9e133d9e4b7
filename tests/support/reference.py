"""Compute reference values slowly on stock models, sharing no code with Winnow."""

import copy
from collections import defaultdict

import torch
from torch.nn.functional import silu
from torch.overrides import TorchFunctionMode

import tiny


def expert_output(experts, expert, x):
    gate, up = (experts.gate_up_proj[expert].double() @ x.double()).chunk(2)
    return experts.down_proj[expert].double() @ (silu(gate) * up)


def routed_tokens(model, tokens):
    """Return, by layer, every token's (input, expert ids, gates). Each sequence runs alone, with no padding."""
    seen = defaultdict(list)
    hooks = [
        experts.register_forward_pre_hook(lambda _, args, index=index: seen[index].extend(zip(*args, strict=True)))
        for index, (_, experts) in tiny.moe_blocks(model).items()
    ]
    for ids, mask in zip(tokens.input_ids, tokens.attention_mask, strict=True):
        model(ids[mask.bool()][None])
    for hook in hooks:
        hook.remove()
    return seen


def expert_records(model, tokens):
    """Return, by layer and then expert, the (gate, ungated output) of every token routed to it."""
    records = {}
    for index, routed in routed_tokens(model, tokens).items():
        experts = tiny.moe_blocks(model)[index][1]
        records[index] = [[] for _ in experts.down_proj]
        for x, ids, gates in routed:
            for expert, gate in zip(ids.tolist(), gates.tolist(), strict=True):
                records[index][expert].append((gate, expert_output(experts, expert, x)))
    return records


class _BarredLogits(TorchFunctionMode):
    def __init__(self, removed):
        super().__init__()
        self.removed = removed

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.nn.functional.linear:
            result[..., self.removed] = -torch.inf
        return result


def bar_experts(router, keep):
    """Make a stock router unable to choose the experts outside `keep`."""
    removed = [expert for expert in range(len(router.weight)) if expert not in keep]
    if hasattr(router, "e_score_correction_bias"):
        router.e_score_correction_bias[removed] = -torch.inf
    forward = router.forward

    def barred(hidden):
        with _BarredLogits(removed):
            return forward(hidden)

    router.forward = barred


def routed_output(router, experts, inputs):
    *_, gates, index = router(inputs)
    return experts(inputs, index, gates)


def squared_change(model, layer, inputs, keep):
    """Return, per token, how much a stock layer's routed output changes when only `keep` can be chosen."""
    router, experts = tiny.moe_blocks(model)[layer]
    barred = copy.deepcopy(router)
    bar_experts(barred, keep)
    return (routed_output(barred, experts, inputs) - routed_output(router, experts, inputs)).square().sum(1)
