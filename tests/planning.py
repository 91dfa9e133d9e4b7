"""The plan and write stages' steps, on one batch of tokens and without a workflow."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch

from winnow.checkpoint.apply import PlannedExperts
from winnow.checkpoint.plan import Plan
from winnow.checkpoint.write import write_checkpoint
from winnow.methods.evidence import Evidence, ProbedLayer
from winnow.methods.planner import plan_layer
from winnow.models.experts import all_outputs
from winnow.models.weights import Weights
from winnow.observe.observer import observe

import tiny


def evidence(folder, tokens, protected=()):
    """By layer. The probe holds every token."""
    runner = tiny.runner(folder)
    mask = torch.tensor([expert in protected for expert in range(8)])

    def load(index, probe):
        run_all = partial(all_outputs, runner.experts_of(runner.layer(index)))
        return ProbedLayer(probe, runner.weights.experts(index), run_all)

    return {
        index: Evidence(statistics, runner.weights.layout.routing, mask, (0, index), partial(load, index, probe))
        for index, (statistics, probe) in observe(runner, tokens, tokens.count, 0, lambda _: None).items()
    }


def plan(folder, layers, method, kept, keep_router=False):
    planned = {index: plan_layer(method, layer, kept, keep_router) for index, layer in layers.items()}
    alignments = {index: orders for index, (_, orders) in planned.items() if orders is not None}
    whole = Plan(experts=8 if keep_router else kept, layers={index: own for index, (own, _) in planned.items()})
    return PlannedExperts(Weights(folder), whole, alignments)


def write(planned, folder):
    write_checkpoint(planned, folder, {"settings": {}})
    return folder


def with_weights(layer, weights):
    """The same evidence, with other experts behind the probe."""
    experts = SimpleNamespace(gate_up_proj=weights["gate_up"], down_proj=weights["down"], act_fn=torch.nn.SiLU())
    return replace(layer, load=lambda: ProbedLayer(layer.probed.probe, weights, partial(all_outputs, experts)))
