"""Draw an earlier release's token files again, to find whether the results that were made from them still hold.

This comes before a run's jobs, since other tokens mean other keys. Each step can be interrupted and repeated.
"""

import shutil

from winnow.errors import WinnowError
from winnow.progress import tell
from winnow.run.jobs.input_files import with_unchanged_inputs
from winnow.run.jobs.runner import make_in_process
from winnow.run.jobs.stored_tasks import has_results, replace_samples_with_tasks, unchecked_notices
from winnow.stages.catalog import build_pipeline
from winnow.stages.pipeline.graph import Pipeline
from winnow.stages.report import Report
from winnow.stages.sample import DescribeSamples, SampleCalibration, SampleHeldout, Sampling, all_samples
from winnow.store import checksums
from winnow.store.files import read_tensor_record, whole_file
from winnow.store.repair import prepare_results
from winnow.store.sample_keys import SAMPLING_REVISION, SampleKeys

_GONE = "an earlier release's token file is gone, and this release may read the rows differently"
_CHANGED = "this release reads or renders some rows differently from the one that drew them"


def check_stored_samples(pipeline: Pipeline) -> Pipeline:
    """Return the pipeline with a new key for each sample whose tokens have changed. Call `prepare_results` first."""
    for kind in (SampleCalibration, SampleHeldout):  # held-out rows and keys depend on calibration's
        if [sample for sample in kind.wanted(pipeline) if _gets_new_key(sample)]:
            pipeline = _rebuilt(pipeline)
        while kind is SampleCalibration and replace_samples_with_tasks(pipeline):
            pipeline = _rebuilt(pipeline)
    return pipeline


def _rebuilt(pipeline: Pipeline) -> Pipeline:
    pipeline = build_pipeline(pipeline.unrestricted_settings, pipeline.run)
    prepare_results(pipeline)
    return pipeline


def dry_run_notices(pipeline: Pipeline) -> list[str]:
    """Return what `check_stored_samples` would do, without drawing anything."""
    notices = unchecked_notices(pipeline)
    for sample in all_samples(pipeline):
        try:
            if _is_from_earlier_release(sample):
                notices.append(
                    f"{sample.path} is from an earlier release. A run draws it again first. If that gives other "
                    "tokens, it also redoes what was made from them, which this dry run does not show."
                )
        except WinnowError:  # the dry run has reported it as damaged
            continue
    return notices


def _gets_new_key(sample: Sampling) -> bool:
    """Check one sample, and remember the outcome."""
    keys = SampleKeys(sample.pipeline.results)
    if _is_from_earlier_release(sample) and (reason := _redraw(sample) if sample.exists() else _GONE):
        tell(
            f"Notice: {sample.title}: {reason}. So it gets a new token file, and what was made from {sample.path} "
            "is made again. The earlier results stay until `winnow gc` removes them."
        )
        keys.replace(sample.key)
        return True
    keys.confirm(sample.key)
    return False


def _is_from_earlier_release(sample: Sampling) -> bool:
    """Return whether an earlier release made its token file, or results from a token file that is gone."""
    if sample.exists():
        return read_tensor_record(sample.path).get("sampling_revision", 0) < SAMPLING_REVISION
    if SampleKeys(sample.pipeline.results).is_confirmed(sample.key):
        return False
    return has_results(sample)


def _redraw(sample: Sampling) -> str | None:
    """Replace a token file by a new draw that has all its tensors, or else leave it and return the reason."""
    import numpy as np
    from safetensors.numpy import load_file

    pipeline = sample.pipeline
    tell(f"Notice: drawing {sample.title} again, to check {sample.path}, which is from an earlier release.")
    drawn = pipeline.results / "scratch" / f"{sample.name}-{sample.key}" / sample.path.name
    try:
        make_in_process(item for items in sample.inputs().values() for item in items)
        with with_unchanged_inputs(sample):
            sample.draw(drawn)
        # Labels count too where it has them, since measurements of fidelity hold a copy.
        stored, new = load_file(sample.path), load_file(drawn)
        if not all(np.array_equal(stored[name], new.get(name, ())) for name in stored):
            return _CHANGED
        for tables in (DescribeSamples, Report):  # they show its record
            tables(pipeline).remove_all_outputs()
        # A file without checksums gets them, where one with the old checksums would pass for damaged.
        checksums.checksum_path(pipeline.results, sample.path).unlink(missing_ok=True)
        with whole_file(sample.path) as partial:
            shutil.copyfile(drawn, partial)
        checksums.record_checksums(pipeline.results, sample.path)
        return None
    finally:
        shutil.rmtree(drawn.parent, ignore_errors=True)
