"""Run each tensor stage on a small model, and return numbers that show what it computed.

Each stage starts from the checkpoint, so that one's rounding can't change another's input.
"""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import torch
from torch import Tensor

from winnow.data.tokens import Tokens
from winnow.engine.compute import Compute
from winnow.engine.devices import CPU
from winnow.engine.experts import all_outputs
from winnow.engine.runner import LayerRunner
from winnow.evaluate.fidelity import divergence_by_token, final_states, head_logits
from winnow.evaluate.inference.decode.drafts import Draft, Sampler
from winnow.evaluate.inference.decode.schedule import complete
from winnow.evaluate.inference.load import load_model
from winnow.model.checkpoint.weights import Weights
from winnow.model.codecs.ggml.blocks import COLUMNS
from winnow.model.codecs.ggml.decode import decode, rescaled
from winnow.model.codecs.ggml.types import BLOCK_CODECS
from winnow.prune.checkpoint.apply import PlannedExperts
from winnow.prune.checkpoint.plan import LayerPlan, Plan
from winnow.prune.checkpoint.refit_files import write_refit_layer
from winnow.prune.methods.calibration import Weighted, split_sequences
from winnow.prune.methods.evidence import Evidence, ProbedLayer
from winnow.prune.methods.planner import plan_layer
from winnow.prune.observe.observer import observe
from winnow.prune.refit.layers import refit_layers
from winnow.quantise.containers.write import write_quantised
from winnow.quantise.gptq import Feedback
from winnow.quantise.llama_cpp.importance import squared_inputs
from winnow.quantise.llama_cpp.rounding import round_blocks
from winnow.quantise.sensitivity import measure_sensitivities
from winnow.store.saves import Saves


class Job:
    """A job holds a model, its tokens and what computes with them. Some sequences end in padding."""

    def __init__(self, folder: Path, compute: Compute, scratch: Path, sequences: int = 32, length: int = 64) -> None:
        self.weights, self.compute, self.scratch = Weights(folder), compute, scratch
        self.layout, self.kept = self.weights.layout, self.weights.layout.experts * 3 // 4
        ids = torch.randint(self.layout.vocabulary, (sequences, length), generator=torch.Generator().manual_seed(0))
        self.tokens = Tokens(ids, (torch.arange(length) < length - torch.arange(sequences)[:, None] % 2 * 5).long())

    def runner(self, folder: Path | None = None, **changes: object) -> LayerRunner:
        weights = Weights(folder) if folder else self.weights
        return LayerRunner(weights, replace(self.compute, **changes), self.new_folder(), self.tokens.input_ids.shape[1])

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))


def load(job: Job) -> Tensor:
    runner = job.runner()
    layers = (runner.build_layer(index) for index in range(runner.depth))
    return torch.cat([tensor.flatten().float() for layer in layers for tensor in layer.parameters()])


def observation(job: Job) -> Tensor:
    layers = observe(job.runner(), [job.tokens], 256, 0, compiles=job.compute.device != CPU)
    return torch.stack([seen.statistics.gated_norm_sum for seen in layers])


def plan(job: Job, method: str) -> Tensor:
    """Return the experts' scores, and not who stays: rounding may swap two that are nearly tied."""
    runner, scores = job.runner(), []
    for seen in observe(job.runner(device=CPU, dtype=torch.float32), [job.tokens], 256, 0):
        layer, probe = runner.build_layer(seen.layer), seen.probe.to(job.compute.device)
        probed = ProbedLayer(
            probe, job.weights.architecture.weights_of(layer), partial(all_outputs, runner.experts_of(layer))
        )
        unprotected = torch.zeros(job.layout.experts, dtype=torch.bool)
        evidence = Evidence(seen.statistics, job.layout.routing, unprotected, (0, 0), lambda probed=probed: probed)
        scores += sorted(plan_layer(method, evidence, job.kept)[0].scores)
    return torch.tensor(scores)


