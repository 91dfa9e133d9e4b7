"""Write a Modelfile, with which Ollama gives a GGUF file the prompts and stops of its chat template.

Ollama reads only Go templates. So the text around each turn is taken from a conversation that the model's template
renders, and is used only if it also gives that template's text for other conversations.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from winnow.data.chat.reasoning import REASONING_MARKS
from winnow.quantise.containers.base import USUAL_CONTEXT
from winnow.store.checksums import MODELFILE
from winnow.store.files import write_text

_CONTEXT_LINES = "# Each run of Winnow's sets this to its `context`, unless you delete this line.\nPARAMETER num_ctx "
_SYSTEM, _DATE = "winnow-system", "winnow-date"
_MARKS_DATE = "{% macro strftime_now(format) %}" + _DATE + "{% endmacro %}{{ '' }}"
_TURNS = [f"winnow-turn-{number}" for number in range(5)]  # the user's and the assistant's in turn
_MARKS = re.compile("|".join([_SYSTEM, *_TURNS]))


@dataclass(frozen=True)
class _Pieces:
    """Holds the text that a template puts around the turns."""

    start: str  # before the first question, without a system prompt
    around_system: tuple[str, str]
    before_answer: str
    before_question: str
    end: str
    dropped_reasoning: tuple[str, str] | None = None  # its marks, if the template drops that of earlier answers

    def text(self, system: str, turns: Sequence[str]) -> str:
        opening = system.join(self.around_system) if system else self.start
        joins = ["", *(self.before_question if n % 2 else self.before_answer for n in range(len(turns) - 1))]
        return opening + "".join(join + turn for join, turn in zip(joins, turns, strict=True)) + self.end

    def go_template(self) -> str:
        # Never rendered. Ollama learns the marks from it, and then keeps an answer's reasoning apart from its text.
        marks = self.dropped_reasoning
        reasoning = f"{{{{ if false }}}}{'{{ .Thinking }}'.join(marks)}{{{{ end }}}}" if marks else ""
        return (
            f"{{{{ if .System }}}}{'{{ .System }}'.join(self.around_system)}{{{{ else }}}}{self.start}{{{{ end }}}}"
            '{{ $last := "" }}{{ range .Messages }}{{ if ne .Role "system" }}'
            f'{{{{ if eq .Role "assistant" }}}}{self.before_answer}{{{{ else if $last }}}}{self.before_question}'
            "{{ end }}" + reasoning + "{{ .Content }}{{ $last = .Role }}{{ end }}{{ end }}"
            f'{{{{ if ne $last "assistant" }}}}{self.end}{{{{ end }}}}'
        ).replace(_DATE, "{{ currentDate }}")


def modelfile(tokenizer: Any, file_name: str, stops: Sequence[str], added_start: str) -> str | None:
    """Return the Modelfile, or None if the template can't be carried over. llama.cpp itself adds `added_start`."""
    if not (pieces := _pieces(tokenizer, added_start)):
        return None
    lines = [
        "# For chat. Its template has no tool calls, which llama-server --jinja takes from the file.",
        f"FROM ./{file_name}",
        f'TEMPLATE """{pieces.go_template()}"""',
        f"{_CONTEXT_LINES}{USUAL_CONTEXT}",
        *(f'PARAMETER stop "{stop}"' for stop in stops if re.fullmatch(r'[^"\s]+', stop)),
    ]
    return "\n".join(lines) + "\n"


def set_context(checkpoint: Path, context: int) -> None:
    """Put a run's context into the checkpoint's Modelfile, if it has one. Ollama's own would not keep to a budget."""
    if (path := checkpoint / MODELFILE).exists():
        before = path.read_text(encoding="utf-8", errors="surrogateescape")
        if (text := re.sub(rf"{re.escape(_CONTEXT_LINES)}\d+", f"{_CONTEXT_LINES}{context}", before)) != before:
            write_text(path, text, errors="surrogateescape")


def prompt_format(tokenizer: Any) -> str | None:
    """Return a prompt with placeholders, for a model card."""
    pieces = _pieces(tokenizer, "")
    return pieces.text("{system_prompt}", ["{prompt}"]).replace(_DATE, "{date}") if pieces else None


def _pieces(tokenizer: Any, added_start: str) -> _Pieces | None:
    def render(system: str, count: int, before_answers: str = "") -> str:
        turns = [("assistant", before_answers + turn) if n % 2 else ("user", turn) for n, turn in enumerate(_TURNS)]
        messages = [{"role": role, "content": content} for role, content in turns[:count]]
        messages[:0] = [{"role": "system", "content": system}] if system else []
        options = {
            "tokenize": False,
            "add_generation_prompt": True,
            "chat_template": _MARKS_DATE + tokenizer.get_chat_template(),
        }
        return tokenizer.apply_chat_template(messages, **options).removeprefix(added_start)

    if not tokenizer.chat_template:
        return None
    try:
        plain, with_system = (_MARKS.split(render(system, 3)) for system in ("", _SYSTEM))
        texts = {(system, count): render(system, count) for system in ("", _SYSTEM) for count in (1, 3, 5)}
    except TemplateError:  # such as one that takes no system prompt
        return None

    def is_dropped(marks: tuple[str, str]) -> bool:
        try:
            return render("", 3, "winnow-reasoning".join(marks)) == texts["", 3]
        except TemplateError:  # gpt-oss's takes no marks in an answer, and Ollama parses those by itself
            return False

    if (len(plain), len(with_system)) != (4, 5) or any(
        re.search(r'\{\{|\{$|"""', part) for part in plain + with_system
    ):
        return None
    dropped = next(filter(is_dropped, REASONING_MARKS.items()), None)
    pieces = _Pieces(plain[0], (with_system[0], with_system[1]), plain[1], plain[2], plain[3], dropped)
    return pieces if all(pieces.text(system, _TURNS[:n]) == text for (system, n), text in texts.items()) else None
