"""Draw a dataset spec's tokens outside a workflow."""

import os
from pathlib import Path

from winnow.architecture.layout import Layout
from winnow.config import Settings
from winnow.jobs.runner import make_in_process
from winnow.resolve.resolver import resolve
from winnow.resolve.run import Original
from winnow.stages.catalog import build_pipeline
from winnow.stages.sample import SampleCalibration


def draw_calibration(settings: Settings, layout: Layout, results: Path) -> dict[str, Path]:
    """Write each source's token file as the workflow would, and return them by source. `model` must be a folder."""
    settings = settings.model_copy(update={"results": str(results), "ratio": [], "benchmarks": [], "device": "cpu"})
    # Nothing is kept for a later run, so the weights need not be hashed.
    digests = dict.fromkeys(("weights", "tokenizer", "generation", "companions"), "")
    given = {"name": settings.model, "commit": None, "trust_remote_code": settings.trust_remote_code}
    original = Original.model_validate({**given, **digests, "file_bytes": None, "layout": layout})
    samples = SampleCalibration.wanted(build_pipeline(settings, resolve(settings, original)))
    make_in_process(samples, threads=os.cpu_count() or 1)
    return {sample.title: sample.path for sample in samples}
