"""Run a checkpoint one decoder layer at a time, in transformers' stock classes."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.models.compute import Compute
from winnow.models.families import LAYERS
from winnow.models.seam import fastest_implementation
from winnow.models.weights import ExpertWeights, Weights

_ACTIVATIONS_SHARE = 0.1  # of the memory, for the tokens that pass through the layers together

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Batch:
    """A batch's residual stream, between two layers."""

    hidden: Tensor  # [sequences, length, D]
    mask: Tensor  # [sequences, length], true where there is no padding
    calls: list[Call]  # per layer, what the model passes beside the stream: masks, rotary embeddings

    def through(self, index: int, layer: nn.Module) -> Self:
        args, kwargs = self.calls[index]
        with torch.no_grad():
            return replace(self, hidden=layer(self.hidden, *args, **kwargs))


class LayerRunner:
    """Layers are read from safetensors when they are needed, and stay loaded if the whole model fits.

    The stock model around them does all else, so no architecture's masks, scaling or head are rewritten here.
    """

    def __init__(self, weights: Weights, compute: Compute) -> None:
        self.weights = weights
        self.compute = compute
        self._resident: dict[int, nn.Module] = {}
        self._shell = build_empty_model(weights, compute.dtype)
        self._shell.config._experts_implementation = fastest_implementation(compute.device)
        self._layer_classes = [type(layer) for layer in self._shell.get_submodule(LAYERS)]
        self._stand_ins = [_StandIn() for _ in self._layer_classes]
        self._shell.set_submodule(LAYERS, nn.ModuleList(self._stand_ins))
        state = weights.outer_state()
        if self._shell.config.tie_word_embeddings:
            for tied, source in self._shell._tied_weights_keys.items():
                state.setdefault(tied, state[source])
        self._load(self._shell, state, "the model")

    @property
    def depth(self) -> int:
        return len(self._layer_classes)

    def waves(self, tokens: Tokens) -> Iterator[list[Batch]]:
        """The tokens, embedded, in lots small enough to be held between layers."""
        token_bytes = self._shell.config.hidden_size * self.compute.dtype.itemsize
        for wave in tokens.split(int(_ACTIVATIONS_SHARE * self.compute.memory_bytes / token_bytes)):
            yield self.embed(wave)

    def embed(self, tokens: Tokens) -> list[Batch]:
        batches = []
        for batch in tokens.split(self.compute.batch_tokens):
            ids, mask = batch.input_ids.to(self.compute.device), batch.attention_mask.to(self.compute.device)
            with torch.no_grad():
                self._shell.base_model(input_ids=ids, attention_mask=mask, use_cache=False)
            batches.append(Batch(self._stand_ins[0].given, mask.bool(), [s.call for s in self._stand_ins]))
        return batches

    def layer(self, index: int) -> nn.Module:
        layer = self._resident.get(index) or self.build_layer(index)
        if self.compute.holds(self.weights.layout.parameters):
            self._resident[index] = layer
        return layer

    def build_layer(self, index: int, experts: ExpertWeights | None = None) -> nn.Module:
        """A new decoder layer, with `experts` in place of its own if given."""
        config = copy.deepcopy(self._shell.config)
        if experts is not None:
            setattr(config, self.weights.layout.family.count_keys[0], len(experts["router"]))
        with init_empty_weights(include_buffers=False):
            layer = self._layer_classes[index](config, index)
        self._load(layer, self.weights.layer_state(index, experts), f"layer {index}")
        return layer

    def experts_of(self, layer: nn.Module) -> Any:
        """The module that calls the experts seam."""
        return layer.get_submodule(self.weights.layout.family.tensors["down"].loaded.rpartition(".")[0])

    def logits(self, hidden: Tensor) -> Tensor:
        """The head's output for the last layer's, [T, D] -> [T, vocabulary]."""
        self._stand_ins[-1].answer = hidden[None].to(self.compute.device, self.compute.dtype)
        try:
            with torch.no_grad():
                ids = torch.zeros(1, len(hidden), dtype=torch.long, device=self.compute.device)
                return self._shell(input_ids=ids, use_cache=False).logits[0]
        finally:
            self._stand_ins[-1].answer = None

    def check_finite(self, index: int, batches: list[Batch]) -> None:
        finite = [(batch.hidden.isfinite().all(-1) | ~batch.mask).all() for batch in batches]
        if not torch.stack(finite).all():
            raise WinnowError(
                f"Layer {index} of {self.weights.folder} gives NaN or infinity in {self.compute.dtype_name}. "
                "Try dtype=float32; if that fails too, the weights are damaged."
            )

    def _load(self, module: nn.Module, state: dict[str, Tensor], what: str) -> None:
        # As in from_pretrained: rounding a router's bias would change its choices.
        precise = self._shell._keep_in_fp32_modules_strict or ()
        cast = {
            name: tensor.to(
                self.compute.device, torch.float32 if any(p in name for p in precise) else self.compute.dtype
            )
            for name, tensor in state.items()
        }
        missing = module.load_state_dict(cast, strict=False, assign=True).missing_keys
        if missing:
            raise WinnowError(f"{self.weights.folder} lacks {missing[0]} of {what}. Download or copy it again.")
        module.to(self.compute.device).eval().requires_grad_(False)


def build_empty_model(weights: Weights, dtype: torch.dtype) -> Any:
    """The checkpoint's stock model, with parameters that take no memory."""
    config = AutoConfig.from_pretrained(weights.folder, trust_remote_code=False, output_router_logits=False)
    with init_empty_weights(include_buffers=False):
        return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)


class _StandIn(nn.Module):
    """Takes a decoder layer's place in the model, to learn what the model passes to that layer."""

    given: Tensor
    call: Call
    answer: Tensor | None = None

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.given, self.call = hidden, (args, kwargs)
        return hidden if self.answer is None else self.answer
