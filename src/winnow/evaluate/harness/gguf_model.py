"""Define the model that lm-eval is given for a GGUF file."""

from pathlib import Path
from typing import Any

import torch

from winnow.evaluate.harness.models import ServedModel
from winnow.inference.server_gguf import GgufModel
from winnow.progress import progress


class ServedGguf(ServedModel):
    """llama-server gives no log-probabilities for a prompt, so they are computed from its final states."""

    def __init__(self, model: GgufModel, tokenizer_folder: Path, context_length: int, trust_remote_code: bool) -> None:
        super().__init__(model.server, tokenizer_folder, context_length, trust_remote_code)
        self._gguf = model

    def _check_echo(self) -> None:
        """Check nothing, since no echo is needed."""

    def _loglikelihood_tokens(self, requests: list[Any], *arguments: Any, **options: Any) -> list[tuple[float, bool]]:
        found = []
        with progress("lm-eval", len(requests)) as bar:
            for _, context, continuation in requests:
                ids = (context + continuation)[-self.max_length - 1 : -1]  # cut on the left, as lm-eval's models do
                states = self._gguf.sequence_states(ids)[len(ids) - len(continuation) :]
                log_p, targets = (
                    self._gguf.logits(states).log_softmax(-1).cpu(),
                    torch.tensor(continuation, dtype=torch.long),
                )
                found.append((float(log_p.gather(1, targets[:, None]).sum()), torch.equal(log_p.argmax(-1), targets)))
                bar.update()
        return found
