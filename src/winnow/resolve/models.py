"""From a model's name to its commit, or to the digests of its files."""

from pathlib import Path

from winnow import hub
from winnow.architecture.feasibility import kept_experts
from winnow.architecture.layout import Layout
from winnow.config import Settings
from winnow.data.paths import looks_like_path
from winnow.errors import WinnowError
from winnow.formats.headers import CONFIG, any_weight_files, companion_files
from winnow.methods.catalog import check_method
from winnow.resolve.layouts import layout_of
from winnow.resolve.pins import Pins
from winnow.resolve.run import Model, Original, results_folder
from winnow.storage import fingerprint

_TOKENIZER_WORDS = ("token", "tekken", "vocab", "merges", "chat_template", ".model")


def resolve_original(settings: Settings, pins: Pins) -> Original:
    name, folder = settings.model, Path(settings.model).expanduser()
    commit = _commit("model", name, settings.revision, pins)
    if not commit and settings.revision:
        raise WinnowError(f"revision={settings.revision}: model={name} is a folder, which has none. Unset it.")
    if not commit and results_folder(settings).resolve().is_relative_to(folder.resolve()):
        raise WinnowError(f"results={settings.results} lies inside model={name}. Choose a folder outside it.")
    layout = _feasible_layout(settings, commit, pins)  # before the weights are hashed, which can take minutes
    return Original(**dict(_model(name, commit, pins)), layout=layout)


def resolve_compared(given: str, pins: Pins) -> Model:
    name, _, revision = (given, "", "") if Path(given).expanduser().is_dir() else given.partition("@")
    return _model(name, _commit("compare", name, revision or None, pins), pins)


def _commit(key: str, name: str, revision: str | None, pins: Pins) -> str | None:
    """None for a folder."""
    if (folder := Path(name).expanduser()).is_dir():
        if not (folder / CONFIG).is_file():
            raise WinnowError(
                f"{key}={name}: the folder has no {CONFIG}. Give the folder of a transformers checkpoint."
            )
        return None
    if looks_like_path(name):
        raise WinnowError(f"{key}={name}: no such folder. Give a checkpoint's folder, or a Hub id such as org/name.")
    return pins.once(f"model {name}@{revision}", lambda: hub.model_commit(name, revision, key))


def _model(name: str, commit: str | None, pins: Pins) -> Model:
    if commit:
        return Model(name=name, commit=commit, weights=commit, tokenizer=commit, generation=commit, companions=commit)
    folder = Path(name).expanduser()

    def digest(names: list[str]) -> str:
        return fingerprint(dict(zip(names, pins.digests(folder / file for file in names).values(), strict=True)))

    companions = companion_files(folder)
    return Model(
        name=name,
        commit=None,
        weights=digest([CONFIG, *any_weight_files(folder), *(file for file in companions if file.endswith(".py"))]),
        tokenizer=digest([file for file in companions if any(word in file for word in _TOKENIZER_WORDS)]),
        generation=digest([file for file in companions if file == "generation_config.json"]),
        companions=digest(companions),
    )


def _feasible_layout(settings: Settings, commit: str | None, pins: Pins) -> Layout:
    layout = layout_of(settings.model, commit, settings.trust_remote_code, pins)
    for ratio in settings.ratio:
        kept_experts(layout, ratio, settings.multiple_of)
    for method in settings.method:
        check_method(layout, method)
    return layout
