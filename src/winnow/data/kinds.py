"""The kinds of token that fidelity and the refit tell apart."""

from enum import IntEnum
from typing import NamedTuple


class Kind(IntEnum):
    """What a token is part of. The model would itself generate all but the prompt. Files store these numbers."""

    PROMPT = 0  # with the template's markup, tool definitions and tool results
    ANSWER_TEXT = 1  # of the assistant, and all plain text
    REASONING = 2
    TOOL_CALL = 3


NO_CALL = -1


class Span(NamedTuple):
    """Characters of a rendered row that the model would generate."""

    start: int
    end: int
    kind: Kind
    call: int = NO_CALL  # the tool call's number in its row
