"""Plan a smaller model from an observation, refit it if the method says so, and write it."""

import os
import tempfile
import warnings
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from winnow.api.arguments import require_known, require_type
from winnow.api.observing import Observation, decoder_layers
from winnow.engine.compute import choose_compute
from winnow.engine.devices import free_device_bytes
from winnow.engine.experts import all_outputs
from winnow.engine.runner import LayerRunner
from winnow.errors import WinnowError
from winnow.model.architecture.feasibility import kept_experts
from winnow.prune.checkpoint.apply import PlannedExperts
from winnow.prune.checkpoint.write import library_versions, write_checkpoint
from winnow.prune.methods.catalog import best_method, check_method, find_method, split_method
from winnow.prune.methods.evidence import ProbedLayer
from winnow.prune.methods.planner import PlanOptions, plan_model
from winnow.prune.refit.write import write_refit
from winnow.report.card import write_card
from winnow.run.config.settings import MACHINE_KEYS, Settings, load_settings
from winnow.store.saves import Saves

_BEST = "auto"
_OPTIONS = (
    *("protect", "multiple_of", "merge_keep_router", "mtp", "seed"),
    *("refit_tokens", "device", "max_memory_gb", "max_host_memory_gb"),
)


@dataclass(frozen=True)
class Planned:
    """What `plan` decided. Only `keep` is public."""

    _experts: PlannedExperts
    _record: dict[str, Any]  # for winnow.json
    _refit_files: tempfile.TemporaryDirectory[str] | None = field(default=None, repr=False)  # deleted with this
    _chat_template: str | None = field(default=None, repr=False)

    @property
    def keep(self) -> dict[int, list[int]]:
        """By decoder layer index, the original ids of the experts that stay."""
        return {index: layer.keep for index, layer in self._experts.plan.layers.items()}


def plan(observation: Observation, ratio: float = 0.25, method: str = _BEST, **options: Any) -> Planned:
    """Decide which experts stay, and refit them if `method` ends in +refit. `options` are config keys.

    The default method is the best that the model and the data allow, and the default seed is the observation's.
    """
    require_type("observation", observation, Observation, "Give what `observe` returned")
    require_known("plan", options, _OPTIONS)
    observed = observation._record["settings"]
    unable, is_default = observation._source.layout.unable, method == _BEST
    method = best_method(unable) if is_default else method
    given = {"model": observed["model"], "seed": observed["seed"], "ratio": ratio, "method": method, **options}
    # The data is drawn already, so these two only pass the config's checks.
    settings = load_settings(given | {"dataset": "batches:2", "seq_len": 2})
    if len(settings.ratio) > 1 or len(settings.method) > 1:
        raise WinnowError(f"ratio={ratio}, method={method}: `plan` takes one of each. Call it once for each pair.")
    (ratio,), (method,) = settings.ratio, settings.method
    check_method(observation._source.layout, method)
    if "refit" in split_method(method)[1] and (fault := _refit_data_fault(observation, settings)):
        if not is_default:
            raise WinnowError(fault)
        method = best_method({*unable, "refit"})
        warnings.warn(f"The method is {method}, since the data rules out a refit: {fault}", stacklevel=2)
    if find_method(method).reads_added_text and "dataset" in observed:
        observed = observed | {"add_general_text": bool(observation._with_added_text)}
        observation = observation._with_added_text or observation
    planner, later_steps = split_method(method)
    experts = _planned_experts(observation, planner, ratio, settings)
    recipe = observed | settings.model_dump(include=options.keys() - MACHINE_KEYS - {"seed"})
    recipe |= {"ratio": ratio, "method": method}
    recipe |= {"plan_seed": settings.seed} if settings.seed != observed["seed"] else {}
    record = {**observation._record, "settings": recipe, "versions": library_versions(), "token_files": []}
    planned = _refitted(observation, experts, settings, record) if "refit" in later_steps else Planned(experts, record)
    return replace(planned, _chat_template=observation._chat_template)


def write(planned: Planned, folder: str | Path) -> Path:
    """Write the smaller checkpoint from the original's files. Changes to the loaded model's weights are not in it."""
    require_type("planned", planned, Planned, "Give what `plan` returned")
    require_type("folder", folder, str | os.PathLike, "Give the path of a new or empty folder")
    folder = Path(folder).expanduser().absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise WinnowError(f"{folder} is not empty. Choose another folder.")
    card = partial(write_card, original=planned._experts.source.folder, layout=planned._experts.source.layout)
    write_checkpoint(planned._experts, folder, planned._record, chat_template=planned._chat_template, finish=card)
    return folder


def _planned_experts(observation: Observation, method: str, ratio: float, settings: Settings) -> PlannedExperts:
    original = observation._source

    def probed(index: int) -> ProbedLayer:
        layer = decoder_layers(observation._model, original)[index]
        experts = layer.get_submodule(original.architecture.experts_path)
        probe = observation._layers[index].probe
        if find_method(method).weights_answers and observation._weights_in_probe is not None:
            probe = replace(probe, weight=observation._weights_in_probe.in_layer(index))
        probe = probe.to(device := experts.down_proj.device)
        weights = original.architecture.weights_of(layer)
        return ProbedLayer(probe, weights, partial(all_outputs, experts), free_device_bytes(device))

    with torch.no_grad():
        decided, alignments = plan_model(
            method,
            kept_experts(original.layout, ratio, settings.multiple_of),
            original.layout,
            PlanOptions(settings.protect, settings.merge_keep_router, settings.mtp, settings.seed),
            statistics=lambda index: observation._layers[index].statistics.cpu(),
            routed=observation.routed_tokens.__getitem__,
            probed=probed,
            source=lambda: original,
        )
    return PlannedExperts(original, decided, alignments)


def _refit_data_fault(observation: Observation, settings: Settings) -> str | None:
    need = "+refit needs two sequences, one to fit on and one to check the fit"
    if sum(len(tokens) for tokens, _ in observation._calibration) < 2:
        return f"method={settings.method[0]}: {need}. Observe more, or leave out +refit."
    if settings.refit_tokens < (least := 2 * _sequence_length(observation)):
        return f"refit_tokens={settings.refit_tokens}: {need}. Raise it to {least} or more."
    return None


def _sequence_length(observation: Observation) -> int:
    return max(tokens.input_ids.shape[1] for tokens, _ in observation._calibration)


def _refitted(observation: Observation, experts: PlannedExperts, settings: Settings, record: dict[str, Any]) -> Planned:
    """Run the refit on layers that are read from the original's files, so that the loaded model stays as it is."""
    model, layout = observation._model, observation._source.layout
    compute = choose_compute(
        layout.dtype,
        layout.parameters,
        str(model.dtype).removeprefix("torch."),
        settings.device or str(model.device),
        max_memory_gb=settings.max_memory_gb,
        max_host_memory_gb=settings.max_host_memory_gb,
    )
    files = tempfile.TemporaryDirectory(prefix="winnow-refit-")
    folder, options = Path(files.name), {"refit_tokens": settings.refit_tokens, "seed": settings.seed}
    with tempfile.TemporaryDirectory(prefix="winnow-") as scratch, torch.no_grad():
        runner = LayerRunner(observation._source, compute, Path(scratch), _sequence_length(observation))
        fit = write_refit(runner, experts, observation._calibration, folder, Saves(), description="refit", **options)
    return Planned(replace(experts, refit_folder=folder), record | {"refit": fit}, files)
