"""Define the model that lm-eval is given for a GGUF file."""

from pathlib import Path
from typing import Any

import torch

from winnow.errors import WinnowError
from winnow.evaluate.harness.models import ServedModel
from winnow.evaluate.inference.logits import checked_logits
from winnow.evaluate.servers.gguf_model import GgufModel
from winnow.progress import progress


class ServedGguf(ServedModel):
    """llama-server gives no log-probabilities for a prompt, so they are computed from its final states."""

    def __init__(
        self,
        model: GgufModel,
        tokenizer_folder: Path,
        context_length: int,
        most_context: int | None,
        trust_remote_code: bool,
    ) -> None:
        super().__init__(model.server, tokenizer_folder, context_length, trust_remote_code)
        self._gguf, self._is_shortened = model, context_length != most_context

    def _choices(self, bodies: list[dict[str, Any]]) -> list[dict[str, Any]]:
        # As ids, since a GGUF file adds BOS or a leading space to a text only if its chats need that too.
        for body in bodies:
            if isinstance(body["prompt"], str):
                body["prompt"] = self.tokenizer.encode(body["prompt"])
        replies = [reply for _, reply in sorted(self._server.post_all("completions", bodies))]
        for body, reply in zip(bodies, replies, strict=True):
            if (
                reply["choices"][0].get("finish_reason") == "length"
                and self._is_shortened
                and reply["usage"]["completion_tokens"] < body["max_tokens"]
            ):
                raise WinnowError(
                    "lm_eval_tasks: an answer of a GGUF file outgrew llama-server's context. Give the task's "
                    f"max_gen_toks={body['max_tokens']} in lm_eval_generation, which makes room for it."
                )
        return [reply["choices"][0] | {"index": index} for index, reply in enumerate(replies)]

    def _check_echo(self) -> None:
        """Check nothing, since no echo is needed."""

    def _loglikelihood_tokens(self, requests: list[Any], *arguments: Any, **options: Any) -> list[tuple[float, bool]]:
        found = []
        with progress("lm-eval", len(requests)) as bar:
            for _, context, continuation in requests:
                if self._is_shortened and len(context + continuation) > self.max_length + 1:
                    raise WinnowError(
                        f"lm_eval_tasks: a request has {len(context + continuation):,} tokens, and a GGUF file is "
                        f"scored on {self.max_length:,} at most. Lower lm_eval_shots, or leave out that task."
                    )
                ids = (context + continuation)[-self.max_length - 1 : -1]  # cut on the left, as lm-eval's models do
                states = self._gguf.sequence_states(ids)[len(ids) - len(continuation) :]
                log_p, targets = (
                    checked_logits(self._gguf.logits(states)).log_softmax(-1).cpu(),
                    torch.tensor(continuation, dtype=torch.long),
                )
                found.append((float(log_p.gather(1, targets[:, None]).sum()), torch.equal(log_p.argmax(-1), targets)))
                bar.update()
        return found
