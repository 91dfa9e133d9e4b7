"""Check the arguments of the public functions, and raise Winnow's error for a bad one."""

from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.model import hub
from winnow.model.checkpoint.companions import MERGE_REMEDY, refuse_adapter
from winnow.model.checkpoint.weights import Weights

_ROUNDING = 2**-6  # two steps of bfloat16, in which a quantised weight may have been decoded
_BATCH_FORM = "a dataset spec, or a list of mappings with input_ids and attention_mask of [sequences, length]"


def require_type(name: str, value: object, expected: Any, remedy: str) -> None:
    if not isinstance(value, expected):
        raise WinnowError(f"{name} has the type {type(value).__name__}. {remedy}.")


def require_known(function: str, options: Mapping[str, object], known: Iterable[str]) -> None:
    if unknown := options.keys() - set(known):
        raise WinnowError(f"{min(unknown)} is no option of `{function}`. The options are: {', '.join(known)}.")


def model_folder(model: Any) -> Path:
    """Return the folder that a loaded model came from."""
    if getattr(model, "peft_config", None):
        raise WinnowError(f"The model has a LoRA or other adapter, which Winnow does not apply. {MERGE_REMEDY}.")
    require_type("model", model, PreTrainedModel, "Load it with transformers' from_pretrained")
    if not model.name_or_path:
        raise WinnowError("The model has no files to write from. Save it, and load it with from_pretrained.")
    if (folder := Path(model.name_or_path).expanduser()).is_dir():
        refuse_adapter(folder, f"model={model.name_or_path}")
        return folder
    commit = getattr(model.config, "_commit_hash", None) or hub.model_commit(model.name_or_path, None)
    hub.fetch_companions(model.name_or_path, commit)
    return hub.model_folder(model.name_or_path, commit)


def require_stored_weights(model: Any, original: Weights) -> None:
    """Refuse a model whose weights differ from its files by more than rounding, since the files are what is written."""
    loaded, stack = model.state_dict(), original.architecture.stack
    experts = (
        (f"{stack}.{layer}.{stored.tensor.name}", original.loaded(layer, role))
        for layer in original.architecture.moe_layers
        for role, stored in original.map.experts[layer].items()
    )
    others = original.others(lambda name: not original.architecture.is_in_tower(name))
    for name, stored in chain(others, experts):
        tensor = loaded.get(name)
        if tensor is None or tensor.is_meta or not tensor.is_floating_point() or tensor.itemsize < 2:
            continue  # offloaded, or quantised in memory
        stored = stored.to(tensor.dtype)
        if tensor.shape != stored.shape or not torch.allclose(tensor.cpu(), stored, rtol=_ROUNDING, atol=1e-7):
            raise WinnowError(
                f"The model's {name} is not the one in {original.folder}, as after training or merging an adapter. "
                "Save the model with save_pretrained, and load it from that folder."
            )


def checked_batches(batches: Any, vocabulary: int) -> list[Tokens]:
    """Return a user's batches on the host. They keep their padding, which may be on the left."""
    if isinstance(batches, Mapping | Tensor) or not isinstance(batches, Iterable):
        raise WinnowError(f"batches has the type {type(batches).__name__}. Give {_BATCH_FORM}.")
    checked = [_checked_batch(number, batch, vocabulary) for number, batch in enumerate(batches)]
    if not any(batch.count for batch in checked):
        raise WinnowError(f"batches: give at least one token, as {_BATCH_FORM}.")
    return checked


def _checked_batch(number: int, batch: Any, vocabulary: int) -> Tokens:
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
        raise WinnowError(f'batches[{number}] has no tensor of ids. Give {_BATCH_FORM}, as return_tensors="pt" does.')
    mask = batch.get("attention_mask", torch.ones_like(ids))
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        raise WinnowError(f"batches[{number}]: attention_mask must be a tensor of the shape {list(ids.shape)}.")
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise WinnowError(
            f"batches[{number}]: the token id {outside[0]} is outside the model's vocabulary of {vocabulary}. "
            "Check that the tokenizer belongs to the model."
        )
    return Tokens(ids.cpu(), mask.cpu())
