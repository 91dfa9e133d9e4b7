"""Resolve a model's name to its Hub commit, or to the digests of its files."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from winnow.data.files.paths import looks_like_path
from winnow.errors import WinnowError
from winnow.model import hub
from winnow.model.architecture.config import fp8_input_group, mlx_settings
from winnow.model.architecture.feasibility import kept_experts
from winnow.model.architecture.layout import Layout
from winnow.model.checkpoint.companions import SETTINGS_FILES, refuse_adapter
from winnow.model.checkpoint.headers import CONFIG, any_weight_files, companion_files, read_json, weightless_files
from winnow.model.resolved import Model, Original
from winnow.prune.methods.catalog import check_method
from winnow.quantise.formats import MLX
from winnow.run.config.settings import Settings
from winnow.run.resolve.compared_gguf import names_gguf, resolve_gguf
from winnow.run.resolve.layouts import layout_of
from winnow.run.resolve.run import results_folder
from winnow.run.resolve.templates import choose_template, from_files, shipped_template
from winnow.store.files import fingerprint
from winnow.store.pins import Pins

_TOKENIZER_WORDS = ("token", "tekken", "vocab", "merges", "chat_template", ".model")


_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "model_max_length")
_STRETCHING = ("yarn", "linear", "dynamic")  # the kinds of RoPE scaling whose factor multiplies the context


def resolve_original(settings: Settings, pins: Pins) -> Original:
    name, folder = settings.model, Path(settings.model).expanduser()
    commit = _commit("model", name, settings.revision, pins)
    if not commit and settings.revision:
        raise WinnowError(f"revision={settings.revision}: model={name} is a folder, which has none. Unset it.")
    if not commit and results_folder(settings).resolve().is_relative_to(folder.resolve()):
        raise WinnowError(f"results={settings.results} lies inside model={name}. Choose a folder outside it.")
    # These come before the weights are hashed, which can take minutes.
    check_length("seq_len", settings.seq_len, name, commit, pins)
    template = choose_template(settings.chat_template, name, commit, pins)
    layout = _feasible_layout(settings, commit, pins)
    return template.applied_to(Original(**dict(_model(name, commit, settings.trust_remote_code, pins)), layout=layout))


def resolve_opened(settings: Settings, original: Original, pins: Pins) -> Original:
    """Check the settings against a model that the caller has opened, and give it its chat template."""
    check_length("seq_len", settings.seq_len, original.name, original.commit, pins)
    return choose_template(settings.chat_template, original.name, original.commit, pins).applied_to(original)


def resolve_compared(given: str, original: Original, pins: Pins) -> Model:
    if names_gguf(given):
        return resolve_gguf(given, original, pins)
    name, _, revision = (given, "", "") if Path(given).expanduser().is_dir() else given.partition("@")
    commit = _commit("compare", name, revision or None, pins)
    model = shipped_template(name, commit, pins).applied_to(_model(name, commit, original.trust_remote_code, pins))
    if (family := from_files("MLX", [CONFIG], _mlx_family, name, commit, pins)["family"]) not in (None, *MLX.readable):
        raise WinnowError(
            f"compare={given}: Winnow can't read an MLX checkpoint of {family}, only of {', '.join(MLX.readable)}. "
            "Leave it out."
        )
    rounding = from_files("FP8 inputs", [CONFIG], _input_rounding, name, commit, pins)
    return model.model_copy(update=rounding | {"is_mlx": bool(family)})


def _mlx_family(folder: Path) -> dict[str, str | None]:
    config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    return {"family": config.get("model_type") if mlx_settings(config) else None}


def _input_rounding(folder: Path) -> dict[str, bool]:
    return {"rounds_inputs": (folder / CONFIG).is_file() and fp8_input_group(read_json(folder / CONFIG)) is not None}


def _commit(key: str, name: str, revision: str | None, pins: Pins) -> str | None:
    """Return the model's Hub commit, or None for a folder."""
    if (folder := Path(name).expanduser()).is_dir():
        refuse_adapter(folder, f"{key}={name}")
        if not (folder / CONFIG).is_file():
            raise WinnowError(
                f"{key}={name}: the folder has no {CONFIG}. Give the folder of a transformers checkpoint."
            )
        return None
    if key == "compare" and name.upper().endswith("-GGUF"):
        raise WinnowError(f"compare={name}: say which of its files to measure, as in {name}:Q4_K_M.")
    if folder.is_file() or re.search(r"[-.]gguf(:[\w.-]+)?$", name, re.IGNORECASE):
        raise WinnowError(
            f"{key}={name}: Winnow needs a transformers checkpoint, as a folder or a Hub id, and can't start from a "
            "GGUF or any other single file. Name the model that it was made from. A GGUF file can go in `compare`."
        )
    if looks_like_path(name):
        raise WinnowError(f"{key}={name}: no such folder. Give a checkpoint's folder, or a Hub id such as org/name.")
    commit = pins.once(f"model {name}@{revision}", lambda: hub.model_commit(name, revision, key))
    hub.refuse_cached_adapter(name, commit, key)
    return commit


