"""Refuse sequences that are longer than the model's context."""

from pathlib import Path
from typing import Any

from winnow.errors import WinnowError
from winnow.model import hub
from winnow.model.checkpoint.headers import CONFIG, read_json
from winnow.store.pins import Pins

_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "model_max_length")
_STRETCHING = ("yarn", "linear", "dynamic")  # the kinds of RoPE scaling whose factor multiplies the context


def check_seq_len(seq_len: int, name: str, commit: str | None, pins: Pins) -> None:
    def read() -> int | None:
        folder = hub.model_folder(name, commit) if commit else Path(name).expanduser()
        return context_length(read_json(folder / CONFIG))

    most = pins.once(f"context {name}@{commit}", read) if commit else read()
    if most and seq_len > most:
        raise WinnowError(
            f"seq_len={seq_len}: model={name} has a context of {most:,} tokens, and its outputs beyond that mean "
            f"nothing. Set seq_len={most} or less."
        )


def context_length(config: dict[str, Any]) -> int | None:
    """Return the most tokens that a config allows, if it says. RoPE scaling may have been added to it by hand."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    length = next((text[key] for key in _LENGTH_KEYS if isinstance(text.get(key), int)), None)
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    if not length or not isinstance(rope, dict) or rope.get("rope_type", rope.get("type")) not in _STRETCHING:
        return length
    factor, original = rope.get("factor"), rope.get("original_max_position_embeddings") or length
    return (
        max(length, int(factor * original)) if isinstance(factor, int | float) and isinstance(original, int) else length
    )
