"""Run the steps of the plan and write stages on one batch of tokens, without a workflow."""

import copy
from dataclasses import replace
from functools import partial

import torch

from winnow.engine.experts import all_outputs
from winnow.model.checkpoint.weights import Weights
from winnow.prune.checkpoint.apply import PlannedExperts
from winnow.prune.checkpoint.plan import Plan
from winnow.prune.checkpoint.write import write_checkpoint
from winnow.prune.methods.evidence import Evidence, ProbedLayer
from winnow.prune.methods.planner import plan_layer, plan_unobserved_layer
from winnow.prune.observe.observer import observe

import tiny


def evidence(folder, tokens, protected=()):
    """Return the evidence by layer. The probe holds every token."""
    runner = tiny.runner(folder)
    mask = torch.tensor([expert in protected for expert in range(8)])

    def load(index, probe):
        run_all = partial(all_outputs, runner.experts_of(runner.layer(index)))
        return ProbedLayer(probe, runner.weights.experts(index), run_all)

    routing = runner.weights.layout.routing
    return {
        seen.layer: Evidence(seen.statistics, routing, mask, (0, seen.layer), partial(load, seen.layer, seen.probe))
        for seen in observe(runner, [tokens], tokens.count, 0)
    }


def plan(folder, layers, method, kept, keep_router=False):
    planned = {index: plan_layer(method, layer, kept, keep_router) for index, layer in layers.items()}
    alignments = {index: orders for index, (_, orders) in planned.items() if orders is not None}
    source = Weights(folder)
    mtp = {n: plan_unobserved_layer(source, n, kept) for n in source.layout.mtp_layers}
    layer_plans = {index: layer_plan for index, (layer_plan, _) in planned.items()}
    return PlannedExperts(
        source, Plan(experts=8 if keep_router else kept, layers=layer_plans, mtp_layers=mtp), alignments
    )


def write(planned, folder):
    write_checkpoint(planned, folder, {"settings": {}})
    return folder


def with_weights(layer, weights):
    """Return the same evidence, with other experts behind the probe."""
    experts = copy.deepcopy(layer.probed.run_all.args[0])
    experts.load_state_dict({"gate_up_proj": weights["gate_up"], "down_proj": weights["down"]}, assign=True)
    experts.requires_grad_(False)
    probe = replace(layer.probed.probe, logits=layer.probed.probe.inputs @ weights["router"].T)
    return replace(layer, load=lambda: ProbedLayer(probe, weights, partial(all_outputs, experts)))
