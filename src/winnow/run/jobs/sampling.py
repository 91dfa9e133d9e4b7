"""Draw a dataset spec's tokens outside a workflow."""

import os
from pathlib import Path
from typing import Any

from winnow.model.architecture.layout import Layout
from winnow.model.resolved import Original
from winnow.run.config.settings import Settings
from winnow.run.jobs.runner import make_in_process
from winnow.run.pipeline import Pipeline
from winnow.run.recipe import recipe
from winnow.run.resolve.resolver import resolve


def draw_calibration(settings: Settings, layout: Layout, results: Path) -> tuple[dict[str, Path], dict[str, Any]]:
    """Write each source's token file as the workflow would. `model` must be a folder.

    Return the files by source, and the entries of winnow.json that describe them.
    """
    settings = settings.model_copy(update={"results": str(results), "ratio": [], "benchmarks": [], "device": "cpu"})
    # Nothing is kept for a later run, so the weights need not be hashed.
    digests = dict.fromkeys(("weights", "tokenizer", "generation", "companions"), "")
    given = {"name": settings.model, "commit": None, "trust_remote_code": settings.trust_remote_code}
    original = Original.model_validate({**given, **digests, "file_bytes": None, "layout": layout})
    pipeline = Pipeline(settings, resolve(settings, original))
    make_in_process(pipeline.run, pipeline.samples, threads=os.cpu_count() or 1)
    token_files = {sample.title: sample.path for sample in pipeline.samples}
    return token_files, recipe(settings, pipeline.run.model, pipeline.samples)
