"""A stand-in accelerator: a torch device whose tensors are wrapped CPU tensors.

It refuses what a GPU refuses, which is to mix devices or to read its memory from the host. It counts what keeps a GPU
idle: launches, blocking copies and waits. It has no streams, graphs, compiler or memory limit, and no speed.

A device can't be unregistered, so it is installed only in processes of its own:

    python tests/support/accelerator.py winnow --config device=standin ...
"""

import os
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch.utils._device import _device_constructors

NAME = "standin"
DEVICES = 2
MEMORY_BYTES = 12 * 10**9

aten = torch.ops.aten
# The size or the success of these depends on values, so on a GPU the host waits for them.
_WAITS = {
    *(aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount, aten.unique_consecutive),
    *(aten._unique2, aten.unique_dim, aten._linalg_check_errors, aten.is_nonzero),
}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # may take indices from the host
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}

_counters: list[Counter] = []
_pinned = weakref.WeakSet()  # storages
_thread = threading.local()  # as on CUDA, each thread has a current device
_libraries = []  # a registration ends with its library


@contextmanager
def counting():
    """Yield the counts within the block. `copies` go between host and device; `blocking` ones are among them."""
    _counters.append(counts := Counter())
    try:
        yield counts
    finally:
        _counters.pop()


def _count(**amounts):
    for counts in _counters:
        counts.update(amounts)


class OnDevice(torch.Tensor):
    """A tensor on the stand-in, whose values are in `held`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held, device):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=device, **layout)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"OnDevice({self.held}, {self.device})"

    def __tensor_flatten__(self):  # with this, `Module.to` and `Parameter` keep the wrapper whole
        return ["held"], self.device

    @staticmethod
    def __tensor_unflatten__(inner, device, *_):
        return OnDevice(inner["held"], device)

    def __format__(self, specification):
        return format(self.cpu(), specification)

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, *args, **kwargs or {})


def _run(operation, *args, **kwargs):
    kind = operation.overloadpacket
    if kind is aten.copy_:
        return _copy(*args, **kwargs)
    if kind is aten._copy_from:
        return _copy(args[1], args[0], *args[2:])
    if kind is aten._to_copy and _indexed(kwargs.get("device") or args[0].device) != args[0].device:
        non_blocking = kwargs.pop("non_blocking", False)
        return _copy(aten.empty_like(args[0], **kwargs), args[0], non_blocking)

    tensors = []
    held_args, *held_values = _mapped(lambda tensor: tensors.append(tensor) or _held(tensor), [args, *kwargs.values()])
    device = _indexed(kwargs["device"]) if kwargs.get("device") else _common_device(kind, args, tensors)
    _account_for(operation, args, kwargs)
    args, kwargs = held_args, dict(zip(kwargs, held_values, strict=True))
    if kwargs.get("device") and device.type == NAME:
        kwargs["device"] = "cpu"
    if kind is aten.histc:  # CUDA's takes integers, and the CPU's does not
        result = operation(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    else:
        result = operation(*args, **kwargs)
    written = {id(t.held): t for t in tensors if isinstance(t, OnDevice)} if operation._schema.is_mutable else {}

    def wrapped(value):
        return _with_layout_of_held(written[id(value)]) if id(value) in written else OnDevice(value, device)

    return _mapped(wrapped, result) if device.type == NAME else result


def _attention(operation, query, *args, **kwargs):
    """Run it as one kernel, or taken apart where a gradient must pass through it."""
    return (operation.decompose if query.requires_grad else partial(_run, operation))(query, *args, **kwargs)


def _mapped(function, value):
    """Apply the function to each tensor in nested lists. torch's `tree_map` would take most of the stand-in's time."""
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def _common_device(kind, args, tensors):
    """Return the device of an operation's tensors. As on CUDA, single numbers and indices may be on the host."""
    indices = args[1] if kind in _INDEXING and isinstance(args[0], OnDevice) else ()
    on_host = [index for index in indices if index is not None and not isinstance(index, OnDevice)]
    _count(copies=len(on_host), blocking=len(on_host))
    placed = (t for t in tensors if (t.ndim or isinstance(t, OnDevice)) and not any(t is index for index in on_host))
    devices = {tensor.device for tensor in placed}
    if len(devices) > 1 or (kind.__name__.endswith("_") and not isinstance(tensors[0], OnDevice)):
        raise RuntimeError(f"{kind} expected all tensors on one device, but got {[str(t.device) for t in tensors]}")
    return devices.pop()


