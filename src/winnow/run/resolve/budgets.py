"""Work out the room for weights from `fit_gb`, or from the memory and the context that the model is served with."""

import json
import math
from typing import NamedTuple

from winnow.errors import WinnowError, naming_model
from winnow.evaluate.memory import cache_bytes
from winnow.evaluate.subjects import Variant
from winnow.model import hub
from winnow.model.architecture.config import sections
from winnow.model.checkpoint.headers import CONFIG, read_json
from winnow.model.resolved import Original
from winnow.quantise.containers.base import USUAL_CONTEXT, Serving, Sizing
from winnow.quantise.formats import GGUF
from winnow.run.config.settings import Settings
from winnow.run.resolve.layouts import answer_request, in_torch_process
from winnow.run.resolve.models import check_length
from winnow.run.resolve.run import Devices
from winnow.run.resolve.variants import TooLarge, candidates
from winnow.store.files import fingerprint
from winnow.store.pins import Pins

_LEAST_CONTEXT = 512
_DRIVER_BYTES = 5e8  # for a GPU's own context and kernels; assumed
_PROCESS_BYTES, _TOKEN_BYTES = 5e7, 1000  # of llama-server on the host: its program, and each token of the vocabulary
_VLLM_SHARE, _VLLM_BYTES = 0.9, 2e9  # of a GPU, that it takes, and for its activations and graphs; assumed
_MOST_BITS = 8.5  # of a quantised weight


class Budgets(NamedTuple):
    variants: dict[float, list[Variant]]  # by the GB that the weights may take
    serving: Serving
    notices: list[str]


class _Room(NamedTuple):
    """The bytes that are left for weights, or None for a memory that was not named."""

    gpu: float | None
    host: float | None
    dense: float = 0  # the most that must be on the GPU, where the experts may leave it

    @property
    def total(self) -> float:
        lacks_room = (self.gpu is not None and self.gpu < self.dense) or (self.host is not None and self.host < 0)
        return 0 if lacks_room else (self.gpu or 0) + (self.host or 0)


def resolve_budgets(settings: Settings, model: Original, devices: Devices, pins: Pins) -> Budgets:
    """Return each budget's candidates, and how they are to be served."""
    if settings.context:
        check_length("context", settings.context, model.name, model.commit, pins)
    serving = Serving(context=settings.context, gpu_bytes=devices.memory_bytes)
    if not settings.names_memory:
        found = {size: candidates(settings, size, model, pins) for size in sorted(settings.fit_gb)}
        notices = dict.fromkeys(notice for _, some in found.values() for notice in some)
        return Budgets({size: variants for size, (variants, _) in found.items()}, serving, list(notices))
    rooms = _rooms(settings, model, vram := _vram_bytes(settings, devices), pins)
    context, room = max(rooms.items())
    fit_gb = math.floor(room.total / 1e6) / 1e3
    try:
        variants, size_notices = candidates(settings, fit_gb, model, pins)
    except TooLarge as error:
        raise WinnowError(_refusal(settings, rooms, error)) from None
    notice = f"{_named(settings)} leaves {fit_gb:g} GB for the weights, with a context of {context:,} tokens."
    placed = {"context": context, "gpu_room": room.gpu or 0, "limits_host": room.host is not None}
    if vram and vram < devices.memory_bytes:
        placed["gpu_share"] = math.floor(1000 * _VLLM_SHARE * vram / devices.memory_bytes) / 1000
    return Budgets({fit_gb: variants}, serving.model_copy(update=placed), [notice, *size_notices])


def _vram_bytes(settings: Settings, devices: Devices) -> float | None:
    if settings.vram_gb != "auto":
        return settings.vram_gb and 1e9 * settings.vram_gb
    if ":" in (settings.device or ""):
        raise WinnowError(f"vram_gb=auto can't be used with device={settings.device}. Give that GPU's gigabytes.")
    if not devices.memory_bytes:
        raise WinnowError("vram_gb=auto: this host has no GPU whose memory torch can read. Give the gigabytes.")
    return devices.memory_bytes


