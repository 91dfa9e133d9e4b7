"""Resolve the specs in `dataset` and `heldout` to files and Hub commits."""

import platform
from collections.abc import Sequence
from contextlib import suppress

from winnow.data.files.paths import is_local
from winnow.data.sources import general_text, hub, self_generated, stdlib
from winnow.data.sources.folders import data_files
from winnow.data.sources.spec import Source, SourceSpec, parse_spec
from winnow.errors import WinnowError, first_line
from winnow.prune.methods.catalog import find_method
from winnow.run.config.settings import Settings
from winnow.run.config.values import ANY_SOURCE
from winnow.run.resolve.default_data import NO_GENERAL_MIX, general_mix
from winnow.run.resolve.run import results_folder
from winnow.store.files import fingerprint, read_record
from winnow.store.pins import Pins

_GENERAL = (general_text.NAME, self_generated.NAME)


def resolve_sources(
    settings: Settings, pins: Pins, reads_data: bool = True
) -> tuple[list[Source], list[Source], list[Source]]:
    """Return the sources that `dataset`, `heldout` and `off_calibration` name."""
    keys = ("dataset", "heldout", "off_calibration")
    specs = {key: parse_spec(spec) if (spec := getattr(settings, key)) else [] for key in keys}
    has_several = len({spec.label for listed in specs.values() for spec in listed} - {general_text.NAME}) > 1
    is_used = any(spec.name == general_text.NAME for spec in (*specs["dataset"], *specs["heldout"]))
    if settings.off_calibration == general_text.ALL_ROWS and (is_used or not settings.fidelity):  # the default
        specs["off_calibration"] = []

    def found(key: str, spec: SourceSpec) -> Source:
        is_default = key == "dataset" and specs[key] == general_mix()
        if is_default and not reads_data:  # a forecast needs only its size, and so no network
            return Source(spec=spec, kind="hub", content="unread", first_label=spec.label)
        try:
            return _source(spec, settings, pins)
        except WinnowError as error:
            unreachable = NO_GENERAL_MIX.format(name=spec.name, cause=first_line(error.__cause__ or error))
            raise WinnowError(unreachable if is_default else f"{key}={spec}: {error}") from error

    def resolved(key: str) -> list[Source]:
        sources = [_with_columns(found(key, spec), settings, has_several) for spec in specs[key]]
        _refuse_repeats(key, sources)
        return sources

    calibration, heldout, off_calibration = map(resolved, keys)
    measured = {_rows_of(source) for source in (*calibration, *heldout)}
    if repeated := next((source for source in off_calibration if _rows_of(source) in measured), None):
        raise WinnowError(
            f"off_calibration={repeated.spec}: `dataset` or `heldout` has these rows. Name other text, or none."
        )
    return calibration, heldout, off_calibration


def added_sources(settings: Settings, methods: Sequence[str]) -> tuple[list[Source], list[str]]:
    """Return the general text that is added to `dataset`, if one of the methods reads it, and a notice that says so."""
    named = parse_spec(settings.dataset)
    counted = [spec for spec in named if settings.source_weights.get(spec.label, 1)]
    is_general = named == general_mix() or any(spec.name in _GENERAL for spec in counted)
    is_read = any(find_method(method).reads_added_text for method in methods)
    if is_general or not (settings.add_general_text and is_read):
        return [], []
    sequences = settings.batch_size * sum(spec.count for spec in counted)
    if not (rows := general_text.added_row_count(sequences, settings.seq_len, settings.packing)):
        return [], []
    spec = SourceSpec(general_text.ADDED, None, None, rows)
    content = fingerprint(general_text.general_rows(spec.name))
    notice = (
        f"Beside `dataset`, reconstruct reads {rows} of Winnow's rows of general text, so that the model keeps more of "
        "what your data leaves out. For a model that is only for text like yours, set add_general_text=false."
    )
    return [Source(spec=spec, kind="general", content=content, first_label=spec.label)], [notice]


def _source(spec: SourceSpec, settings: Settings, pins: Pins) -> Source:
    if spec.name not in (stdlib.NAME, general_text.NAME, self_generated.NAME) and not is_local(spec.name):
        commit = pins.once(f"dataset {spec.name}", lambda: hub.dataset_commit(spec.repository, spec.revision))
        limit = _download_limit(spec, commit, settings)
        return Source(spec=spec, kind="hub", content=commit, first_label=spec.label, max_download_gb=limit)
    if spec.subset or spec.split:
        raise WinnowError(f"only Hub datasets have subsets and splits. Write {spec.name}:{spec.count}.")
    if spec.name == stdlib.NAME:
        return Source(spec=spec, kind="stdlib", content=platform.python_version(), first_label=spec.label)
    if spec.name == general_text.NAME:
        rows = fingerprint(general_text.general_rows())
        return Source(spec=spec, kind="general", content=rows, first_label=spec.label)
    if spec.name == self_generated.NAME:
        requests = fingerprint(self_generated.requests_by_subject())
        return Source(spec=spec, kind="generated", content=requests, first_label=spec.label)
    files, left_out = data_files(spec.name, results_folder(settings))
    digests = list(pins.digests(files).values())
    content = fingerprint(*digests)
    # Not in pins.json, which users delete in order to move to newer commits.
    first_label = Pins(results_folder(settings), "runs/labels.json").once(content, lambda: spec.label)
    return Source(
        spec=spec,
        kind="local",
        content=content,
        first_label=first_label,
        files=files,
        sha256=digests,
        left_out=left_out,
    )


def _download_limit(spec: SourceSpec, commit: str, settings: Settings) -> float:
    """Return max_download_gb, or its value when the source was fetched whole, if this one would fetch it whole too."""
    for path in sorted(results_folder(settings).glob("fetched/*.rows.json")):
        with suppress(WinnowError):  # a damaged record is reported and set aside before any job starts
            fetched = read_record(path)
            is_same = (fetched.get("source"), fetched.get("commit")) == (spec.label, commit)
            if is_same and fetched["is_whole"] and fetched["size_bytes"] <= settings.max_download_gb * 1e9:
                return fetched["max_download_gb"]
    return settings.max_download_gb


def _with_columns(source: Source, settings: Settings, has_several: bool) -> Source:
    if source.kind in ("stdlib", "general", "generated"):
        return source
    named = settings.columns.get(source.spec.label)
    columns = settings.columns.get(ANY_SOURCE, {}) if named is None else named
    return source.model_copy(update={"columns": columns, "columns_optional": named is None and has_several})


def _refuse_repeats(key: str, sources: list[Source]) -> None:
    """Refuse the same rows under two names, which would be drawn twice."""
    seen: dict[tuple[object, ...], Source] = {}
    for source in sources:
        first = seen.setdefault(_rows_of(source), source)
        if first is not source:
            raise WinnowError(f"{key}: {first.spec.name} and {source.spec.name} hold the same rows. Name one.")


def _rows_of(source: Source) -> tuple[object, ...]:
    spec = source.spec
    return source.content, spec.repository if source.kind == "hub" else None, spec.subset, spec.split