def _model(name: str, commit: str | None, trust_remote_code: bool, pins: Pins) -> Model:
    if commit:
        digests = dict.fromkeys(("weights", "tokenizer", "generation", "companions"), commit)
        folder = hub.model_folder(name, commit) if hub.is_fetched(name, commit) else None
    else:
        digests = _digests(folder := Path(name).expanduser(), pins)
    digests["tokenizer"] = _with_trust(digests["tokenizer"], trust_remote_code, lambda: _has_code(name, commit), pins)
    file_bytes = sum((folder / file).stat().st_size for file in any_weight_files(folder)) if folder else None
    given = {"name": name, "commit": commit, "trust_remote_code": trust_remote_code}
    return Model.model_validate({**given, **digests, "file_bytes": file_bytes})


def _digests(folder: Path, pins: Pins) -> dict[str, str]:
    def digest(names: list[str]) -> str:
        return fingerprint(dict(zip(names, pins.digests(folder / file for file in names).values(), strict=True)))

    files = weightless_files(folder)  # a model's own code may read more than is copied
    described = [file for file in files if file in (*SETTINGS_FILES, "winnow.json")]
    return {
        "weights": digest([CONFIG, *any_weight_files(folder), *(file for file in files if file.endswith(".py"))]),
        "tokenizer": digest([file for file in files if any(word in file for word in _TOKENIZER_WORDS)]),
        "generation": digest([file for file in files if file == "generation_config.json"]),
        "companions": digest([*companion_files(folder), *described]),
    }


def _with_trust(digest: str, trust_remote_code: bool, has_code: Callable[[], bool], pins: Pins) -> str:
    """Return a tokenizer's digest, changed where `trust_remote_code` could give another tokenizer."""
    plain_trust = bool(pins.get(f"trust_remote_code {digest}"))  # which a stored folder's plain digest stands for
    if trust_remote_code == plain_trust or not pins.once(f"tokenizer code {digest}", has_code):
        return digest
    return fingerprint(digest, trust_remote_code)


def _has_code(name: str, commit: str | None) -> bool:
    """Return whether the tokenizer's config names a class of the repository's."""
    if commit:
        hub.fetch_companions(name, commit)
    config = hub.model_folder(name, commit) / "tokenizer_config.json"
    return config.exists() and "auto_map" in read_json(config)


def _feasible_layout(settings: Settings, commit: str | None, pins: Pins) -> Layout:
    layout = layout_of(settings.model, commit, settings.trust_remote_code, pins)
    if layout.quantisation == MLX.name:
        raise WinnowError(
            f"model={settings.model} is quantised for MLX. Name the model that it was made from, and put this one in "
            "`compare`."
        )
    uses_ratios = "ratio" in settings.model_fields_set or not settings.has_budget
    for ratio in filter(None, settings.ratio) if uses_ratios else ():
        kept_experts(layout, ratio, settings.multiple_of)
    for method in settings.method if "method" in settings.model_fields_set else ():
        check_method(layout, method)
    return layout


def check_length(key: str, length: int, name: str, commit: str | None, pins: Pins) -> None:
    """Refuse a setting that is longer than the model's context."""

    def read() -> int | None:
        return context_length(read_json(hub.model_folder(name, commit) / CONFIG))

    most = pins.once(f"context {name}@{commit}", read) if commit else read()
    if most and length > most:
        raise WinnowError(
            f"{key}={length}: model={name} has a context of {most:,} tokens, and its outputs beyond that mean "
            f"nothing. Set {key}={most} or less."
        )


def context_length(config: dict[str, Any]) -> int | None:
    """Return the most tokens that a config allows, if it says. RoPE scaling may have been added to it by hand."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    length = next((text[key] for key in _LENGTH_KEYS if isinstance(text.get(key), int)), None)
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    if not length or not isinstance(rope, dict) or rope.get("rope_type", rope.get("type")) not in _STRETCHING:
        return length
    factor, original = rope.get("factor"), rope.get("original_max_position_embeddings") or length
    return (
        max(length, int(factor * original)) if isinstance(factor, int | float) and isinstance(original, int) else length
    )
