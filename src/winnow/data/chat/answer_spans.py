"""Find the text that the model would itself generate in a rendered conversation, for any chat template.

Markers show where the template put each message's parts. An assistant's turn then starts where the template's
generation prompt ends, and ends where the template would end a conversation that stopped there. Templates rewrite
earlier turns, so only the text next to a marker is compared.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise, takewhile

from winnow.data.chat.fitting import NO_TEXT
from winnow.data.chat.markers import Rendering, answers_in_context, with_markers
from winnow.data.chat.reasoning import REASONING_MARKS, thinking_switches
from winnow.data.kinds import Kind, Span
from winnow.data.rows.messages import Message

Excerpt = Callable[..., Rendering]  # a few turns and the template's options -> text, empty if the template refuses

_UNIT = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|.", re.DOTALL)  # so that two special tokens share no start
_CLOSINGS = "|".join(map(re.escape, [*REASONING_MARKS.values(), "<|end|>"]))  # the last is gpt-oss's, before a call
_UP_TO_REASONINGS_END = re.compile(rf"(?:.*(?:{_CLOSINGS})\s*)?", re.DOTALL)
_ANY_ANSWER = {"role": "assistant", "content": "WinnowAnswer"}
_EMPTY_ANSWER = {"role": "assistant", "content": NO_TEXT}  # which Winnow added


def answer_spans(turns: Sequence[Message], whole: Rendering, excerpt: Excerpt, has_call_markup: bool) -> list[Span]:
    """Return the spans of the rendered text, of which later ones override earlier ones."""
    places: list[dict[str, int]] = [{} for _ in turns]
    for (number, part), place in whole.places.items():
        places[number][part] = place
    marks_before = {
        later.turn: mark.place for mark, later in reversed(list(pairwise(whole.marks))) if mark.turn != later.turn
    }
    spans: list[Span] = []
    text, end, calls = whole.text, 0, 0
    for number, earlier in answers_in_context(turns):
        if not (parts := places[number]) or turns[number] == _EMPTY_ANSWER:
            continue
        context = _outline([turns[place] for place in earlier])
        turn = with_markers(turns[number], len(context), keeps_text=False)
        agreed = partial(_agreed_length, whole, [*earlier, number])
        prompt_end = max(map(agreed, _prompts(context, excerpt, has_reasoning="Thought" in parts)), default=0)
        start = min(parts.values())
        # A prompt that ends before another turn's text was not found: the template has moved that turn.
        if prompt_end and prompt_end >= min(marks_before.get(number, 0), start):
            start = min(max(prompt_end, end), start)
        end = max(agreed(excerpt([*context, turn])), *parts.values())
        end = start + len(text[start:end].rstrip())  # a model stops before the line break after its turn
        spans += _turn_spans(text, start, end, parts)
        if "Call0" in parts:
            calls_end = end
            if any(parts.get(part, 0) > parts["Call0"] for part in ("Thought", "Text")):
                only_calls = {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]}
                calls_end = agreed(excerpt([*context, only_calls]))
            called = list(_call_spans(text, start, end, calls_end, parts, turn["tool_calls"], calls))
            spans += called
            if not has_call_markup:  # Winnow made up what opens the call, so no model can know it
                opening = next(span for span in called if span.call == calls)
                spans.append(Span(opening.start, parts["Call0"], Kind.PROMPT))
            calls += len(turn["tool_calls"])
    return spans


def _outline(context: list[Message]) -> list[Message]:
    """Return the turns as markers, less all that stands before the last marker. Most outlines are then the same."""
    outline = [with_markers(turn, number, keeps_text=False) for number, turn in enumerate(context)]
    if context and context[-1]["role"] == "tool" and context[-1]["content"].strip():
        for call in (call for turn in outline for call in turn.get("tool_calls", ())):
            call["function"]["arguments"] = {}
    return outline


def _prompts(context: list[Message], excerpt: Excerpt, has_reasoning: bool) -> list[Rendering]:
    """Return the context with each generation prompt that the turn may have followed."""
    if not context:
        return []
    prompt = excerpt(context, add_generation_prompt=True)
    if prompt.marked == excerpt(context).marked:  # the template has none, so take what it puts before an answer
        header = excerpt([*context, _ANY_ANSWER]).marked.rpartition(_ANY_ANSWER["content"])[0]
        return [Rendering.of(header) if header else prompt]
    if has_reasoning:
        return [prompt]
    return [prompt, excerpt(context, add_generation_prompt=True, **thinking_switches(False))]


def _agreed_length(whole: Rendering, numbers: list[int], excerpt: Rendering) -> int:
    """Return how far the whole text goes on as the excerpt does, from the last marker that both have.

    `numbers` are those of the excerpt's turns in the whole.
    """
    for (turn, part), place in reversed(excerpt.places.items()):
        if (start := whole.places.get((numbers[turn], part))) is not None:
            if whole.text.startswith(tail := excerpt.text[place:], start):
                return start + len(tail)
            units = _UNIT.findall(whole.text, start, start + 2 * len(tail) + 99)
            return start + _shared_length(_UNIT.findall(tail), units)
    return 0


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
