"""Winnow in a notebook. The names in `__all__` are public; every other module may change.

seen = api.observe(model, batches)
api.write(api.plan(seen, ratio=0.25), "smaller")
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from winnow import hub
from winnow.architecture.feasibility import kept_experts
from winnow.architecture.llama4 import use_experts_interface
from winnow.checkpoint.apply import PlannedExperts
from winnow.checkpoint.write import library_versions, write_checkpoint
from winnow.config import load_settings
from winnow.errors import WinnowError
from winnow.formats.weights import Weights
from winnow.methods.catalog import REFIT, check_method
from winnow.methods.evidence import ProbedLayer
from winnow.methods.planner import PlanOptions, plan_model
from winnow.observe.measure import fastest_measure
from winnow.observe.probe import probe_weights
from winnow.observe.watch import Seen, watching
from winnow.runtime.experts import all_outputs

__all__ = ["Observation", "Planned", "WinnowError", "observe", "plan", "write"]


@dataclass(frozen=True)
class Observation:
    """What `observe` saw. Only `routed_tokens` is public."""

    _model: Any
    _source: Weights
    _layers: dict[int, Seen]

    @property
    def routed_tokens(self) -> dict[int, list[int]]:
        """By decoder layer index, the tokens that each expert saw."""
        return {index: seen.statistics.count.tolist() for index, seen in self._layers.items()}


@dataclass(frozen=True)
class Planned:
    """What `plan` decided. Only `keep` is public."""

    _experts: PlannedExperts
    _settings: dict[str, Any]

    @property
    def keep(self) -> dict[int, list[int]]:
        """By decoder layer index, the original ids of the experts that stay."""
        return {index: layer.keep for index, layer in self._experts.plan.layers.items()}


def observe(
    model: Any, batches: Iterable[Mapping[str, Tensor]], *, probe_tokens: int = 4096, seed: int = 42
) -> Observation:
    """Run a model from `from_pretrained` on batches with `input_ids` and, if they are padded, `attention_mask`."""
    source = Weights(_folder(model), trust_remote_code=not type(model).__module__.startswith("transformers."))
    given = [(own["input_ids"], own.get("attention_mask", torch.ones_like(own["input_ids"])).cpu()) for own in batches]
    if not given or any(ids.ndim != 2 or ids.shape != mask.shape for ids, mask in given):
        raise WinnowError("batches: give at least one, with input_ids and attention_mask of [sequences, length].")
    masks = torch.nn.utils.rnn.pad_sequence([row for _, mask in given for row in mask], batch_first=True)
    chosen = probe_weights(masks, probe_tokens, seed).split([len(ids) for ids, _ in given])
    use_experts_interface(model)
    layers, measure = _layers(model, source), fastest_measure(model.device)

    def watch(ids: Tensor, mask: Tensor, weights: Tensor) -> dict[int, Seen]:
        ids, mask = ids.to(model.device), mask.to(model.device)
        with torch.no_grad(), watching(source.architecture, layers, mask, weights[:, : ids.shape[1]], measure) as seen:
            model.base_model(input_ids=ids, attention_mask=mask, use_cache=False)
        return seen

    each = (watch(*batch, weights) for batch, weights in zip(given, chosen, strict=True))
    total = reduce(lambda first, second: {index: first[index] + second[index] for index in first}, each)
    return Observation(model, source, total)


def plan(observation: Observation, ratio: float = 0.25, method: str = "reap", **options: Any) -> Planned:
    """`options` are the config keys `protect`, `multiple_of`, `merge_keep_router`, `mtp` and `seed`."""
    model, source = observation._model, observation._source
    if unknown := options.keys() - {"protect", "multiple_of", "merge_keep_router", "mtp", "seed"}:
        raise WinnowError(f"{min(unknown)} is no option of `plan`. See its docstring.")
    if method.endswith(REFIT):
        raise WinnowError(f"method={method}: a refit needs the workflow. Run `winnow`, or leave out {REFIT}.")
    given = {"model": model.name_or_path, "ratio": ratio, "method": method, **options}
    settings = load_settings(given | {"dataset": "batches:1"})
    check_method(source.layout, method)

    def probed(index: int) -> ProbedLayer:
        layer = _layers(model, source)[index]
        experts = layer.get_submodule(source.architecture.experts_path)
        probe = observation._layers[index].probe.to(experts.down_proj.device)
        return ProbedLayer(probe, source.architecture.weights_of(layer), partial(all_outputs, experts))

    with torch.no_grad():
        made, alignments = plan_model(
            method,
            kept_experts(source.layout, ratio, settings.multiple_of),
            source.layout,
            PlanOptions(settings.protect, settings.merge_keep_router, settings.mtp, settings.seed),
            statistics=lambda index: observation._layers[index].statistics.cpu(),
            routed=observation.routed_tokens.__getitem__,
            probed=probed,
            source=lambda: source,
        )
    return Planned(PlannedExperts(source, made, alignments), given)


def write(planned: Planned, folder: str | Path) -> Path:
    """Write the smaller checkpoint from the original's files. Changes to the loaded model's weights are not in it."""
    folder = Path(folder).expanduser().absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise WinnowError(f"{folder} is not empty. Choose another folder.")
    write_checkpoint(
        planned._experts, folder, {"settings": planned._settings, "versions": library_versions(), "token_files": []}
    )
    return folder


def _layers(model: Any, source: Weights) -> dict[int, Any]:
    try:
        return dict(enumerate(model.get_submodule(source.architecture.stack)))
    except AttributeError as error:
        raise WinnowError(f"Load the model as {type(source.architecture.model).__name__}.") from error


def _folder(model: Any) -> Path:
    if not model.name_or_path:
        raise WinnowError("The model has no files to write from. Save it, and load it with from_pretrained.")
    if (folder := Path(model.name_or_path).expanduser()).is_dir():
        return folder
    commit = getattr(model.config, "_commit_hash", None) or hub.model_commit(model.name_or_path, None)
    hub.fetch_companions(model.name_or_path, commit)
    return hub.model_folder(model.name_or_path, commit)
