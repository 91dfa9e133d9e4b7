"""Turn settings into a run, refusing what can't work before anything heavy starts."""

from pathlib import Path

from winnow.config import Settings
from winnow.data.paths import looks_like_path
from winnow.errors import WinnowError
from winnow.evaluate.grade import SANDBOX_REMEDY
from winnow.evaluate.sandbox import sandbox_fault
from winnow.models.feasibility import check_method, kept_experts
from winnow.models.headers import CONFIG, companion_files, shard_names
from winnow.models.layout import Layout
from winnow.pipeline import hub
from winnow.pipeline.layouts import layout_of
from winnow.pipeline.pins import Pins
from winnow.pipeline.run import Model, Run, results_folder
from winnow.pipeline.sources import resolve_sources
from winnow.pipeline.task_files import TaskFiles
from winnow.storage import fingerprint

_TOKENIZER_WORDS = ("token", "vocab", "merges", "chat_template", ".model")


def resolve(settings: Settings) -> Run:
    pins = Pins(results_folder(settings))
    sources, heldout = resolve_sources(settings, pins)
    model = _model(settings, pins)

    task_files = TaskFiles(settings, pins)
    benchmarks = task_files.to_score()
    sources = [
        source.model_copy(update={"decontaminate": task_files.to_keep_out(source, benchmarks)}) for source in sources
    ]
    notices = task_files.notices
    fault = sandbox_fault() if benchmarks else None
    if fault and settings.allow_unsandboxed:
        notices.append(f"Generated code runs unconfined, since {fault} and allow_unsandboxed=true.")
    elif fault:
        notices.append(f"Grading waits for the sandbox: {fault}. The answers are kept. {SANDBOX_REMEDY}")
    return Run(
        settings=settings,
        model=model,
        sources=sources,
        heldout=heldout or sources,
        benchmarks=benchmarks,
        can_grade=not fault or settings.allow_unsandboxed,
        notices=notices,
    )


def _model(settings: Settings, pins: Pins) -> Model:
    name, folder = settings.model, Path(settings.model).expanduser()
    if folder.is_dir():
        return _local_model(settings, folder, pins)
    if looks_like_path(name):
        raise WinnowError(f"model={name}: no such folder. Give a checkpoint's folder, or a Hub id such as org/name.")
    commit = pins.once(f"model {name}@{settings.revision}", lambda: hub.model_commit(name, settings.revision))
    layout = _feasible_layout(settings, commit, pins)
    return Model(
        name=name, commit=commit, weights=commit, tokenizer=commit, generation=commit, companions=commit, layout=layout
    )


def _local_model(settings: Settings, folder: Path, pins: Pins) -> Model:
    name = settings.model
    if not (folder / CONFIG).is_file():
        raise WinnowError(f"model={name}: the folder has no {CONFIG}. Give the folder of a transformers checkpoint.")
    if settings.revision:
        raise WinnowError(f"revision={settings.revision}: model={name} is a folder, which has none. Unset it.")
    if results_folder(settings).resolve().is_relative_to(folder.resolve()):
        raise WinnowError(f"results={settings.results} lies inside model={name}. Choose a folder outside it.")
    layout = _feasible_layout(settings, None, pins)  # before the weights are hashed, which can take minutes

    def digest(names: list[str]) -> str:
        return fingerprint(dict(zip(names, pins.digests(folder / file for file in names).values(), strict=True)))

    companions = companion_files(folder)
    return Model(
        name=name,
        commit=None,
        weights=digest([CONFIG, *shard_names(folder), *(file for file in companions if file.endswith(".py"))]),
        tokenizer=digest([file for file in companions if any(word in file for word in _TOKENIZER_WORDS)]),
        generation=digest([file for file in companions if file == "generation_config.json"]),
        companions=digest(companions),
        layout=layout,
    )


def _feasible_layout(settings: Settings, commit: str | None, pins: Pins) -> Layout:
    layout = layout_of(settings.model, commit, settings.trust_remote_code, pins)
    for ratio in settings.ratio:
        kept_experts(layout, ratio, settings.multiple_of)
    for method in settings.method:
        check_method(layout, method)
    return layout
