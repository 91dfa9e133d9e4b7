"""Refuse logits from which no token can be chosen. The likeliest of a row with NaN would pass for an answer."""

from torch import Tensor

from winnow.errors import WinnowError


def checked_logits(logits: Tensor, model: str = "The model") -> Tensor:
    """Return the logits, [..., vocabulary], unless some are NaN or infinite. Minus infinity may bar single tokens."""
    if not logits.amax(-1).isfinite().all():
        raise WinnowError(
            f"{model} gives NaN or infinity as logits. Try dtype=float32; if that fails too, its weights are damaged."
        )
    return logits
