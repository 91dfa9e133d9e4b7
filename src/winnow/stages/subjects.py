"""Find the weights of each model that a run measures."""

from pathlib import Path

from winnow.pipeline.artifact import Stage
from winnow.pipeline.graph import Pipeline
from winnow.resolve.run import Subject
from winnow.stages.fetch import FetchCompared, FetchWeights
from winnow.stages.write import WriteCheckpoint


def model_source(pipeline: Pipeline, subject: Subject) -> Stage:
    """Return the stage whose output stands for a model's weights."""
    if subject.variant:
        return WriteCheckpoint(pipeline, subject.variant)
    return FetchCompared(pipeline, subject.model) if subject.method == "compare" else FetchWeights(pipeline)


def model_folder(pipeline: Pipeline, subject: Subject) -> Path:
    return model_source(pipeline, subject).location if subject.variant else subject.model.folder()
