"""Turn settings into a run, refusing what can't work before anything heavy starts."""

import platform
from pathlib import Path

from winnow.config import Settings
from winnow.data import stdlib
from winnow.data.spec import SourceSpec, parse_spec
from winnow.errors import WinnowError
from winnow.evaluate.grade import SANDBOX_REMEDY
from winnow.evaluate.sandbox import sandbox_fault
from winnow.models.feasibility import check_method, kept_experts
from winnow.models.headers import CONFIG, companion_files, shard_names
from winnow.models.layout import Layout
from winnow.pipeline import hub
from winnow.pipeline.layouts import layout_of
from winnow.pipeline.pins import Pins
from winnow.pipeline.run import Model, Run, Source, results_folder
from winnow.pipeline.task_files import TaskFiles
from winnow.storage import fingerprint

_JSON_LINES = (".jsonl", ".ndjson")
_DATA_SUFFIXES = (*_JSON_LINES, ".json", ".csv", ".tsv", ".txt", ".parquet", ".gz")
_TOKENIZER_WORDS = ("token", "vocab", "merges", "chat_template", ".model")


def resolve(settings: Settings) -> Run:
    pins = Pins(results_folder(settings))
    sources = [_source("dataset", spec, pins) for spec in parse_spec(settings.dataset)]
    heldout = [_source("heldout", spec, pins) for spec in parse_spec(settings.heldout)] if settings.heldout else []
    _refuse_repeats("dataset", sources)
    _refuse_repeats("heldout", heldout)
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
    if _looks_like_path(name):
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
        return fingerprint({file: pins.digest(folder / file) for file in names})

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


def _source(key: str, spec: SourceSpec, pins: Pins) -> Source:
    path = Path(spec.name).expanduser()
    try:
        if spec.name != stdlib.NAME and not path.exists():
            if _looks_like_path(spec.name) or path.suffix.lower() in _DATA_SUFFIXES:
                raise WinnowError(f"no such file, {path.absolute()}. Check the path.")
            commit = pins.once(f"dataset {spec.name}", lambda: hub.dataset_commit(spec.name))
            return Source(spec=spec, kind="hub", content=commit)
        if spec.subset or spec.split:
            raise WinnowError(f"only Hub datasets have subsets and splits. Write {spec.name}:{spec.count}.")
        if spec.name == stdlib.NAME:
            return Source(spec=spec, kind="stdlib", content=platform.python_version())
        files = _json_lines_files(path)
        return Source(spec=spec, kind="local", content=fingerprint(*map(pins.digest, files)), files=files)
    except WinnowError as error:
        raise WinnowError(f"{key}={spec}: {error}") from error


def _json_lines_files(path: Path) -> list[Path]:
    files = [path]
    if path.is_dir():
        visible = (file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts))
        files = sorted(file for file in visible if file.suffix.lower() in _DATA_SUFFIXES)
    for file in files or [path]:
        if file.suffix.lower() not in _JSON_LINES:
            raise WinnowError(
                f"{file} is not JSON Lines. Local data must be .jsonl files, with an object on each line."
            )
    return files


def _refuse_repeats(key: str, sources: list[Source]) -> None:
    """The same rows under two names would be drawn twice over."""
    seen: dict[tuple[object, ...], Source] = {}
    for source in sources:
        first = seen.setdefault((source.content, source.spec.subset, source.spec.split), source)
        if first is not source and source.kind == "local":
            raise WinnowError(f"{key}: {first.spec.name} and {source.spec.name} hold the same rows. Name one.")


def _looks_like_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or name.count("/") > 1
