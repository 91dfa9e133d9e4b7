"""The stage that downloads a GGUF file in `compare`, and finds out whether it has the original's tokens."""

from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path

from winnow.evaluate.code.benchmarks import Form
from winnow.model import hub
from winnow.progress import terminal
from winnow.stages.base.job import Job
from winnow.stages.fetch import FetchCompanions, FetchModel
from winnow.store.files import read_record, write_record

_SAME_TOKENS = 0.99  # of the original's; the converter respells a few, such as added ones


@dataclass(frozen=True, eq=False)
class FetchGguf(FetchModel):
    """Records the file's size, and whether the original's prompts suit it."""

    tokenizer: FetchCompanions  # the original's

    name = "fetch_gguf"
    output = "fetched/{key}.gguf.json"

    @property
    def needs_llama_cpp(self) -> bool:
        return True

    @property
    def folder(self) -> Path:
        return self.tokenizer.folder

    @property
    def served_path(self) -> Path:
        return self._paths()[0]

    def foreign_prompt(self) -> Form | None:
        return read_record(self.path)["foreign_prompt"]

    def decided_by(self) -> list[object]:
        return [self.model.weights, self.tokenizer.key]

    def is_stale(self) -> bool:
        name, commit = self.model.name, self.model.commit
        return commit is not None and not all(hub.is_cached(name, commit, file) for file in self.model.gguf_files)

    def make(self, job: Job) -> None:
        from winnow.data.chat.render import load_tokenizer
        from winnow.quantise.llama_cpp.files import open_compared

        with redirect_stderr(terminal()):  # the Hub's client draws the progress bar
            paths = self._paths()
        readers = [open_compared(self.model.name, path) for path in paths]
        tokens = field.contents() if (field := readers[0].get_field("tokenizer.ggml.tokens")) else []
        ours = load_tokenizer(self.folder, self.model.trust_remote_code, chat_template="").get_vocab()
        is_same = sum(tokens[n : n + 1] == [token] for token, n in ours.items()) >= _SAME_TOKENS * len(ours)
        form = "chat" if "tokenizer.chat_template" in readers[0].fields else "base"
        sizes = {
            "parameters": sum(int(tensor.n_elements) for reader in readers for tensor in reader.tensors),
            "size_bytes": sum(path.stat().st_size for path in paths),
        }
        write_record(self.path, sizes | {"foreign_prompt": None if is_same else form})

    def _paths(self) -> list[Path]:
        name, commit = self.model.name, self.model.commit
        return [hub.fetch_file(name, commit, file) if commit else Path(file) for file in self.model.gguf_files]
