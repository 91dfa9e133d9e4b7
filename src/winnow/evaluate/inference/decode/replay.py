"""Replay decode steps as device graphs. Launching a step's thousands of kernels takes longer than running them.

A graph fixes every shape and address, so it covers a rounded-up number of rows and columns, reads its tokens and
position from tensors, and masks the rest.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from winnow.engine.devices import is_out_of_memory
from winnow.errors import first_line
from winnow.evaluate.inference.decode.kv_cache import KeyValueStore, cache_argument

log = logging.getLogger(__name__)

Step = Callable[[], Tensor]
Capture = Callable[[Step], Step]

_COLUMN_MULTIPLE = 256
_MOST_ERROR = 0.1  # between a graph's logits and the plain step's, relative to their spread; rounding gives about 0.01


def device_capture(model: Any) -> Capture | None:
    """Return a function that captures a step as a graph, or None where graphs can't be used."""
    device = model.device
    graph_class = torch.cuda.CUDAGraph if device.type == "cuda" else getattr(torch.accelerator, "Graph", None)
    if device.type == "cpu" or graph_class is None or len({weight.device for weight in model.parameters()}) > 1:
        return None

    def capture(step: Step) -> Step:
        graph = graph_class()
        torch.accelerator.synchronize(device)
        with torch.accelerator.device_index(device.index), _side_stream(device):
            with _refusing_to_wait(device):
                step()  # libraries set themselves up on a stream's first use, which a graph can't hold
            torch.accelerator.synchronize(device)
            torch.accelerator.empty_cache()  # a graph can neither use the cached blocks nor free them
            graph.capture_begin()
            try:
                logits = step()
            finally:
                graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay

    return capture


@cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


@contextmanager
def _refusing_to_wait(device: torch.device) -> Iterator[None]:
    """Make CUDA kernels that synchronise with the host raise, since a capture that one breaks may never end."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Replayer:
    """A Replayer runs decode steps as graphs. After a failure it warns once, and that model's steps run eagerly."""

    def __init__(self, model: Any, store: KeyValueStore, capture: Capture) -> None:
        self._model, self._store, self._capture = model, store, capture
        # Per row its token and its first column, and then the column to write.
        self._inputs = torch.zeros(2 * store.rows + 1, dtype=torch.long, device=model.device)
        self._graph: tuple[tuple[int, int], Step] | None = None

    def step(self, tokens: list[int], starts: list[int], end: int, plain: Step) -> Tensor:
        """Return the logits after `tokens`, which fill the column before `end`. Repeating a step changes nothing."""
        if getattr(self._model, "winnow_cannot_replay", False):
            return plain()
        spare = [0] * (self._store.rows - len(tokens))
        self._inputs.copy_(torch.tensor([*tokens, *spare, *starts, *spare, end - 1]))
        rows = min(self._store.rows, 1 << (len(tokens) - 1).bit_length())
        shape = rows, min(self._store.columns, end + -end % _COLUMN_MULTIPLE)
        if self._graph and self._graph[0] == shape:
            return self._graph[1]()[: len(tokens)]
        self._graph = None  # rows only fall and columns only grow, so it is never needed again
        try:
            replay = self._capture(lambda: self._fixed_step(*shape))
            replayed = replay()[: len(tokens)].float()
            logits = plain()
            errors = (replayed - logits).norm(dim=-1) / (logits - logits.mean(-1, keepdim=True)).float().norm(dim=-1)
            if not errors.median() <= _MOST_ERROR:
                raise ValueError("its logits differ from the plain step's")
        except Exception as error:  # a kernel that waits for the host, a mask of another kind, too little memory
            if is_out_of_memory(error) and len(tokens) > 1:
                raise  # half the rows may fit
            log.warning("Decode steps can't be replayed as graphs, and run plainly (%s)", first_line(error))
            self._model.winnow_cannot_replay = True
            return plain()
        self._graph = shape, replay
        return logits

    def _fixed_step(self, rows: int, columns: int) -> Tensor:
        tokens, starts = self._inputs[:-1].view(2, -1)[:, :rows, None]
        column, config = self._inputs[-1:], self._model.config
        places = torch.arange(columns, device=column.device)

        def mask(window: int | None) -> Tensor:
            is_seen = (places >= starts) & (places <= column) & (places > column - (window or columns))
            if config._attn_implementation != "eager":
                return is_seen[:, None, None]
            return torch.where(is_seen, 0, torch.finfo(self._model.dtype).min).to(self._model.dtype)[:, None, None]

        window, kinds = getattr(config, "sliding_window", None), set(getattr(config, "layer_types", None) or [])
        masks = {"full_attention": mask(None), "sliding_attention": mask(window)}
        with torch.no_grad():
            return self._model(
                input_ids=tokens,
                attention_mask=masks if len(kinds) > 1 else masks[min(kinds, default="sliding_attention")],
                position_ids=column - starts,
                use_cache=True,
                **{cache_argument(self._model): self._store.fixed(rows, columns, column)},
            ).logits[:, -1]
