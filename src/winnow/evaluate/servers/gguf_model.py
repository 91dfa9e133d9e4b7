"""Get a GGUF file's predictions for given tokens from `llama-server`, so that they are the runtime's."""

import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.evaluate.memory import REQUESTS_IN_FLIGHT
from winnow.evaluate.servers.client import Server, ServerOptions, serving
from winnow.evaluate.servers.command import NO_SAMPLING_DEFAULTS
from winnow.progress import progress
from winnow.quantise.llama_cpp.head import OutputHead
from winnow.quantise.llama_cpp.tools import find_program

_CHECKED_TOKENS = 10  # the likeliest
_MOST_LOGIT_ERROR = 0.05  # as a share of the logits' range; the server rounds the output matrix's input, and we do not


class GgufModel:
    """A GgufModel gives llama.cpp's final states, with its rounding of activations, and their logits."""

    def __init__(self, server: Server, head: OutputHead) -> None:
        self.server, self._head = server, head

    def states(self, tokens: Tokens, description: str = "fidelity") -> Tensor:
        """Return the final norm's output at every token that is not padding: [T, D]."""
        states, pairs = [], zip(tokens.input_ids, tokens.attention_mask.bool(), strict=True)
        with progress(description, tokens.count) as bar, ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
            for found in pool.map(self.sequence_states, [ids[mask].tolist() for ids, mask in pairs]):
                states.append(found)
                bar.update(len(found))
        return torch.cat(states)

    def logits(self, states: Tensor) -> Tensor:
        """Return the logits, in float32: [T, D] -> [T, vocabulary]."""
        return self._head.logits(states)

    def check_head(self) -> None:
        """Raise unless `logits` agrees with the server, as it would not if the architecture had another head."""
        ids = [1, 2]
        body = {"prompt": ids, "n_predict": 1, "n_probs": _CHECKED_TOKENS, "temperature": 0, "cache_prompt": False}
        logits = self.logits(self.sequence_states(ids))[-1].cpu()
        # The server gives no probabilities if it chooses a part of a character. They are those before the grammar.
        reply = self.server.post("completion", body | {"grammar": 'root ::= "a"'})
        likeliest = reply["completion_probabilities"][0]["top_logprobs"]
        ours = logits.log_softmax(-1)[[entry["id"] for entry in likeliest]]
        theirs = torch.tensor([entry["logprob"] for entry in likeliest])
        error = float((ours - theirs)[theirs.exp() > 0].abs().max())
        if not error <= _MOST_LOGIT_ERROR * float(logits.max() - logits.min()):
            raise WinnowError(
                f"Winnow's log-probabilities for this GGUF file are {error:.2g} from llama-server's, so its fidelity "
                "can't be measured. Set fidelity=false, and please report the architecture."
            )

    def sequence_states(self, ids: list[int]) -> Tensor:
        """Return one sequence's states. They come as JSON: the server has base64 only for pooled ones."""
        # JSON has null for NaN, which numpy reads back. The server sends zeros for a state that it lost.
        states = np.array(self.server.post("embeddings", {"content": ids})[0]["embedding"], np.float32)
        if len(states) != len(ids) or not (np.isfinite(states).all() and states.any(1).all()):
            raise self.server.fault("it did not give a finite state for each token")
        return torch.from_numpy(states)


@contextmanager
def running_gguf(
    path: Path,
    seq_len: int,
    log: Path,
    threads: int,
    timeout: float = 3600,
    device: torch.device | str = "cpu",
    new_tokens: int = 0,
) -> Iterator[GgufModel]:
    """Start `llama-server` for sequences of up to `seq_len` tokens, yield the model, and stop the server.

    llama.cpp uses whichever GPUs it sees and was built for. `device` holds the output matrix. `new_tokens` is room
    to generate beyond `seq_len`.
    """
    head = OutputHead(path, device)
    command = (
        f"{shlex.quote(str(find_program('llama-server')))} --model {{checkpoint}} --host 127.0.0.1 --port {{port}} "
        f"--embeddings --pooling none --parallel 1 --threads {threads} --no-warmup --cache-ram 0 "
        # A sequence must fit in one batch. No template is used, so the model's need not be one that llama.cpp reads.
        f"--ctx-size {seq_len + new_tokens + 8} --batch-size {seq_len + 8} --ubatch-size {seq_len + 8} "
        f"--chat-template chatml {NO_SAMPLING_DEFAULTS}"
    )
    with serving(ServerOptions(command, 1, timeout, False, is_scoring=False), path, 0, log) as server:
        model = GgufModel(server, head)
        model.check_head()
        yield model
