"""Provide the models, tokens and clock that the tables share."""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import Qwen3MoeConfig

from winnow.data.tokens import Tokens
from winnow.engine.compute import Compute, choose_compute
from winnow.engine.devices import reuse_freed_memory
from winnow.engine.runner import LayerRunner
from winnow.model import hub
from winnow.model.checkpoint.weights import Weights
from winnow.model.synth.configs import tiny_config
from winnow.model.synth.write import synthesise

Rows = Iterator[tuple[str, str]]

QWEN_DEPTH = 48
_QWEN = {"hidden_size": 2048, "head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 4}
_QWEN |= {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}


def qwen_config(depth: int) -> Qwen3MoeConfig:
    return Qwen3MoeConfig(**_QWEN, num_hidden_layers=depth, vocab_size=151936, architectures=["Qwen3MoeForCausalLM"])


def granite_folder() -> Path:
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    commit = hub.model_commit(name, None)
    hub.fetch_companions(name, commit)
    hub.fetch_weights(name, commit)
    return hub.model_folder(name, commit)


@dataclass
class Setting:
    device: torch.device
    scratch: Path
    given: argparse.Namespace
    cpu_model: Callable[[], Path]

    def __post_init__(self) -> None:
        reuse_freed_memory()  # as in a job; the stock passes gain from it too

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @cached_property
    def model(self) -> Path:
        if self.on_cpu:
            return self.cpu_model()
        return synthesise(qwen_config(4).to_dict(), self.scratch / "qwen", "bfloat16").folder

    @cached_property
    def model_for_many_tokens(self) -> Path:
        """Return a model for millions of tokens, on which Granite would take a CPU hours."""
        return (
            self.small("qwen3_moe", hidden_size=128, moe_intermediate_size=64, num_hidden_layers=4)
            if self.on_cpu
            else self.model
        )

    def small(self, model_type: str, std: float = 0.02, **changes: object) -> Path:
        folder = self.scratch / f"{model_type}-{len(list(self.scratch.iterdir()))}"
        return synthesise(tiny_config(model_type, changes), folder, "bfloat16", std=std).folder

    def compute(self, weights: Weights) -> Compute:
        return choose_compute(weights.layout.dtype, weights.layout.parameters, device=str(self.device))

    def runner(self, folder: Path, length: int, **machine: Any) -> LayerRunner:
        weights = Weights(folder)
        return LayerRunner(weights, replace(self.compute(weights), **machine), self.scratch / "spill", length)

    def seconds(self, work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        if not self.on_cpu:
            torch.accelerator.synchronize()
        return time.perf_counter() - started


def random_tokens(runner: LayerRunner, sequences: int, length: int, seed: int = 0) -> Tokens:
    ids = torch.randint(
        runner.weights.layout.vocabulary, (sequences, length), generator=torch.Generator().manual_seed(seed)
    )
    return Tokens(ids, torch.ones_like(ids))