def _rooms(settings: Settings, model: Original, vram: float | None, pins: Pins) -> dict[int, _Room]:
    """Return the room with the wanted context, and with each half of that."""
    layout, wanted = model.layout, settings.context or USUAL_CONTEXT
    contexts = [wanted, *(half for n in range(1, wanted.bit_length()) if (half := wanted >> n) >= _LEAST_CONTEXT)]
    if settings.runtime not in GGUF.runtimes:
        assert vram
        token = (settings.runtime == "vllm" and _latent_bytes(model)) or cache_bytes(layout, 2)
        return {n: _Room(_VLLM_SHARE * vram - _VLLM_BYTES - n * token, None) for n in contexts}
    buffers = _buffer_bytes(settings, model, contexts, pins)
    if not settings.ram_gb:
        assert vram
        return {context: _Room(vram - _DRIVER_BYTES - size, None) for context, size in buffers.items()}
    host = 1e9 * settings.ram_gb - _PROCESS_BYTES - _TOKEN_BYTES * layout.vocabulary
    if not vram:
        return {context: _Room(None, host - size) for context, size in buffers.items()}
    # The host also has the embeddings and its own buffers, and experts leave the GPU a whole layer at a time.
    host -= (layout.vocabulary * layout.width + layout.parts.largest_layer) * _MOST_BITS / 8 + min(buffers.values())
    dense = layout.parameters_with(0) * _MOST_BITS / 8
    return {context: _Room(vram - _DRIVER_BYTES - size, host, dense) for context, size in buffers.items()}


def _latent_bytes(model: Original) -> int:
    """Return what vLLM caches of a token with latent attention, or 0 for a model without that."""
    config = sections(read_json(model.folder() / CONFIG))[-1]
    latent = config.get("kv_lora_rank") or 0
    return latent and 2 * model.layout.depth * (latent + (config.get("qk_rope_head_dim") or 0))


def _buffer_bytes(settings: Settings, model: Original, contexts: list[int], pins: Pins) -> dict[int, int]:
    def ask() -> list[int]:
        GGUF.check_tools(settings.gguf_converter)
        sizing = Sizing(model=model, counts=[], gguf_converter=settings.gguf_converter, quantiser=settings.quantiser)
        return json.loads(in_torch_process(_ask_llama_cpp, [model.name, sizing.model_dump_json(), contexts]))

    return dict(zip(contexts, pins.once(f"buffers {fingerprint(model.identity, contexts)}", ask), strict=True))


def _ask_llama_cpp(model_name: str, request: str, contexts: list[int]) -> str:
    from winnow.quantise.llama_cpp.loading import context_bytes
    from winnow.quantise.llama_cpp.outline import read_outline

    sizing = Sizing.model_validate_json(request)
    if commit := sizing.model.commit:
        hub.fetch_companions(sizing.model.name, commit)
    with naming_model(model_name):
        outline = read_outline(sizing.stored, sizing.gguf_converter, sizing.model.folder())
        return json.dumps(context_bytes(outline, contexts))


def _named(settings: Settings) -> str:
    values = {"vram_gb": settings.vram_gb, "ram_gb": settings.ram_gb}.items()
    return " with ".join(f"{key}={value if value == 'auto' else f'{value:g}'}" for key, value in values if value)


def _refusal(settings: Settings, rooms: dict[int, _Room], error: TooLarge) -> str:
    """Say which memory or context would do."""
    (context, room), least = max(rooms.items()), error.least_bytes + 1e6  # since a budget is rounded down
    if room.gpu is not None and room.host is not None:
        gpu = max(0, room.dense - room.gpu)
        lacking = {"vram_gb": gpu, "ram_gb": max(-room.host, least - room.gpu - gpu - room.host)}
    elif room.gpu is not None:
        lacking = {"vram_gb": (least - room.gpu) / (1 if settings.runtime in GGUF.runtimes else _VLLM_SHARE)}
    else:
        lacking = {"ram_gb": least - (room.host or 0)}
    more = " and ".join(f"{math.ceil(size / 1e7) / 100:g} GB to {key}" for key, size in lacking.items() if size > 0)
    shorter = max((length for length, other in rooms.items() if other.total >= least), default=0)
    return (
        f"{_named(settings)}: no model fits with a context of {context:,} tokens, since {error.fact}. "
        f"Add {more}{f', or set context={shorter}' if shorter else ''}."
    )


if __name__ == "__main__":
    answer_request(_ask_llama_cpp)
