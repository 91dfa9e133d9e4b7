"""Stop a tokenizer from appending EOS to every text, as some that were saved for fine-tuning do.

A prompt that ends in EOS is a finished document to the model, so what follows has nothing to do with it.
"""

from typing import Any

from tokenizers.processors import TemplateProcessing

_MARK = "winnow_dropped_appended_tokens"


def drop_appended_tokens(tokenizer: Any) -> None:
    """Make the tokenizer add only the special tokens that come before a text."""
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
