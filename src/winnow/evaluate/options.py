"""Define the options that decide a model's answers to a benchmark. This module imports no torch."""

from dataclasses import dataclass

EVALPLUS_CAP = 768  # new tokens


@dataclass(frozen=True)
class GenerationOptions:
    """GenerationOptions holds the config keys of the same names. None stands for `auto` or for no value."""

    prefill: bool | None
    thinking: bool
    max_new_tokens: int | None
    temperature: float
    top_p: float
    samples: int
    seed: int
    server_command: str | None

    @property
    def prefills(self) -> bool:
        """Return whether a chat model's answer is begun for it."""
        return not (self.thinking or self.server_command) if self.prefill is None else self.prefill
