"""Find the text that the model would itself generate in a rendered conversation, for any chat template.

The conversation is rendered again with markers around each message's parts, which shows where the template put them.
An assistant's turn then starts where the template's generation prompt ends, and ends where the template would end a
conversation that stopped there. Templates rewrite earlier turns, so only the text next to a marker is compared.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Any

from winnow.data.kinds import Kind, Span
from winnow.data.messages import Message
from winnow.data.reasoning_marks import REASONING_MARKS

Render = Callable[..., str]  # messages and the template's options -> text, which is empty if the template refuses

# Letters and digits, which no template escapes or trims.
_MARKER = re.compile(r"WinnowMarker(\d+)(Text|TextEnd|Thought|ThoughtEnd|Call\d+)Q")
_UNIT = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|.", re.DOTALL)  # so that two special tokens share no start
_CLOSINGS = "|".join(map(re.escape, [*REASONING_MARKS.values(), "<|end|>"]))  # the last is gpt-oss's, before a call
_UP_TO_REASONINGS_END = re.compile(rf"(?:.*(?:{_CLOSINGS})\s*)?", re.DOTALL)
_THINKING_OFF = {"enable_thinking": False, "thinking": False}
_ANY_ANSWER = {"role": "assistant", "content": "WinnowAnswer"}


@dataclass(frozen=True)
class _Rendering:
    text: str  # without the markers
    places: dict[tuple[int, str], int]  # by turn and part, in the order in which they first occur

    @classmethod
    def of(cls, marked: str) -> "_Rendering":
        places: dict[tuple[int, str], int] = {}
        removed = 0
        for match in _MARKER.finditer(marked):
            places.setdefault((int(match[1]), match[2]), match.start() - removed)
            removed += len(match[0])
        return cls(_MARKER.sub("", marked), places)

    def agrees_until(self, excerpt: "_Rendering") -> int:
        """Return how far this text goes on as `excerpt` does, from the last marker that both have."""
        if not (marker := next((marker for marker in reversed(excerpt.places) if marker in self.places), None)):
            return 0
        start, tail = self.places[marker], excerpt.text[excerpt.places[marker] :]
        return start + _shared_length(_UNIT.findall(tail), _UNIT.findall(self.text, start, start + 2 * len(tail) + 99))


def answer_spans(messages: Sequence[Message], render: Render, text: str, has_call_markup: bool) -> list[Span] | None:
    """Return the spans of `text`, of which later ones override earlier ones, or None if the markers change it."""
    marked = [_with_markers(message, number) for number, message in enumerate(messages)]
    if (whole := _Rendering.of(render(marked))).text != text:
        # Some templates compare the user's turns with each other, or look for tags at their ends.
        repeats = Counter(message["content"] for message in messages)
        for number, message in enumerate(messages):
            if message["role"] == "user" and (repeats[message["content"]] > 1 or message["content"].startswith("<")):
                marked[number] = message
        if (whole := _Rendering.of(render(marked))).text != text:
            return None
    places: list[dict[str, int]] = [{} for _ in messages]
    for (number, part), place in whole.places.items():
        places[number][part] = place
    spans: list[Span] = []
    end = calls = 0
    for number, message in enumerate(messages):
        if message["role"] == "assistant" and (parts := places[number]):
            context = _context(marked, number)
            prompt_end = _prompt_end(whole, context, render, has_reasoning="Thought" in parts)
            start = min(max(prompt_end, end), *parts.values()) if prompt_end else min(parts.values())
            end = max(whole.agrees_until(_Rendering.of(render([*context, marked[number]]))), *parts.values())
            end = start + len(text[start:end].rstrip())  # a model stops before the line break after its turn
            spans += _turn_spans(text, start, end, parts)
            if "Call0" in parts:
                only_calls = {"role": "assistant", "content": "", "tool_calls": marked[number]["tool_calls"]}
                calls_end = whole.agrees_until(_Rendering.of(render([*context, only_calls])))
                spans += _call_spans(text, start, end, calls_end, parts, message["tool_calls"], calls)
                if not has_call_markup:  # Winnow made up what opens the call, so no model can know it
                    opening = next(span for span in spans[::-1] if span.call == calls)
                    spans.append(Span(opening.start, parts["Call0"], Kind.PROMPT))
                calls += len(message["tool_calls"])
    return spans


def _with_markers(message: Message, number: int) -> Message:
    def marker(part: str) -> str:
        return f"WinnowMarker{number}{part}Q"

    def around(text: str, part: str) -> str:
        core = text.strip()  # templates trim it
        return text.replace(core, marker(part) + core + marker(f"{part}End"), 1) if core else text

    def named(call: dict[str, Any], place: int) -> dict[str, Any]:
        return call | {"function": call["function"] | {"name": marker(f"Call{place}") + call["function"]["name"]}}

    marked = message | {"content": around(message["content"], "Text")}
    if "reasoning" in message:
        marked["reasoning"] = around(message["reasoning"], "Thought")
    if "tool_calls" in message:
        marked["tool_calls"] = [named(call, place) for place, call in enumerate(message["tool_calls"])]
    return marked


def _context(messages: Sequence[Message], number: int) -> list[Message]:
    """Return a few turns before this one that a template accepts. Rendering all of them would take quadratic time."""
    before = range(number - 1, -1, -1)
    question = next((place for place in before if messages[place]["role"] == "user"), 0)
    step = next((place for place in before if messages[place]["role"] == "assistant"), 0)
    return [messages[question], *messages[step:number]] if step > question else list(messages[question:number])


def _prompt_end(whole: _Rendering, context: list[Message], render: Render, has_reasoning: bool) -> int:
    """Return where the generation prompt after the context ends, or 0 if that can't be told."""
    if not context:
        return 0
    prompts = [render(context, add_generation_prompt=True)]
    if prompts[0] == render(context):  # the template has none, so take what it puts before an answer
        prompts = [render([*context, _ANY_ANSWER]).rpartition(_ANY_ANSWER["content"])[0] or prompts[0]]
    elif not has_reasoning:
        prompts.append(render(context, add_generation_prompt=True, **_THINKING_OFF))
    return max(whole.agrees_until(_Rendering.of(prompt)) for prompt in prompts)