def _account_for(operation, args, kwargs):
    kind = operation.overloadpacket
    has_mask = kind in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
    is_unsized = operation is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
    is_free = (
        operation.is_view or torch.Tag.inplace_view in operation.tags or kind in (*_ALLOCATIONS, aten._unsafe_view)
    )
    _count(launches=not is_free, waits=kind in _WAITS or has_mask or is_unsized)


def _copy(target, source, non_blocking=False):
    on_host = [tensor for tensor in (target, source) if not isinstance(tensor, OnDevice)]
    if on_host:
        _count(copies=1, blocking=not (non_blocking and _is_pinned(on_host[0])))
        _count(**{"bytes_in" if on_host[0] is source else "bytes_out": on_host[0].nbytes})
    else:
        _count(launches=1)
    _held(target).copy_(_held(source))
    return target


def _held(value):
    return value.held if isinstance(value, OnDevice) else value


def _with_layout_of_held(tensor):
    """Follow an operation that has changed a shape in place, as `out=` may."""
    held = tensor.held
    if (tensor.shape, tensor.stride()) != (held.shape, held.stride()):
        tensor.data = OnDevice(held, tensor.device)
    return tensor


def _indexed(device):
    device = torch.device(device)
    if device.type == NAME and (device.index or 0) >= DEVICES:
        raise RuntimeError("invalid device ordinal")
    return torch.device(NAME, _current()) if device.type == NAME and device.index is None else device


def _current():
    return getattr(_thread, "index", 0)


def _exchange(index):
    before, _thread.index = _current(), index
    return before


def _is_pinned(tensor):
    return not isinstance(tensor, OnDevice) and tensor.untyped_storage() in _pinned


def _pinning(empty):
    def allocate(*args, pin_memory=False, **kwargs):
        tensor = empty(*args, **kwargs)
        if pin_memory:
            _pinned.add(tensor.untyped_storage())
        return tensor

    return allocate


class _Backend(torch.utils.backend_registration._DummyBackendModule):
    def current_device(self):
        return _current()

    def device_count(self):
        return DEVICES

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


def install():
    """Register the stand-in as this process's accelerator."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    # These have no tensor of ours among their arguments, or torch calls them with subclasses switched off.
    for operation in (aten.empty.memory_format, aten.empty_strided.default, aten._copy_from.default):
        library.impl(operation, partial(_run, operation), "PrivateUse1")
    attention = aten.scaled_dot_product_attention.default  # one kernel on a GPU, and otherwise taken apart by torch
    library.impl(attention, partial(_attention, attention), "AutogradPrivateUse1")
    # A backend in Python has no allocator, for the device or for pinned memory.
    _device_constructors()  # remembers the real `torch.empty`, by which `with torch.device(...)` knows it
    torch.empty, torch.Tensor.is_pinned = _pinning(torch.empty), _is_pinned
    torch._C._accelerator_getDeviceIndex = _current
    for name in ("setDeviceIndex", "exchangeDevice", "maybeExchangeDevice"):
        setattr(torch._C, f"_accelerator_{name}", _exchange)
    torch._C._accelerator_synchronizeDevice = lambda _: _count(waits=1)
    torch._C._accelerator_isAllocatorInitialized = lambda: False
    torch._C._accelerator_getMemoryInfo = lambda _: (MEMORY_BYTES, MEMORY_BYTES)
    torch.accelerator.Graph = None


def environment(folder):
    """Return the variables with which every process gets the stand-in, as it would a vendor's plug-in for torch."""
    (plugin := Path(folder) / f"{NAME}-0.dist-info").mkdir()
    (plugin / "METADATA").write_text(f"Name: {NAME}\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(f"[torch.backends]\n{NAME} = accelerator:install\n")
    (Path(folder) / "accelerator.py").symlink_to(Path(__file__).resolve())
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "TORCHDYNAMO_DISABLE": "1"}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as plugins:
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | environment(plugins)))
