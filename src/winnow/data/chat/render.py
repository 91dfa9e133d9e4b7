"""Load the model's tokenizer, and render conversations in its chat template."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from winnow.data.chat.template_files import overlooked_template
from winnow.data.rows.messages import Message
from winnow.errors import WinnowError, first_line

# Some templates print today's date, which would change the tokens overnight. transformers passes no functions to a
# template, so a macro that knows one date takes the place of its `strftime_now`.
_DATE = datetime(2025, 1, 1)
_DATE_CODES = ["%-d", "%-m", *(f"%{letter}" for letter in "aAbBcdDeFHIjmMpSTxXyYzZ")]
_DATE_FILTERS = "".join(f"|replace('{code}', '{_DATE.strftime(code)}')" for code in _DATE_CODES)
_FIXED_DATE = "{% macro strftime_now(format) %}{{ format" + _DATE_FILTERS + " }}{% endmacro %}{{ '' }}"
_LITERAL_CALL = re.compile(r"""\bstrftime_now\((['"])([-%\w ,./:]*)\1\)""")
_QUESTION, _ANSWER = "which grain is heaviest", "barley is heaviest"


_MARK = "winnow_dropped_appended_tokens"


def load_tokenizer(folder: Path, trust_remote_code: bool, chat_template: str | None = None) -> PreTrainedTokenizerBase:
    """Return the tokenizer, with a template that works or none. `chat_template` replaces the model's, or removes it."""
    remedy = "Add the model's tokenizer files, or set trust_remote_code=true if it has custom code."
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise WinnowError(f"The tokenizer in {folder} can't be loaded: {first_line(error)} {remedy}") from error
    if not tokenizer.encode("text", add_special_tokens=False):  # without files, transformers builds an empty one
        raise WinnowError(f"{folder} has no tokenizer. {remedy}")
    drop_appended_tokens(tokenizer)
    use_template(tokenizer, overlooked_template(folder) if chat_template is None else chat_template)
    if tokenizer.chat_template and (fault := _template_fault(tokenizer)):
        whose = f"The chat template of {folder}" if chat_template is None else "The chat template"
        raise WinnowError(
            f"{whose} {fault}. Set chat_template to a file with the model's template, or to `none` for a base model."
        )
    return tokenizer


def use_template(tokenizer: PreTrainedTokenizerBase, chat_template: str | None) -> None:
    """Replace the tokenizer's template. An empty one removes it, and None leaves it."""
    if chat_template is not None:
        tokenizer.chat_template = chat_template or None


def _template_fault(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Return why the template is none, if it does not show a question and its answer. It may need a system turn."""
    turns: list[Message] = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
    for messages in (turns, [{"role": "system", "content": "Be brief."}, *turns]):
        try:
            text = render_chat(tokenizer, messages).lower()
        except TemplateSyntaxError as error:
            return f"is not valid Jinja (line {error.lineno}: {error.message})"
        except Exception as error:  # a template is a program, and may raise anything
            fault = f"fails on a question and its answer ({first_line(error)})"
        else:
            if not (lost := [turn["role"] for turn in turns if turn["content"] not in text]):
                return None
            fault = f"ignores the content of the {' and '.join(lost)} turns"
    return fault


def have_same_tokens(original: PreTrainedTokenizerBase, other: PreTrainedTokenizerBase) -> bool:
    """Return whether each of the original's ids is the same token for the other, which may have added some."""
    return original.get_vocab().items() <= other.get_vocab().items()


def render_chat(
    tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message], tools: Sequence[Any] = (), **options: Any
) -> str:
    """Return the conversation in the model's template. It holds its special tokens: encode it without adding any."""
    offered = list(tools) or None
    template = _with_fixed_date(tokenizer.get_chat_template(tools=offered))
    return tokenizer.apply_chat_template(
        list(messages), tools=offered, chat_template=template, tokenize=False, **options
    )


@cache
def _with_fixed_date(template: str) -> str:
    """Return the template with a fixed date. The macro is slow, so calls with a literal format are replaced here."""
    dated = _LITERAL_CALL.sub(lambda call: repr(_DATE.strftime(call[2])), template)
    return _FIXED_DATE + dated if "strftime_now" in dated else dated


def drop_appended_tokens(tokenizer: Any) -> None:
    """Make the tokenizer add only the special tokens that come before a text.

    Some that were saved for fine-tuning append EOS. A prompt that ends in EOS is a finished document to the model, so
    what follows has nothing to do with it.
    """
    plain, whole = (tokenizer.encode("text", add_special_tokens=adds) for adds in (False, True))
    start = next((at for at in range(len(whole)) if whole[at : at + len(plain)] == plain), len(whole))
    if not whole[start + len(plain) :]:
        return
    opening = whole[:start]
    if tokenizer.is_fast:
        named = [(f"opening{place}", token) for place, token in enumerate(opening)]
        pieces = [*(name for name, _ in named), "$A"]
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single=pieces, special_tokens=named)
    else:
        tokenizer.build_inputs_with_special_tokens = lambda ids, pair=None: opening + ids
    setattr(tokenizer, _MARK, True)


def servers_append_tokens(tokenizer: Any) -> bool:
    """Return whether a server, which reads the tokenizer's files, would append tokens to a prompt sent as text."""
    return getattr(tokenizer, _MARK, False)