def _turn_spans(text: str, start: int, end: int, parts: dict[str, int]) -> Iterator[Span]:
    said_from = _after_reasoning(text, start, end, parts)
    # The empty reasoning block of a turn without reasoning is the template's.
    yield Span(start, said_from, Kind.REASONING if "ThoughtEnd" in parts else Kind.PROMPT)
    yield Span(said_from, end, Kind.ANSWER_TEXT)


def _after_reasoning(text: str, start: int, end: int, parts: dict[str, int]) -> int:
    thought_end = parts.get("ThoughtEnd", start)
    later = (parts[part] for part in ("Text", "Call0") if parts.get(part, -1) >= thought_end)
    closing = _UP_TO_REASONINGS_END.match(text, thought_end, min(later, default=end))
    return closing.end() if closing else thought_end


def _call_spans(
    text: str, start: int, end: int, calls_end: int, parts: dict[str, int], calls: Sequence[Message], number: int
) -> Iterator[Span]:
    """Yield a turn's calls, numbered from `number`. `calls_end` is where they would end a turn without text."""
    names = {place: parts[f"Call{place}"] for place in range(len(calls)) if f"Call{place}" in parts}
    before = {part: place for part, place in parts.items() if place <= names[0]}
    first = before.get("TextEnd") or _after_reasoning(text, start, end, before)
    opening = _UNIT.findall(text[first : names[0]].lstrip())[::-1]
    edges = [names[0] - len("".join(opening))]
    edges += (
        name - _shared_length(opening, _UNIT.findall(text, last, name)[::-1]) for last, name in pairwise(names.values())
    )
    if after := [parts[part] for part in ("Thought", "Text") if parts.get(part, 0) > names[0]]:
        end = min(max(calls_end, edges[-1]), *after)
        yield Span(end, min(after), Kind.PROMPT)  # Gemma-4 puts the tools' results between a turn's calls and its text
    for place, (left, right) in zip(names, pairwise([*edges, end]), strict=True):
        yield Span(left, right, Kind.TOOL_CALL, number + place)
        if (at := text.find(calls[place]["id"], left, right)) >= 0:  # Winnow made it up, so no model can know it
            yield Span(at, at + len(calls[place]["id"]), Kind.PROMPT)


def _shared_length(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the number of characters in the units that both begin with."""
    return sum(len(unit) for unit, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