def refit(job: Job) -> Tensor:
    """Return the share of each layer's error that the refit removes."""
    layers = dict.fromkeys(job.layout.moe_layers, LayerPlan(keep=list(range(job.kept))))
    planned, gains = PlannedExperts(job.weights, Plan(experts=job.kept, layers=layers)), []
    folder, parts = job.new_folder(), split_sequences([Weighted.evenly(job.tokens)], job.tokens.input_ids.numel(), 0)
    for index, tensors, fit in refit_layers(job.runner(), planned, *parts):
        write_refit_layer(planned, folder, index, tensors)
        gains.append(1 - fit.error_share)
    return torch.tensor(gains)


def quantised(job: Job, format: str) -> Path:
    write_quantised(job.runner(), format, [Weighted.evenly(job.tokens)], folder := job.new_folder(), Saves())
    return folder


def quantise(job: Job, format: str) -> Tensor:
    """Return the error of the first layer's experts, and not their codes: one that flips changes those after it."""
    first = job.layout.moe_layers[0]
    before, after = (weights.experts(first) for weights in (job.weights, Weights(quantised(job, format))))
    return torch.stack([(after[role] - before[role]).norm() for role in ("gate_up", "down")])


def round_ggml(job: Job) -> Tensor:
    """Return the log of each ggml type's output error. Its matrices are made up, since they must be 256 wide."""
    generator, errors = torch.Generator().manual_seed(0), []
    weights, inputs = (torch.randn(2, rows, 256, generator=generator) for rows in (64, 512))
    feedback = Feedback((inputs.mT @ inputs).to(job.compute.device), COLUMNS)
    for name, codec in BLOCK_CODECS.items():
        packed = round_blocks(codec, weights.to(job.compute.device), feedback)[0].cpu().numpy()
        values = torch.from_numpy(gguf.dequantize(packed, gguf.GGMLQuantizationType[name]))
        errors.append(((values - weights) @ inputs.mT).norm())
    return torch.stack(errors).log()


def decode_ggml(job: Job) -> Tensor:
    """Return each ggml type's rescaled weights, from bytes that the CPU has rounded."""
    weights = torch.randn(1, 16, 256, generator=torch.Generator().manual_seed(0))
    feedback, factors = Feedback(torch.eye(256)[None], COLUMNS), torch.linspace(0.5, 2, 16).to(job.compute.device)
    packed = {name: round_blocks(codec, weights, feedback)[0][0] for name, codec in BLOCK_CODECS.items()}
    return torch.cat([decode(name, rescaled(name, rows.to(factors.device), factors)) for name, rows in packed.items()])


def sensitivity(job: Job) -> Tensor:
    return torch.tensor([*measure_sensitivities(job.runner(), Weighted.evenly(job.tokens), 0, "sensitivity").values()])


def importance(job: Job) -> Tensor:
    sums = squared_inputs(job.runner(), [(job.tokens, 1)], None, "importance")
    return torch.cat([sums[name].flatten() for name in sorted(sums)])


def fidelity(job: Job) -> Tensor:
    """Return each prediction's KL to the one before it, which is far above rounding."""
    runner = job.runner()
    states = final_states(runner, {"": job.tokens}, "fidelity")[""]
    return divergence_by_token(runner.logits, states, head_logits(runner.logits, states.roll(1, 0)), job.tokens)["kl"]


def generate(job: Job) -> Tensor:
    drafts = [Draft(row[: 20 + number]) for number, row in enumerate(job.tokens.input_ids[:5].tolist())]
    model = load_model(job.weights, job.compute)
    for _ in complete(model, drafts, Sampler(lambda _: False, 8), cache_tokens=1000, batch_tokens=512):
        pass  # the drafts are filled in place
    return torch.tensor([draft.tokens for draft in drafts])


STAGES = {
    "load": load,
    "observe": observation,
    **{f"plan {method}": partial(plan, method=method) for method in ("reconstruct", "razor", "ream")},
    "refit": refit,
    **{f"quantise {format}": partial(quantise, format=format) for format in ("int4", "nvfp4", "fp8")},
    "round ggml": round_ggml,
    "decode ggml": decode_ggml,
    "sensitivity": sensitivity,
    "importance": importance,
    "fidelity": fidelity,
    "generate": generate,
}
