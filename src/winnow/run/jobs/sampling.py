"""Draw a dataset spec's tokens outside a workflow."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from winnow.model.architecture.layout import Layout
from winnow.model.resolved import Original
from winnow.run.config.settings import Settings
from winnow.run.jobs.runner import make_in_process
from winnow.run.pipeline import Pipeline
from winnow.run.recipe import recipe
from winnow.run.resolve.resolver import resolve


class Drawn(NamedTuple):
    token_files: dict[str, Path]  # by source
    record: dict[str, Any]  # the entries of winnow.json that describe them


def draw_calibration(settings: Settings, layout: Layout, results: Path) -> tuple[Drawn, Drawn]:
    """Write each source's token file as the workflow would. `model` must be a folder.

    Return those of `dataset`, and the same with any that `add_general_text` adds.
    """
    settings = settings.model_copy(update={"results": str(results), "ratio": [], "benchmarks": [], "device": "cpu"})
    # Nothing is kept for a later run, so the weights need not be hashed.
    digests = dict.fromkeys(("weights", "tokenizer", "generation", "companions"), "")
    given = {"name": settings.model, "commit": None, "trust_remote_code": settings.trust_remote_code}
    original = Original.model_validate({**given, **digests, "file_bytes": None, "layout": layout})
    pipeline = Pipeline(settings, resolve(settings, original))
    make_in_process(pipeline.run, pipeline.samples, threads=os.cpu_count() or 1)
    named, every = (
        Drawn({sample.title: sample.path for sample in samples}, recipe(settings, pipeline.run.model, samples))
        for samples in (pipeline.named_samples, pipeline.samples)
    )
    return named, every
