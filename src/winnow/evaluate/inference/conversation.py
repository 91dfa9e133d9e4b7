"""Chat with one model, keeping its key-value cache from turn to turn."""

import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import GenerationConfig, TextStreamer

from winnow.data.chat.reasoning import final_answer, thinking_switches
from winnow.data.chat.render import load_tokenizer
from winnow.data.rows.messages import Message
from winnow.engine.compute import choose_compute
from winnow.errors import WinnowError
from winnow.evaluate.inference.decode.kv_cache import cache_argument
from winnow.evaluate.inference.load import end_tokens, open_model
from winnow.evaluate.inference.logits import checked_logits


@dataclass(frozen=True)
class Reply:
    tokens: int
    is_cut_off: bool
    seconds: float
    peak_bytes: int


class Conversation:
    def __init__(self, folder: Path, dtype: str, device: str | None, trust_remote_code: bool, thinking: bool) -> None:
        transformers.logging.disable_progress_bar()
        self._tokenizer, stored = load_tokenizer(folder, trust_remote_code), open_model(folder, trust_remote_code)
        self._model = stored.load(choose_compute(stored.dtype, stored.parameters, dtype, device))
        self._context_length, self._thinking = stored.context_length or sys.maxsize, thinking
        self._end_ids = sorted(end_tokens(self._model, self._tokenizer))
        self.reset()

    def reset(self) -> None:
        self._messages: list[Message] = []
        self._cache: Any = None
        self._cached: list[int] = []

    def reply(
        self, prompt: str, show: Callable[[str], None], max_new_tokens: int, temperature: float, top_p: float
    ) -> Reply:
        """Generate a reply, and pass its text to `show` as it comes. A base model continues each prompt alone."""
        ids = self._encode(prompt)
        if not 0 < len(ids) < self._context_length:
            raise WinnowError(f"The prompt has {len(ids)} tokens, and the model takes 1 to {self._context_length - 1}.")
        # A template may rewrite earlier turns, to drop their reasoning, say.
        is_continued = self._cache is not None and ids[:-1][: len(self._cached)] == self._cached
        sampling = {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": 0} if temperature else {}
        self._model.generation_config = GenerationConfig(
            max_new_tokens=min(max_new_tokens, self._context_length - len(ids)),
            eos_token_id=self._end_ids or None,
            pad_token_id=0,
            return_dict_in_generate=True,
            **sampling,
        )
        inputs, started = torch.tensor([ids], device=self._model.device), time.perf_counter()
        output = self._model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            logits_processor=[lambda _, logits: checked_logits(logits)],
            streamer=_Streamer(self._tokenizer, show),
            **({cache_argument(self._model): self._cache} if is_continued else {}),
        )
        seconds, whole = time.perf_counter() - started, output.sequences[0].tolist()
        self._cache = output.get(cache_argument(self._model)) or output.get("past_key_values")
        self._cached, new = whole[:-1], whole[len(ids) :]
        shown = [token for token in new if token not in self._end_ids]
        said = final_answer(self._tokenizer.decode(shown, clean_up_tokenization_spaces=False))
        self._messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": said}]
        return Reply(len(new), new[-1] not in self._end_ids, seconds, self._peak_bytes())

    def _encode(self, prompt: str) -> list[int]:
        if not self._tokenizer.chat_template:
            return self._tokenizer.encode(prompt)
        messages = [*self._messages, {"role": "user", "content": prompt}]
        return self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **thinking_switches(self._thinking)
        )

    def _peak_bytes(self) -> int:
        if self._model.device.type == "cpu":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        devices = {parameter.device for parameter in self._model.parameters()}
        return sum(map(torch.accelerator.max_memory_allocated, devices))


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self._show = show

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._show(text)
