"""Compile functions, and fall back to their plain form if that fails."""

import logging
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn

from winnow.engine.devices import is_device_fault
from winnow.errors import first_line

log = logging.getLogger(__name__)

BACKEND = "inductor"

# Tokens × layers × stream width. On an H100 this much takes 25 seconds, of which compiling saves 13 and costs 10.
_WORK_THAT_REPAYS = 5e10


def repays_compiling(device: torch.device, tokens: int, depth: int, width: int) -> bool:
    """Return whether compiling saves time. A CPU's goes into matrix products, which it leaves as they are."""
    return device.type != "cpu" and tokens * depth * width >= _WORK_THAT_REPAYS


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function compiled, or plain once compiling has failed. It must have no side effects."""
    fast: Callable[..., Any] | None = torch.compile(function, backend=BACKEND)

    def run(*arguments: Any, **options: Any) -> Any:
        nonlocal fast
        try:
            if fast:
                return fast(*arguments, **options)
        except Exception as error:  # a missing compiler, an unknown operation, a kernel that won't launch
            if is_device_fault(error):
                raise
            log.warning("%s can't be compiled, and runs as it is (%s)", function.__qualname__, first_line(error))
            fast = None
        return function(*arguments, **options)

    return run


def compile_parts(layer: nn.Module, but: set[str]) -> None:
    """Compile a layer's attention, norms and so on. All layers share one compilation of each."""
    for name, part in layer.named_children():
        if name not in but and "forward" not in vars(part):
            part.forward = _bound(compiled(type(part).forward), weakref.ref(part))


def _bound(forward: Callable[..., Any], part: Callable[[], nn.Module | None]) -> Callable[..., Any]:
    """Bind `forward` weakly, since a cycle would keep the layer's weights until the collector runs."""
    return lambda *arguments, **options: forward(part(), *arguments, **options)
