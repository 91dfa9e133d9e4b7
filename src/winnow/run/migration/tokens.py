"""Draw an earlier release's token files again, to find whether the results that were made from them still hold."""

import shutil
from collections.abc import Sequence

from winnow.progress import tell
from winnow.run.jobs.input_files import with_unchanged_inputs
from winnow.run.jobs.runner import make_in_process
from winnow.run.pipeline import Pipeline
from winnow.run.stored_tasks import has_results
from winnow.stages.sample import SAMPLING_REVISION, Sampling
from winnow.store import checksums
from winnow.store.files import read_tensor_record, whole_file
from winnow.store.renames import successor

_GONE = "an earlier release's token file is gone, and this release may read the rows differently"
_CHANGED = "this release reads or renders some rows differently from the one that drew them"


def replace_changed_samples(pipeline: Pipeline, samples: Sequence[Sampling]) -> bool:
    """Give a new key to each sample whose tokens have changed, and return whether any has."""
    is_changed, renames = False, pipeline.host.renames
    for sample in samples:
        key = sample.key
        if _is_unchecked(pipeline, sample) and (reason := _redraw(pipeline, sample) if sample.exists() else _GONE):
            tell(
                f"Notice: {sample.title}: {reason}. So it gets a new token file, and what was made from {sample.path} "
                "is made again. The earlier results stay until `winnow gc` removes them."
            )
            key, is_changed = successor(key, SAMPLING_REVISION), True
            renames.rename(sample.key, key)
        if renames.get(f"revision {key}") != SAMPLING_REVISION:  # which holds even if its file is lost
            renames.set(f"revision {key}", SAMPLING_REVISION)
    return is_changed


def redraw_notices(pipeline: Pipeline) -> list[str]:
    """Return what `replace_changed_samples` would do, without drawing anything."""
    return [
        f"{sample.path} is from an earlier release. A run draws it again first. If that gives other "
        "tokens, it also redoes what was made from them, which this dry run does not show."
        for sample in (*pipeline.samples, *pipeline.heldout)
        if _is_unchecked(pipeline, sample)
    ]


def _is_unchecked(pipeline: Pipeline, sample: Sampling) -> bool:
    """Return whether an earlier release made its token file, or results from a token file that is gone."""
    if sample.host.renames.get(f"revision {sample.key}") == SAMPLING_REVISION:
        return False
    if sample.exists():
        return read_tensor_record(sample.path).get("sampling_revision", 0) < SAMPLING_REVISION
    return has_results(pipeline, sample)


def _redraw(pipeline: Pipeline, sample: Sampling) -> str | None:
    """Return why the stored token file is not what is drawn now, if it isn't. Otherwise update the rest of it."""
    import numpy as np
    from safetensors.numpy import load_file

    tell(f"Notice: drawing {sample.title} again, to check {sample.path}, which is from an earlier release.")
    drawn = pipeline.results / "scratch" / f"{sample.name}-{sample.key}" / sample.path.name
    try:
        make_in_process(pipeline.run, (item for items in sample.inputs().values() for item in items))
        with with_unchanged_inputs(pipeline.run, sample):
            sample.draw(drawn)
        stored, new = load_file(sample.path), load_file(drawn)
        if not all(np.array_equal(stored[name], new.get(name, ())) for name in stored):
            return _CHANGED
        before, now = (read_tensor_record(path) | {"sampling_revision": 0} for path in (sample.path, drawn))
        if stored.keys() != new.keys() or before != now:  # it lacks labels, or has other warnings
            for tables in pipeline.jobs("describe_samples", "report"):  # they show its record
                tables.remove_all_outputs()
            # A file without checksums gets them, where one with the old checksums would pass for damaged.
            checksums.checksum_path(pipeline.results, sample.path).unlink(missing_ok=True)
            with whole_file(sample.path) as partial:
                shutil.copyfile(drawn, partial)
            checksums.record_checksums(pipeline.results, sample.path)
        return None
    finally:
        shutil.rmtree(drawn.parent, ignore_errors=True)
