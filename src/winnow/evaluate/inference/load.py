"""Load a whole model for generation: one that Winnow can compress, or any other that transformers knows."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from threading import Lock
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from winnow.engine.backends import fastest_implementation
from winnow.engine.budget import auto_batch_tokens, bytes_per_token, saturating_tokens
from winnow.engine.compute import Compute
from winnow.engine.devices import make_current
from winnow.engine.experts import pack_experts
from winnow.engine.input_rounding import round_inputs
from winnow.errors import ModelFault, Unsupported, WinnowError, first_line, naming_model
from winnow.evaluate.inference.decode.attention import DECODE_ATTENTION
from winnow.evaluate.inference.decode.rows import has_plain_cache
from winnow.evaluate.inference.decode.schedule import cache_bytes_per_token
from winnow.model.architecture.layout import Shape
from winnow.model.architecture.llama4 import is_llama4
from winnow.model.architecture.stock import empty_model, stock_config
from winnow.model.checkpoint.headers import CONFIG, any_weight_files, read_headers, read_json
from winnow.model.checkpoint.weights import Weights

log = logging.getLogger(__name__)

_MOST_FULL = 0.9  # of each GPU's memory, for weights
CACHE_SHARE = 0.7  # of the memory that the weights leave
_USUAL_PROMPT = 512  # tokens


@dataclass(frozen=True)
class Stored:
    """Stored holds what is known of a model before it is loaded, and the function that loads it."""

    dtype: str
    parameters: int
    size_bytes: int
    context_length: int | None
    shape: Shape
    load: Callable[[Compute], Any]
    runs_by_layer: bool = False  # in the layer runner too

    def fits(self, compute: Compute) -> bool:
        return _fits_one_device(self.parameters * compute.dtype.itemsize, compute)

    def with_batch(self, compute: Compute, with_logits: bool = False) -> Compute:
        """Return `compute` with a batch that fits beside the weights and the key-value cache."""
        weights_bytes = self.parameters * compute.dtype.itemsize
        weights_bytes //= 1 if _fits_one_device(weights_bytes, compute) else 1 + len(compute.peers)
        taken = weights_bytes + (0 if with_logits else CACHE_SHARE * (compute.memory_bytes - weights_bytes))
        return with_batch(compute, self.shape, taken, _USUAL_PROMPT, with_logits)


@dataclass(frozen=True)
class _Unread:
    """Stands for a tensor until transformers indexes it, as safetensors' slices do, so no weight is held twice."""

    read: Callable[[], torch.Tensor]
    device: torch.device
    turn: AbstractContextManager[object]  # transformers asks from several threads, and decoding takes memory

    def __getitem__(self, index: Any) -> torch.Tensor:
        make_current(self.device)
        with self.turn:
            return self.read()[index]


def open_model(folder: Path, trust_remote_code: bool) -> Stored:
    """Describe the model in a folder without loading it.

    A model that Winnow can compress is checked against its config. Any other is left to transformers.
    """
    config = read_json(folder / CONFIG)
    with naming_model(folder):
        empty = empty_model(config, folder if trust_remote_code else None)
    context_length = getattr(empty.config.get_text_config(), "max_position_embeddings", None)
    files = [folder / name for name in any_weight_files(folder)]
    if not all(file.suffix == ".bin" for file in files):  # only transformers reads PyTorch's format
        try:
            weights = Weights(folder, trust_remote_code)
            layout = weights.layout
        except Unsupported as reason:
            _refuse_unused_experts(folder, empty)
            log.info("transformers alone will load this model, since Winnow could not compress it (%s)", reason)
        else:
            facts = (layout.dtype, layout.parameters, layout.size_bytes, context_length)
            return Stored(
                *facts, Shape.of(empty, layout.routing.top_k), partial(load_model, weights), runs_by_layer=True
            )
    size_bytes = sum(file.stat().st_size for file in files)
    dtype = config.get("dtype") or config.get("torch_dtype") or "float32"
    facts = (dtype, empty.num_parameters(), size_bytes, context_length)
    return Stored(*facts, Shape.of(empty), partial(_load_other, folder, empty))


def placement(needed_bytes: int, compute: Compute, name: object) -> dict[str, Any]:
    """Return `from_pretrained`'s arguments for one device if the weights fit there, or else for all of the job's."""
    if _fits_one_device(needed_bytes, compute):
        return {"device_map": compute.device}
    together = compute.memory_bytes * (1 + len(compute.peers))
    if compute.peers and needed_bytes <= _MOST_FULL * together:
        room = int(_MOST_FULL * compute.memory_bytes)
        return {"device_map": "balanced", "max_memory": dict.fromkeys([compute.device.index, *compute.peers], room)}
    devices = f"{1 + len(compute.peers)} devices have" if compute.peers else f"{compute.device} has"
    raise WinnowError(
        f"{name} needs {needed_bytes / 1e9:.3g} GB to generate in {compute.dtype_name}, and {devices} "
        f"{together / 1e9:.3g} GB (max_memory_gb). If that is the original, set baseline=false; "
        "otherwise raise the ratio, or set benchmarks=[] to measure fidelity alone."
    )


