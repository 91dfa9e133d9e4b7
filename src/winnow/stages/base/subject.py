"""The base classes of the stages that give a model's weights, and of those that measure such a model."""

from dataclasses import dataclass
from pathlib import Path

from winnow.evaluate.code.benchmarks import Form
from winnow.evaluate.subjects import Subject
from winnow.quantise.llama_cpp.tools import find_program
from winnow.stages.base.stage import Stage


@dataclass(frozen=True, eq=False)
class ModelSource(Stage):
    """A stage whose output stands for the weights of one of the summary's models."""

    @property
    def weights_key(self) -> str:
        """What the keys of measurements take of it."""
        return self.key

    @property
    def folder(self) -> Path:
        """The folder from which transformers reads the model, or at least its tokenizer."""
        return self.location

    @property
    def served_path(self) -> Path:
        """The file or folder that a server is given."""
        return self.folder

    def foreign_prompt(self) -> Form | None:
        """Return the form of its prompts if the tokenizer in `folder` is not its own, so that it must be sent text."""
        return None


@dataclass(frozen=True, eq=False)
class SubjectStage(Stage):
    """A stage that runs one of the summary's models."""

    subject: Subject
    model: ModelSource

    @property
    def label(self) -> str:
        return self.subject.stem

    @property
    def title(self) -> str:
        return self.subject.label

    @property
    def model_identity(self) -> list[str]:
        """What decides the model's answers: its weights, its tokenizer and its settings for generation."""
        return [self.model.weights_key, self.subject.model.tokenizer, self.subject.model.generation]

    @property
    def needs_llama_cpp(self) -> bool:
        return self.model.needs_llama_cpp

    def check_tools(self, has_conda: bool) -> None:
        if self.needs_llama_cpp and not has_conda:
            find_program("llama-server")
