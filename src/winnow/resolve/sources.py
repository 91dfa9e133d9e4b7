"""Resolve the specs in `dataset` and `heldout` to files and Hub commits."""

import platform

from winnow import hub
from winnow.config import ANY_SOURCE, Settings
from winnow.data import stdlib
from winnow.data.paths import data_files, is_local
from winnow.data.spec import SourceSpec, parse_spec
from winnow.errors import WinnowError
from winnow.resolve.pins import Pins
from winnow.resolve.run import Source
from winnow.storage import fingerprint


def resolve_sources(settings: Settings, pins: Pins) -> tuple[list[Source], list[Source]]:
    """Those for calibration, and those that `heldout` names."""
    specs = {key: parse_spec(spec) if (spec := getattr(settings, key)) else [] for key in ("dataset", "heldout")}
    has_several = len({spec.label for own in specs.values() for spec in own}) > 1

    def resolved(key: str) -> list[Source]:
        sources = [_with_columns(_source(key, spec, pins), settings, has_several) for spec in specs[key]]
        _refuse_repeats(key, sources)
        return sources

    return resolved("dataset"), resolved("heldout")


def _source(key: str, spec: SourceSpec, pins: Pins) -> Source:
    try:
        if spec.name != stdlib.NAME and not is_local(spec.name):
            commit = pins.once(f"dataset {spec.name}", lambda: hub.dataset_commit(spec.repository, spec.revision))
            return Source(spec=spec, kind="hub", content=commit)
        if spec.subset or spec.split:
            raise WinnowError(f"only Hub datasets have subsets and splits. Write {spec.name}:{spec.count}.")
        if spec.name == stdlib.NAME:
            return Source(spec=spec, kind="stdlib", content=platform.python_version())
        files = data_files(spec.name)
        return Source(spec=spec, kind="local", content=fingerprint(*pins.digests(files).values()), files=files)
    except WinnowError as error:
        raise WinnowError(f"{key}={spec}: {error}") from error


def _with_columns(source: Source, settings: Settings, has_several: bool) -> Source:
    if source.kind == "stdlib":
        return source
    own = settings.columns.get(source.spec.label)
    columns = settings.columns.get(ANY_SOURCE, {}) if own is None else own
    return source.model_copy(update={"columns": columns, "columns_optional": own is None and has_several})


def _refuse_repeats(key: str, sources: list[Source]) -> None:
    """The same rows under two names would be drawn twice over."""
    seen: dict[tuple[object, ...], Source] = {}
    for source in sources:
        spec = source.spec
        first = seen.setdefault(
            (source.content, source.kind == "hub" and spec.repository, spec.subset, spec.split), source
        )
        if first is not source:
            raise WinnowError(f"{key}: {first.spec.name} and {spec.name} hold the same rows. Name one.")