def load_model(weights: Weights, compute: Compute) -> Any:
    """Load a model that Winnow can compress, with the fastest experts and attention for its device."""
    architecture = weights.architecture
    arguments = placement(weights.layout.parameters * compute.dtype.itemsize, compute, weights.folder)
    config = stock_config(weights.config, architecture.code_folder)
    arguments |= {"config": config.get_text_config() if architecture.text_only else config, "dtype": compute.dtype}
    model_class = type(architecture.model)
    if weights.map.format:  # dequantised here, so that no format needs its kernels
        readers, turn = weights.dequantised(compute.dtype, compute.device), Lock()
        state = {name: _Unread(read, compute.device, turn) for name, read in readers.items()}
        model = model_class.from_pretrained(None, state_dict=state, **arguments)
        if (weights.folder / "generation_config.json").exists():
            model.generation_config = model.generation_config.from_pretrained(weights.folder)
    else:
        model = model_class.from_pretrained(weights.folder, **arguments)
    for index, layer in enumerate(model.get_submodule(architecture.stack)) if compute.rounds_inputs else ():
        round_inputs(layer, index, weights.map)
    if not is_llama4(architecture.experts_module):
        model.config.get_text_config()._experts_implementation = fastest_implementation(compute.device)
        if compute.device.type == "cpu":
            pack_experts(model, type(architecture.experts_module))
    return with_decode_attention(model)


def cache_tokens(model: Any, compute: Compute) -> int:
    """Return how many tokens' keys and values fit beside the loaded model."""
    devices = len({parameter.device for parameter in model.parameters()})
    spare_bytes = CACHE_SHARE * (devices * compute.memory_bytes - model.get_memory_footprint())
    return int(spare_bytes // cache_bytes_per_token(model))


def end_tokens(model: Any, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """Return the ids of the tokens that end an answer."""
    configured = model.generation_config.eos_token_id
    return {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])} - {None}


def _refuse_unused_experts(folder: Path, empty: Any) -> None:
    """Refuse stored experts if the config builds none. transformers would ignore them, and run what is left."""
    if any("expert" in name for name, _ in empty.named_modules()):
        return
    if stored := [name for name in read_headers(folder) if ".experts." in name]:
        with naming_model(folder):
            raise ModelFault(
                f"{min(stored)} is stored, but config.json describes a dense model. "
                "Check that config.json belongs to these weights."
            )


def _fits_one_device(needed_bytes: int, compute: Compute) -> bool:
    return needed_bytes <= compute.memory_bytes * (_MOST_FULL if compute.peers else 1)


def _load_other(folder: Path, empty: Any, compute: Compute) -> Any:
    arguments = placement(empty.num_parameters() * compute.dtype.itemsize, compute, folder)
    try:
        model, report = type(empty).from_pretrained(folder, dtype=compute.dtype, output_loading_info=True, **arguments)
    except (OSError, ValueError, RuntimeError, ImportError, EOFError, UnpicklingError) as error:
        raise WinnowError(f"{folder} can't be loaded: {first_line(error)} Check that transformers can.") from error
    if missing := report["missing_keys"]:  # transformers would draw them at random, and the model would score 0
        raise WinnowError(f"{folder} lacks the tensor {min(missing)}. Download or copy the model again.")
    return with_decode_attention(model)


def with_decode_attention(model: Any) -> Any:
    if has_plain_cache(model) and model.config._attn_implementation == "sdpa":
        model.set_attn_implementation(DECODE_ATTENTION)
    return model


def with_batch(compute: Compute, shape: Shape, weights_bytes: float, length: int, with_logits: bool = False) -> Compute:
    """Return `compute` with its batch chosen, unless the user has. `weights_bytes` are those on the device at once.

    This is for a model that is loaded whole. A sweep's batch comes from its budget.
    """
    if compute.batch_tokens:
        return compute
    on_cpu = compute.device.type == "cpu"
    token_bytes = bytes_per_token(shape, compute.dtype.itemsize, length, not on_cpu, with_logits)
    tokens = auto_batch_tokens(shape, on_cpu, compute.memory_bytes - weights_bytes, token_bytes)
    log.info(
        "batch_tokens=auto chose %d: %d keep the device busy, and each takes %.0f kB",
        *(tokens, saturating_tokens(shape, on_cpu), token_bytes / 1e3),
    )
    return replace(compute, batch_tokens=tokens)
