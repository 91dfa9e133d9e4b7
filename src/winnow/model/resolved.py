"""Define a model as a run knows it: where it is, and digests of its content."""

from pathlib import Path

from pydantic import BaseModel

from winnow.model import hub
from winnow.model.architecture.layout import Layout


class Model(BaseModel, frozen=True):
    name: str  # a Hub id or a folder
    commit: str | None  # None for a folder
    trust_remote_code: bool
    file_bytes: int | None  # of its weights; None until a Hub model is downloaded
    # Digests of the content of
    weights: str  # the shards and config.json
    tokenizer: str  # and of whether the repository's code may run, and of `chat_template`
    generation: str  # generation_config.json
    companions: str  # every file without weights, and `chat_template`
    chat_template: str | None = None  # the text that replaces its tokenizer's template; empty to remove that
    chat_template_name: str | None = None  # of the file that the user gave, or `none`
    lacks_template: bool = False  # though the user did not say so
    rounds_inputs: bool = False  # to FP8, by its config; noted only for a model in `compare`
    is_mlx: bool = False  # likewise
    gguf_files: list[str] = []  # of a GGUF file in `compare`: paths, or names in its repository

    def __hash__(self) -> int:
        return hash((self.name, self.weights))

    @property
    def identity(self) -> list[str]:
        return [self.weights, self.tokenizer, self.generation]

    @property
    def short_name(self) -> str:
        return Path(self.name).expanduser().resolve().name

    def folder(self) -> Path:
        return hub.model_folder(self.name, self.commit)


class Original(Model, frozen=True):
    """The model that a run makes smaller."""

    layout: Layout

    def __hash__(self) -> int:
        return super().__hash__()
