"""Check in `llama-server` that a GGUF file loads, tokenises and stops as its original does, and find its repairs."""

import logging
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from winnow.data.chat.reasoning import thinking_switches
from winnow.data.chat.render import load_tokenizer
from winnow.data.chat.template_files import with_template
from winnow.errors import Unsupported, WinnowError
from winnow.evaluate.servers.client import Server, ServerOptions, serving
from winnow.evaluate.servers.modelfile import modelfile, prompt_format
from winnow.model.architecture.config import sections
from winnow.model.checkpoint.headers import CONFIG, read_json
from winnow.model.checkpoint.tensor_map import TensorMap
from winnow.quantise.llama_cpp.convert import Overrides, override_options
from winnow.quantise.llama_cpp.files import Metadata, open_gguf, write_stand_in
from winnow.quantise.llama_cpp.loading import load_outline
from winnow.quantise.llama_cpp.outline import read_outline
from winnow.quantise.llama_cpp.tools import OTHER_FORMAT, find_program
from winnow.store.checksums import MODELFILE
from winnow.store.files import write_text

log = logging.getLogger(__name__)

# All are in Unicode's form NFC, as nearly all text is.
_TEXTS = (
    "Winnow the grain from the CHAFF. It's what they'd done, isn't it?",
    "def sift(rows: list[int]) -> int:\n    # the heaviest\n\tif not rows:\n        return -1\n\n    return max(rows)",
    'In 1987, 3 of 1,024 sacks held 12345678.90 kg (7%): <b>{"a": [0, 42]}</b>',
    "Größe, déjà vu, señor; зерно и плевелы; القمح; 小麦和谷壳，分开。ふるい 밀 🌾",  # noqa: RUF001
)
# llama.cpp has defaults of its own for these.
_TEMPLATE_ARGUMENTS = {**thinking_switches(False), "date_string": "01 Jan 2025"}
_KEY = "tokenizer.ggml."
# llama.cpp stops at the tokens under these keys, at `eos`, and at those whose text it knows.
_END_KEYS = [f"{_KEY}{name}_token_id" for name in ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")]
_SERVER_OPTIONS = "--jinja --device none --fit off --no-repack --no-warmup -c 256 --parallel 1 --cache-ram 0 -t 1"
_LOADING_SECONDS = 3600
_SHOWN_TOKENS = 5


class GgufCheck:
    """A GgufCheck holds a model's tokenizer and end tokens, and compares GGUF files with them."""

    def __init__(self, folder: Path, trust_remote_code: bool = False, chat_template: str | None = None) -> None:
        self._tokenizer = load_tokenizer(folder, trust_remote_code, chat_template)
        configs = sections(read_json(folder / CONFIG))
        self._vocabulary = configs[-1].get("vocab_size") or len(self._tokenizer)
        if (generation := folder / "generation_config.json").is_file():
            configs = [read_json(generation)]
        stated = (config.get("eos_token_id") for config in configs)
        ends = [self._tokenizer.eos_token_id, *(n for ids in stated for n in (ids if isinstance(ids, list) else [ids]))]
        self._ends = [n for n in dict.fromkeys(ends) if n is not None and 0 <= n < self._vocabulary]
        self._chats = list(self._conversations())

    def repairs(self, converted: Path, name: str) -> Overrides:
        """Return the metadata to change in a file from the converter, or raise if no change is enough."""
        metadata = open_gguf(converted).fields
        repairs = self._special_tokens()
        with tempfile.TemporaryDirectory() as scratch:
            write_stand_in(stand_in := Path(scratch) / "tokenizer.gguf", metadata, name)
            fault, missed = self._faults(stand_in, repairs)
            repairs |= zip(self._free_end_keys(metadata), missed, strict=False)
            if fault and _value(metadata, f"{_KEY}model") == "llama":  # it puts a space after each special token too
                spacing = {f"{_KEY}add_space_prefix": not _value(metadata, f"{_KEY}add_space_prefix", True)}
                if not self._faults(stand_in, repairs | spacing)[0]:
                    repairs |= spacing
            if missed or fault:
                self.check(stand_in, repairs)
        log.info("The GGUF file gets %s", repairs)
        return repairs

    def check(self, path: Path, overrides: Overrides | None = None, projector: Path | None = None) -> None:
        """Raise unless llama.cpp loads the file, gives the original's tokens, and stops at each of its end tokens."""
        fault, missed = self._faults(path, overrides or {}, projector)
        if fault:
            raise Unsupported(
                f"As a GGUF file, this model would not get the tokens that it was trained on: {fault}. Install a "
                f"later llama.cpp with its converter, {OTHER_FORMAT}"
            )
        if missed:
            raise Unsupported(
                f"As a GGUF file, this model would not stop at its end tokens {missed}: llama.cpp takes at most "
                f"{1 + len(_END_KEYS)}, beside those that it knows by name. Remove those that the model never writes "
                f"from eos_token_id in its generation_config.json, {OTHER_FORMAT}"
            )

    def write_modelfile(self, path: Path) -> dict[str, object]:
        """Write Ollama's Modelfile beside a GGUF file if the template allows one, and return entries for its record."""
        special = self._special_tokens()
        start, *stops = self._tokenizer.convert_ids_to_tokens([special.get(f"{_KEY}bos_token_id", 0), *self._ends])
        if text := modelfile(self._tokenizer, path.name, stops, start if special[f"{_KEY}add_bos_token"] else ""):
            write_text(path.with_name(MODELFILE), text)
        return {"has_modelfile": bool(text), "prompt_format": prompt_format(self._tokenizer)}

    def _faults(self, path: Path, overrides: Overrides, projector: Path | None = None) -> tuple[str | None, list[int]]:
        """Return how the file's tokens differ, and the end tokens that it runs past. It need not fit in memory."""
        words = [str(find_program("llama-server")), *_SERVER_OPTIONS.split(), *override_options(overrides)]
        words += ["--no-mmproj-offload", "--mmproj", str(projector)] if projector else []
        command = f"{shlex.join(words)} --model {{checkpoint}} --host 127.0.0.1 --port {{port}}"
        options = ServerOptions(command, 1, _LOADING_SECONDS, False, is_scoring=False)
        try:
            with tempfile.TemporaryDirectory() as scratch, serving(options, path, 0, Path(scratch) / "log") as server:
                return self._token_fault(server), self._missed_ends(server)
        except WinnowError as error:
            raise WinnowError(
                "llama.cpp can't run this model's GGUF file. If the lines below blame its template, set chat_template "
                f"to another. Otherwise check the free disk space, install a later llama.cpp, {OTHER_FORMAT}\n  {error}"
            ) from error

    def _conversations(self) -> Iterator[tuple[list[dict[str, str]], list[int]]]:
        """Yield a conversation with a system turn and one without, each with its ids, if the template takes it."""
        turns = [("system", "Be brief."), ("user", "Which?"), ("assistant", "Barley."), ("user", "\n".join(_TEXTS))]
        for start in (0, 1) if self._tokenizer.chat_template else ():
            messages = [{"role": role, "content": content} for role, content in turns[start:]]
            try:  # with today's date, as llama.cpp has it
                text = self._tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=True, **_TEMPLATE_ARGUMENTS
                )
            except TemplateError as error:
                log.info("The template takes no conversation that a %s turn begins: %s", turns[start][0], error)
            else:
                yield messages, self._encode(str(text))

    def _special_tokens(self) -> Overrides:
        """Return what llama.cpp must put around a prompt. It treats a conversation as any text, so that decides."""
        begin, end = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
        first = self._tokenizer.encode(_TEXTS[0])[0]
        adds_first = first != self._encode(_TEXTS[0])[0] and all(ids[0] == first for _, ids in self._chats)
        ids = {"bos": first if adds_first else begin, "eos": end}
        found: Overrides = {f"{_KEY}{name}_token_id": n for name, n in ids.items() if n is not None}
        return found | {f"{_KEY}add_bos_token": adds_first, f"{_KEY}add_eos_token": False}

    def _free_end_keys(self, metadata: Metadata) -> list[str]:
        """Return the keys that hold none of the end tokens, the empty ones first."""
        return sorted((key for key in _END_KEYS if _value(metadata, key) not in self._ends), key=metadata.__contains__)

    def _missed_ends(self, server: Server) -> list[int]:
        body = {"prompt": [0], "n_predict": 1, "temperature": 0}
        replies = {n: server.post("completion", body | {"logit_bias": [[n, 1e9]]}) for n in self._ends}
        return [n for n, reply in replies.items() if reply.get("stop_type") != "eos"]

    def _token_fault(self, server: Server) -> str | None:
        """Describe the first place where llama.cpp's ids are not the original's."""
        for what, text, is_prompt, expected in self._cases(server):
            found = server.post("tokenize", {"content": text, "add_special": is_prompt})["tokens"]
            if found != expected:
                start = next(n for n, (one, other) in enumerate(zip_longest(found, expected)) if one != other)
                ours, theirs = (
                    self._tokenizer.convert_ids_to_tokens(ids[start : start + _SHOWN_TOKENS])
                    for ids in (expected, found)
                )
                return f"in {what}, llama.cpp has {theirs} where transformers has {ours}"
        return None

    def _cases(self, server: Server) -> Iterator[tuple[str, str, bool, list[int]]]:
        """Yield a description, a text, whether llama.cpp may add tokens to it, and the original's ids."""
        added = [token for token, n in self._tokenizer.get_added_vocab().items() if n < self._vocabulary]
        for text in added[:1] and ["".join(added)]:
            yield "the added tokens", text, False, self._encode(text)
        # llama.cpp has one switch for a space at the start and after special tokens. A chat model needs it for these.
        if not (self._chats and self._tokenizer.tokenize("a")[0].startswith("▁")):
            for text in _TEXTS:
                yield (
                    "plain text",
                    text,
                    not self._chats,
                    self._tokenizer.encode(text, add_special_tokens=not self._chats),
                )
        for messages, ids in self._chats:
            body = {"messages": messages, "chat_template_kwargs": _TEMPLATE_ARGUMENTS}
            what = "a conversation (`chat_template` can replace its template)"
            yield what, server.post("apply-template", body)["prompt"], True, ids

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


def check_without_weights(
    stored: TensorMap, folder: Path, name: str, gguf_converter: str | None, keeps_mtp: bool, chat_template: str | None
) -> None:
    """Raise if the model's GGUF files would fail their check whatever is repaired. `folder` has its tokenizer."""
    check = GgufCheck(folder, stored.architecture.code_folder is not None, chat_template)
    with tempfile.TemporaryDirectory() as scratch:
        outline = read_outline(stored, gguf_converter, with_template(folder, chat_template, Path(scratch)), keeps_mtp)
        outline.write_sparse(path := Path(scratch) / "outline.gguf")
        if shutil.which("llama-fit-params"):  # without it, only the finished file is loaded
            load_outline(path, outline)
        check.repairs(path, name)


def _value(metadata: Metadata, key: str, default: Any = None) -> Any:
    return metadata[key].contents() if key in metadata else default
