"""Observe the experts of a model that is already loaded."""

import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from winnow.api.arguments import checked_batches, model_folder, require_known, require_stored_weights
from winnow.data.sources import self_generated
from winnow.data.sources.spec import parse_spec
from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.model.architecture.llama4 import use_experts_interface
from winnow.model.checkpoint.weights import Weights
from winnow.prune.methods.calibration import ProbeWeights, Weighted, load_weighted, weights_in_probe
from winnow.prune.observe.probe import probe_weights
from winnow.prune.observe.watch import Seen, fastest_measure, watching
from winnow.run.config.settings import Settings, load_settings
from winnow.run.jobs.sampling import draw_calibration
from winnow.run.resolve.templates import TemplateChoice, base_model_notice, choose_template
from winnow.store.files import read_tensor_record
from winnow.store.pins import Pins

_DATASET_OPTIONS = (
    *("seq_len", "batch_size", "packing", "columns", "text_rows", "max_download_gb"),
    *("decontaminate", "benchmark_data", "batch_tokens", "chat_template", "add_general_text"),
)
_BATCH_TOKENS = 4096  # a loaded model has little memory to spare


@dataclass(frozen=True)
class Observation:
    """What `observe` saw. Only `routed_tokens` is public."""

    _model: Any
    _source: Weights
    _layers: dict[int, Seen]
    _calibration: list[Weighted]  # for each source
    _weights_in_probe: ProbeWeights | None  # None for batches, whose answers are not known
    _record: dict[str, Any]  # the entries of winnow.json that say what was observed
    _chat_template: str | None = None
    _with_added_text: "Observation | None" = None  # if `add_general_text` added any

    @property
    def routed_tokens(self) -> dict[int, list[int]]:
        """By decoder layer index, the tokens that each expert saw."""
        return {index: seen.statistics.count.tolist() for index, seen in self._layers.items()}


class _Mix(NamedTuple):
    sources: dict[str, Weighted]
    record: dict[str, Any]


def observe(
    model: Any,
    batches: str | Iterable[Mapping[str, Tensor]],
    *,
    probe_tokens: int = 4096,
    seed: int = 42,
    **options: Any,
) -> Observation:
    """Run a model from `from_pretrained` on calibration data, and record what its experts do.

    `batches` is a dataset spec such as "chats.jsonl:256", whose `options` are config keys such as `seq_len`.
    Or it holds mappings with `input_ids` and, if they are padded, `attention_mask`.
    """
    require_known("observe", options, _DATASET_OPTIONS)
    folder, has_code = model_folder(model), not type(model).__module__.startswith("transformers.")
    original = Weights(folder, trust_remote_code=has_code)
    options = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in options.items()}
    given = {"model": str(folder), "trust_remote_code": has_code, "seed": seed, **options}
    if not isinstance(probe_tokens, int) or probe_tokens < 1:
        raise WinnowError(f"probe_tokens={probe_tokens}: give a whole number above 0.")
    template, is_spec = TemplateChoice(), isinstance(batches, str)
    if isinstance(batches, str):
        settings = load_settings(given | {"dataset": batches})
        mixes, template = _drawn(settings, original)
        most = settings.batch_tokens or _BATCH_TOKENS
        sources = {name: list(tokens.split(most)) for name, (tokens, _) in mixes[-1].sources.items()}
    elif options:
        raise WinnowError(f"{min(options)} applies only to a dataset spec. Leave it out, or give one for `batches`.")
    else:
        settings = load_settings(given | {"dataset": "batches:1"})
        sources = {"batches": checked_batches(batches, original.layout.vocabulary)}
        evenly = Weighted.evenly(_padded_on_the_right(sources["batches"]))
        mixes = [_Mix({"batches": evenly}, {"settings": {"seed": settings.seed}})]
    decoder_layers(model, original)  # which refuses another class
    require_stored_weights(model, original)
    is_local = Path(model.name_or_path).expanduser().is_dir()
    used = {"model": model.name_or_path} | ({} if is_local else {"revision": folder.name})
    used |= {"dtype": str(model.dtype).removeprefix("torch."), "probe_tokens": probe_tokens}
    use_experts_interface(model)
    seen = {name: _watch(model, original, source, probe_tokens, settings.seed) for name, source in sources.items()}

    def observation(mix: _Mix) -> Observation:
        layers, calibration = reduce(_added, map(seen.__getitem__, mix.sources)), list(mix.sources.values())
        in_probe = weights_in_probe(calibration, probe_tokens, settings.seed) if is_spec else None
        record = mix.record | {"settings": mix.record["settings"] | used}
        return Observation(model, original, layers, calibration, in_probe, record, template.chat_template)

    named, *with_added_text = map(observation, mixes)
    return replace(named, _with_added_text=next(iter(with_added_text), None))


def decoder_layers(model: Any, original: Weights) -> dict[int, Any]:
    try:
        return dict(enumerate(model.get_submodule(original.architecture.stack)))
    except AttributeError as error:
        raise WinnowError(f"Load the model as {type(original.architecture.model).__name__}.") from error


def _drawn(settings: Settings, original: Weights) -> tuple[list[_Mix], TemplateChoice]:
    """Return the spec's sources, and then the same with the added text, if there is any."""
    if any(source.name == self_generated.NAME for source in parse_spec(settings.dataset)):
        raise WinnowError(
            f"{self_generated.NAME} would load the model a second time. Run `winnow sample` with it, and give the "
            "tensors of its token file as batches."
        )
    with tempfile.TemporaryDirectory(prefix="winnow-") as results:
        template = choose_template(settings.chat_template, settings.model, None, Pins(Path(results)))
        if template.lacks_template:
            warnings.warn(base_model_notice(settings.model), stacklevel=3)
        named, every = draw_calibration(settings, original.layout, Path(results))
        for source, path in named.token_files.items():
            for text in read_tensor_record(path)["warnings"]:
                warnings.warn(f"{source}: {text}.", stacklevel=3)
        return [
            _Mix(dict(zip(files, load_weighted(dict.fromkeys(files.values(), 1.0)), strict=True)), record)
            for files, record in ([named] if named == every else [named, every])
        ], template


def _padded_on_the_right(batches: list[Tokens]) -> Tokens:
    rows = (row for batch in batches for row in zip(batch.input_ids, batch.attention_mask, strict=True))
    sequences = [ids[mask.bool()].tolist() for ids, mask in rows if mask.any()]
    return Tokens.padded(sequences, max(map(len, sequences)), pad_id=0)


def _watch(model: Any, original: Weights, batches: list[Tokens], probe_tokens: int, seed: int) -> dict[int, Seen]:
    """Return what each layer sees of one source."""
    masks = torch.nn.utils.rnn.pad_sequence([row for batch in batches for row in batch.attention_mask], True)
    in_probe = probe_weights(masks, probe_tokens, seed).split([len(batch) for batch in batches])
    layers, measure = decoder_layers(model, original), fastest_measure(model.device)

    def watch(batch: Tokens, weights: Tensor) -> dict[int, Seen]:
        ids, mask = batch.input_ids.to(model.device), batch.attention_mask.to(model.device)
        chosen = weights[:, : ids.shape[1]]
        with torch.no_grad(), watching(original.architecture, layers, mask, chosen, measure) as seen:
            model.base_model(input_ids=ids, attention_mask=mask, use_cache=False)
        return seen

    return reduce(_added, map(watch, batches, in_probe))


def _added(first: dict[int, Seen], second: dict[int, Seen]) -> dict[int, Seen]:
    return {index: first[index] + second[index] for index in first}
