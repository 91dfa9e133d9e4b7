"""Time the planning of one random layer, with Winnow's chunks of tokens and with small ones of a fixed size.

The default is DeepSeek-V3's shape, whose experts take 22.5 GB in bfloat16. `--shrink 8` suits a small CPU.
"""

import argparse
import time
from dataclasses import replace
from functools import partial

import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE

from winnow.engine.experts import all_outputs
from winnow.model.architecture.layout import Routing
from winnow.prune.methods.catalog import METHODS
from winnow.prune.methods.evidence import Evidence, ProbedLayer, tokens_per_chunk
from winnow.prune.methods.planner import plan_layer
from winnow.prune.observe.probe import Probe
from winnow.prune.observe.statistics import Statistics

SMALL_CHUNK_ELEMENTS = 2**24  # of the experts' outputs: 9 tokens at DeepSeek-V3's shape


def random_layer(given: argparse.Namespace) -> ProbedLayer:
    """Return DeepSeek-V3's experts in the given shape, with random weights and a random probe."""
    width, dtype = given.width // given.shrink, getattr(torch, given.dtype)
    sizes = {"hidden_size": width, "moe_intermediate_size": given.expert_width // given.shrink}
    with torch.device("meta"):
        experts = DeepseekV3MoE(DeepseekV3Config(n_routed_experts=given.experts, **sizes)).experts
    experts = experts.to(dtype).to_empty(device=given.device).requires_grad_(False)
    with torch.device(given.device):
        weights = {
            "gate_up": experts.gate_up_proj.normal_(std=width**-0.5),
            "down": experts.down_proj.normal_(std=0.02),
            "router": torch.randn(given.experts, width) * width**-0.5,
            "selection_bias": torch.randn(given.experts) * 0.01,
        }
        inputs, ones = torch.randn(given.tokens, width), torch.ones(given.tokens)
    probe = Probe(inputs.to(dtype), inputs @ weights["router"].T, ones, ones)
    free_bytes = None if given.device.type == "cpu" else torch.accelerator.get_memory_info(given.device)[0]
    return ProbedLayer(probe, weights, partial(all_outputs, experts), free_bytes)


def random_statistics(experts: int, width: int) -> Statistics:
    gates, norms = torch.rand(2, 64 * experts)
    return Statistics.of_pairs(torch.arange(64 * experts) % experts, gates, norms, norms, torch.randn(experts, width))


def timed_plan(given: argparse.Namespace, layer: ProbedLayer, statistics: Statistics) -> tuple[float, list[int]]:
    """Return the seconds to plan, and the experts that stay. A plan holds host values, so no work is left queued."""
    routing = Routing(top_k=given.top_k, groups=given.groups, top_groups=given.top_groups, scoring="sigmoid", scale=2.5)
    evidence = Evidence(statistics, routing, torch.zeros(given.experts, dtype=torch.bool), (0, 0), lambda: layer)
    start = time.perf_counter()
    plan, _ = plan_layer(given.method, evidence, given.experts - int(given.experts * given.ratio))
    return time.perf_counter() - start, plan.keep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    found = torch.accelerator.current_accelerator(check_available=True)
    parser.add_argument("--device", type=torch.device, default=found or torch.device("cpu"), help="where to plan")
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16", help="of the experts"
    )
    parser.add_argument("--method", choices=METHODS, default="reconstruct", help="how to plan")
    parser.add_argument("--ratio", type=float, default=0.5, help="the share of experts to remove")
    sizes = {
        "experts": (256, "in the layer"),
        "width": (7168, "of the residual stream"),
        "expert-width": (2048, "of an expert's hidden layer"),
        "top-k": (8, "experts per token"),
        "groups": (8, "of the router"),
        "top-groups": (4, "groups per token"),
        "tokens": (4096, "in the probe"),
        "shrink": (1, "divides both widths; the small chunks keep the size that they have at the full widths"),
    }
    for name, (default, meaning) in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=meaning)
    given = parser.parse_args()

    torch.manual_seed(0)
    layer, statistics = random_layer(given), random_statistics(given.experts, given.width // given.shrink)
    layer.run_all(layer.probe.inputs[:8], layer.logits[:8]).cpu()  # the first call loads the device's libraries
    chunks = {
        "Winnow's chunks": tokens_per_chunk(layer.weights["down"], given.tokens, layer.free_bytes),
        "Small chunks": max(1, SMALL_CHUNK_ELEMENTS // (given.experts * given.width)),
    }
    print(f"{given.method} on {given.device} in {given.dtype}, down projections {list(layer.weights['down'].shape)}")
    results = []
    for name, tokens in chunks.items():
        results.append(timed_plan(given, replace(layer, chunk_tokens=tokens), statistics))
        print(f"{name}, of {tokens} tokens: {results[-1][0]:.2f} s", flush=True)
    (seconds, keep), (small_seconds, small_keep) = results
    print(f"Small chunks take {small_seconds / seconds:.2f} times as long")
    print(f"The two plans share {len(set(keep) & set(small_keep))} of their {len(keep)} experts")


if __name__ == "__main__":
    main()
