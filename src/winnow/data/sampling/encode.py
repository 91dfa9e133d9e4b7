"""Tokenise rendered rows, so that each has the model's special tokens once."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from winnow.data.chat.template import Rendered
from winnow.data.sampling.pack import Encoded


def encode(tokenizer: PreTrainedTokenizerBase, rows: Sequence[Rendered]) -> list[Encoded]:
    """Return each row's tokens. Text without a template gets the tokenizer's special tokens and an end-of-text."""
    templated = iter(_ids(tokenizer, [row.text for row in rows if row.is_templated], False))
    plain = iter(_ids(tokenizer, [row.text for row in rows if not row.is_templated], True))
    begin, end, encoded = tokenizer.bos_token_id, tokenizer.eos_token_id, []
    for row in rows:
        ids = next(templated if row.is_templated else plain)
        if ids[:2] == [begin, begin] and not row.is_templated:  # text that was put through a template before
            ids = ids[1:]
        if not row.is_templated and end is not None and ids[-1:] != [end]:
            ids.append(end)
        encoded.append(Encoded(ids, len(ids) * row.preamble // max(1, len(row.text))))
    return encoded


def _ids(tokenizer: PreTrainedTokenizerBase, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
    if not texts:
        return []
    return tokenizer(texts, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False)[
        "input_ids"
    ]
