"""Run copies and loads beside the computation."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import torch
from torch import Tensor

from winnow.engine.devices import make_current
from winnow.model.tensors.transfer import use_one_core

Result = TypeVar("Result")


class BackgroundWorker:
    """A worker runs tasks in order on one thread. On CUDA it has a stream too, so that its copies overlap kernels.

    A task sees all that the device was given before it was submitted, and its work is finished when its future is.
    On other accelerators it is finished when `submit` returns, since some, such as Apple's, are not thread-safe.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._thread = ThreadPoolExecutor(1, "winnow", _set_up_thread, (device,))
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def submit(self, task: Callable[[], Result]) -> Future[Result]:
        """Start the task. Its error, if any, is raised by the future's `result`."""
        queued = torch.cuda.current_stream(self._device).record_event() if self._stream is not None else None
        tasks = [task]  # popped, so that whatever the task refers to is freed before its future is done

        def run() -> Result:
            if self._stream is None or queued is None:
                return tasks.pop()()
            running = tasks.pop()  # its tensors must outlive its copies
            with torch.cuda.stream(self._stream):
                self._stream.wait_event(queued)
                try:
                    return running()
                finally:
                    self._stream.synchronize()

        future = self._thread.submit(run)
        if self._device.type not in ("cpu", "cuda"):
            wait([future])
        return future


def _set_up_thread(device: torch.device) -> None:
    if device.type == "cpu":
        use_one_core()
    else:
        make_current(device)


def adopt(tensors: Iterable[Tensor]) -> None:
    """Tell CUDA's allocator that the current stream uses these tensors, which a worker made.

    It would otherwise give their memory to the worker's next task while kernels still read them.
    """
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
