"""Let a model answer varied requests, which gives the rows of the source `self-generated`."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import Any

from transformers import PreTrainedTokenizerBase

from winnow.data.chat.reasoning import open_mark, split_reasoning, thinking_switches
from winnow.data.chat.render import render_chat
from winnow.data.sources.self_generated import NAME, requests
from winnow.engine.compute import Compute
from winnow.errors import WinnowError
from winnow.evaluate.inference.decode.drafts import Sampler
from winnow.evaluate.inference.decode.schedule import complete
from winnow.evaluate.inference.load import cache_tokens, end_tokens
from winnow.progress import progress
from winnow.store.files import fingerprint
from winnow.store.saves import Saves

_TEMPERATURE, _TOP_P = 0.8, 0.95
_SPARE = 1.25  # times the tokens needed, since a draw cuts some rows and may leave others out
_ANSWERS = 32  # a small amount is spread over about this many, so that it covers every subject
_SHORTEST_CAP, _LONGEST_CAP = 128, 512  # tokens of an answer
_FEWEST_IN_A_ROUND = 8


@dataclass(frozen=True)
class Amount:
    sequences: int
    seq_len: int
    packing: bool

    @property
    def answer_tokens(self) -> int:
        """The cap on each answer."""
        return min(max(self.sequences * self.seq_len // _ANSWERS, _SHORTEST_CAP), _LONGEST_CAP)

    def sequences_from(self, tokens: int) -> float:
        """Return how many sequences a row of that length can be counted on to fill."""
        return min(tokens / self.seq_len, 1) if self.packing else 1


def general_rows(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    compute: Compute,
    amount: Amount,
    saves: Saves,
    *,
    seed: int,
    is_heldout: bool,
    context_length: int | None,
) -> list[dict[str, Any]]:
    """Return enough rows for that amount. A model without a chat template continues each request as plain text."""
    end_ids = end_tokens(model, tokenizer)
    asked = enumerate(requests(seed, is_heldout))
    state = saves.record() or {"tokens": {}}  # of each answer so far, by its number
    rows: list[dict[str, Any]] = []
    missing, last_size = _SPARE * amount.sequences, amount.answer_tokens
    with progress(NAME, 0) as bar:

        def after_forward_pass() -> None:
            bar.update()
            saves.offer_record(lambda: state)

        while missing > 0:
            count = max(math.ceil(missing / amount.sequences_from(last_size)), _FEWEST_IN_A_ROUND)
            questions = [(number, request, _prompt(tokenizer, request)) for number, request in islice(asked, count)]
            prompts = [tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template) for *_, text in questions]
            cap = min(amount.answer_tokens, (context_length or math.inf) - max(map(len, prompts)))
            sampler = Sampler(lambda ids: ids[-1] in end_ids, int(max(cap, 1)), _TEMPERATURE, _TOP_P)
            drafts = [
                sampler.begin(ids, int(fingerprint(seed, is_heldout, n), 16), state["tokens"].setdefault(str(n), []))
                for (n, *_), ids in zip(questions, prompts, strict=True)
            ]
            bar.total += sampler.max_new_tokens
            limits = {"cache_tokens": cache_tokens(model, compute), "batch_tokens": compute.batch_tokens}
            list(complete(model, drafts, sampler, tick=after_forward_pass, **limits))
            sizes = []
            for (_, request, text), draft in zip(questions, drafts, strict=True):
                generated = [token for token in draft.tokens if token not in end_ids]
                said = tokenizer.decode(generated, clean_up_tokenization_spaces=False)
                reasoning, answer = (_plain(tokenizer, part) for part in split_reasoning(open_mark(text) + said))
                if written := (reasoning + answer).strip():
                    reply = {"role": "assistant", "content": answer, "reasoning_content": reasoning}
                    exchange = {"messages": [{"role": "user", "content": request}, reply]}
                    rows.append(exchange if tokenizer.chat_template else {"text": text + _plain(tokenizer, said)})
                    sizes.append(len(tokenizer.encode(text + written, add_special_tokens=False)))
            if not sizes:
                raise WinnowError(f"{NAME}: the model gave {count} empty answers. Check it, or drop this source.")
            missing, last_size = missing - sum(map(amount.sequences_from, sizes)), math.ceil(sum(sizes) / count)
    return rows


def _plain(tokenizer: PreTrainedTokenizerBase, text: str) -> str:
    """Return the text without special tokens."""
    for token in tokenizer.added_tokens_decoder.values():
        text = text.replace(token.content, "") if token.special else text
    return text


def _prompt(tokenizer: PreTrainedTokenizerBase, request: str) -> str:
    if not tokenizer.chat_template:
        return request + "\n\n"
    messages = [{"role": "user", "content": request}]
    return render_chat(tokenizer, messages, (), add_generation_prompt=True, **thinking_switches(False))
