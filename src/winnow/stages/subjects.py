"""Find the weights of each model that a run measures."""

from dataclasses import dataclass
from pathlib import Path

from winnow.evaluate.subjects import Subject
from winnow.quantise.llama_cpp.tools import find_program
from winnow.stages.fetch import FetchCompared, FetchWeights
from winnow.stages.gguf import QuantiseGguf
from winnow.stages.pipeline.artifact import Stage
from winnow.stages.pipeline.graph import Pipeline
from winnow.stages.quantise import Quantise
from winnow.stages.write import WriteCheckpoint
from winnow.store.files import read_record


@dataclass(frozen=True)
class SubjectStage(Stage):
    """A stage that runs one of the summary's models."""

    subject: Subject

    @property
    def label(self) -> str:
        return self.subject.stem

    @property
    def title(self) -> str:
        return self.subject.label

    @property
    def needs_llama_cpp(self) -> bool:
        return self.subject.is_gguf

    def check_tools(self, has_conda: bool) -> None:
        if self.needs_llama_cpp and not has_conda:
            find_program("llama-server")


def rounds_inputs(subject: Subject) -> bool:
    """Return whether a model is measured with its matrices' inputs rounded to FP8, as it is served.

    An original and what keeps its format are not: that rounding is no part of what pruning costs.
    """
    return subject.variant.format == "fp8" if subject.variant else subject.model.rounds_inputs


def rounding_facts(subject: Subject) -> dict[str, object]:
    """Return what `rounds_inputs` adds to the key of a measurement."""
    return {"rounds inputs": True} if rounds_inputs(subject) else {}


def model_source(pipeline: Pipeline, subject: Subject) -> Stage:
    """Return the stage whose output stands for a model's weights."""
    if (variant := subject.variant) and variant.is_quantised:
        return (QuantiseGguf if variant.is_gguf else Quantise)(pipeline, variant)
    if variant:
        return WriteCheckpoint(pipeline, variant.unquantised)
    return FetchCompared(pipeline, subject.model) if subject.method == "compare" else FetchWeights(pipeline)


def model_folder(pipeline: Pipeline, subject: Subject) -> Path:
    """Return the folder that transformers reads. For a GGUF file that is the original's, for its tokenizer."""
    return (
        model_source(pipeline, subject).location if subject.variant and not subject.is_gguf else subject.model.folder()
    )


def gguf_file(pipeline: Pipeline, subject: Subject) -> Path:
    checkpoint = model_source(pipeline, subject)
    return checkpoint.location / read_record(checkpoint.path)["quantisation"]["file"]
