"""Define the two kinds of model that lm-eval is given: one in this process, and one behind the job's server."""

import copy
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.models.utils import handle_stop_sequences
from transformers import PreTrainedTokenizerBase

from winnow.data.chat.reasoning import final_answer, has_special_marks, open_mark, thinking_switches
from winnow.data.chat.render import drop_appended_tokens, render_chat, servers_append_tokens
from winnow.evaluate.harness.shared_starts import can_share, log_likelihoods
from winnow.evaluate.inference.logits import checked_logits
from winnow.evaluate.servers.client import Server, cut_at_stops, stops_to_send
from winnow.progress import progress

_USUAL_TOKENS = 256  # of a request


class _Chatting:
    """Renders lm-eval's prompts as Winnow renders all others: with a fixed date, and BOS only from the template."""

    tokenizer: Any
    add_bos_token: bool | None
    _thinking: bool | None = None  # None outside `chatting`

    @contextmanager
    def chatting(self, thinking: bool) -> Iterator[None]:
        adds_bos, self.add_bos_token, self._thinking = self.add_bos_token, False, thinking
        try:
            yield
        finally:
            self.add_bos_token, self._thinking = adds_bos, None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return render_chat(self.tokenizer, chat_history, (), **ending, **thinking_switches(bool(self._thinking)))

    def _answers(self, requests: list[Any], texts: list[str]) -> list[str]:
        """Return the texts without any reasoning, in which a metric would find a wrong answer."""
        if self._thinking is None:
            return texts
        whole = (open_mark(request.args[0]) + text for request, text in zip(requests, texts, strict=True))
        return [answer.lstrip() if (answer := final_answer(text)) != text else text for text in whole]


class LoadedModel(_Chatting, HFLM):
    """A LoadedModel is lm-eval's model in this process. It computes prefixes that requests share only once."""

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase, batch_tokens: int) -> None:
        super().__init__(model, "causal", tokenizer=tokenizer, batch_size=max(1, batch_tokens // _USUAL_TOKENS))
        self._batch_tokens, self._has_special_marks = batch_tokens, has_special_marks(tokenizer)

    def _loglikelihood_tokens(self, requests: list[Any], *arguments: Any, **options: Any) -> list[tuple[float, bool]]:
        pairs = [(context, continuation) for _, context, continuation in requests]
        if not all(continuation for _, continuation in pairs) or not can_share(self.model, pairs, self.max_length):
            return super()._loglikelihood_tokens(requests, *arguments, **options)
        with progress("lm-eval", len(pairs)) as bar:
            return log_likelihoods(self.model, pairs, self._batch_tokens, bar.update)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        return self._answers(requests, super().generate_until(requests, disable_tqdm))

    def _model_call(self, *arguments: Any, **options: Any) -> Any:
        return checked_logits(super()._model_call(*arguments, **options))

    def _model_generate(self, *arguments: Any, **options: Any) -> Any:
        return super()._model_generate(*arguments, logits_processor=[lambda _, row: checked_logits(row)], **options)

    def tok_decode(self, tokens: Any, skip_special_tokens: bool = True) -> Any:
        if self._thinking is not None and isinstance(tokens, list) and self._has_special_marks:
            text = super().tok_decode(tokens, False)
            return re.sub(f"(?:{'|'.join(map(re.escape, self.tokenizer.all_special_tokens))})+$", "", text)
        return super().tok_decode(tokens, skip_special_tokens)

    def get_model_info(self) -> dict[str, Any]:
        """Return nothing, since lm-eval's method would ask the Hub."""
        return {}


class ServedModel(_Chatting, LocalCompletionsAPI):
    """A ServedModel sends lm-eval's requests through `Server`, so that a lost one raises and is never scored."""

    def __init__(
        self, server: Server, folder: Path, context_length: int | None, trust_remote_code: bool = False
    ) -> None:
        super().__init__(
            model=str(folder),
            tokenizer_backend="huggingface",
            trust_remote_code=trust_remote_code or server.options.trust_remote_code,
            batch_size=4 * server.options.requests,
            max_length=context_length or 2048,
            max_retries=1,
        )
        self._server = server
        drop_appended_tokens(self.tokenizer)
        self.add_bos_token = self._server_adds_bos = self.tokenizer.encode("")[:1] == [self.tokenizer.bos_token_id]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        self.tokenized_requests = False  # every server takes text
        try:
            return self._answers(requests, super().generate_until(requests, disable_tqdm))
        finally:
            self.tokenized_requests = True

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        self._check_echo()
        return super().loglikelihood(requests, disable_tqdm)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        self._check_echo()
        return super().loglikelihood_rolling(requests, disable_tqdm)

    def model_call(self, messages: Any, *, generate: bool = True, gen_kwargs: Any = None) -> dict[str, Any]:
        if generate and servers_append_tokens(self.tokenizer):
            messages = [self.tok_encode(prompt) for prompt in messages]
        elif generate and self._thinking is not None and self._server_adds_bos:  # the template has one too
            messages = [prompt.removeprefix(self.tokenizer.bos_token) for prompt in messages]
        bodies = [
            self._create_payload(prompt, generate, copy.deepcopy(gen_kwargs), eos=self.eos_string)
            for prompt in messages
        ]
        if not generate:
            return {"choices": [self._with_numbers(choice) for choice in self._choices(bodies)]}
        stops = handle_stop_sequences(bodies[0]["stop"], eos=None)  # lm-eval batches requests with equal arguments
        marks = (
            {"skip_special_tokens": False} if self._thinking is not None and has_special_marks(self.tokenizer) else {}
        )
        choices = self._choices([body | marks | {"stop": stops_to_send(stops)} for body in bodies])
        return {"choices": [choice | {"text": cut_at_stops(choice["text"] or "", stops)} for choice in choices]}

    def _choices(self, bodies: list[dict[str, Any]]) -> list[dict[str, Any]]:
        replies = sorted(self._server.post_all("completions", bodies))
        return [reply["choices"][0] | {"index": index} for index, reply in replies]

    def _with_numbers(self, choice: dict[str, Any]) -> dict[str, Any]:
        """Return the choice, unless a log-probability is NaN, which JSON may give as null. The first token has none."""
        log_probabilities = ((choice.get("logprobs") or {}).get("token_logprobs") or [])[1:]
        if not all(value is not None and value < math.inf for value in log_probabilities):
            raise self._server.fault("it gives NaN or infinity as log-probabilities. Check the model's weights")
        return choice

    def _check_echo(self) -> None:
        """Raise unless the server gives a prompt's log-probabilities. Without them, every choice would score 0."""
        (choice,) = self.model_call(["Winnow the grain from the chaff"], generate=False)["choices"]
        if len((choice.get("logprobs") or {}).get("token_logprobs") or []) < 3:
            raise self._server.fault(
                "it gives no log-probabilities for a prompt (`echo` with `logprobs`), which this one of lm_eval_tasks "
                "needs. Use vLLM, or unset server_command"
            )
