"""Put back the reasoning and text that a template leaves out of some of the assistant's turns.

Most templates keep reasoning in the latest turns alone, yet the model generated it in every turn. So such a turn is
rendered again as the last of a short conversation, and takes its opening from there. All the markup is the template's.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from winnow.data.chat.markers import TEXT_PARTS, Mark, Rendering, answers_in_context, marker, with_markers
from winnow.data.rows.messages import Message

Render = Callable[[Sequence[Message]], str]  # empty if the template refuses

_STOP = "WinnowStop"
_FIRST_ROUND = ({"role": "user", "content": "Ask"}, {"role": "assistant", "content": "Answer"})


@dataclass(frozen=True)
class _Opening:
    """An _Opening is the marked text from the last marker of other turns up to a turn's text or first call."""

    after: Mark
    before: Mark
    text: str

    @classmethod
    def of(cls, rendering: Rendering, index: int) -> Self | None:
        marks, before = rendering.marks, rendering.marks[index]
        after = next((marks[place] for place in range(index, -1, -1) if marks[place].turn != before.turn), None)
        return cls(after, before, rendering.marked[after.end : before.start]) if after else None


def restored(turns: Sequence[Message], whole: Rendering, render: Render) -> Rendering:
    firsts = _first_kept(whole)
    pieces, done = [], 0
    for number, context in answers_in_context(turns):
        turn = turns[number]
        parts = [part for part, key in TEXT_PARTS.items() if turn.get(key, "").strip()]
        lost = [marker(number, part) for part in parts if (number, part) not in whole.places]
        if not (lost and number in firsts and (opening := _Opening.of(whole, firsts[number]))):
            continue
        earlier = [with_markers(turns[place], place) for place in context]
        candidates = _other_openings(opening, earlier, with_markers(turn, number), render)
        text = next((text for text in candidates if all(part in text for part in lost)), None)
        if text is not None and opening.after.end >= done:
            pieces += [whole.marked[done : opening.after.end], text]
            done = opening.before.start
    return Rendering.of("".join([*pieces, whole.marked[done:]])) if pieces else whole


def _first_kept(rendering: Rendering) -> dict[int, int]:
    """Return, by turn, the index of the marker of its text or of its first call, whichever comes first."""
    marks = reversed(list(enumerate(rendering.marks)))
    return {mark.turn: index for index, mark in marks if mark.part in ("Text", "Call0")}


def _other_openings(opening: _Opening, earlier: list[Message], turn: Message, render: Render) -> Iterator[str]:
    """Yield what the template would write in the opening's place, the most faithful first."""

    def opening_of(turns: Sequence[Message], mark: str) -> str:
        head, found, _ = render(turns).partition(mark)
        _, is_after, text = head.rpartition(marker(opening.after.turn, opening.after.part))
        return text if found and is_after else ""

    kept = marker(opening.before.turn, opening.before.part)
    yield opening_of([*earlier, turn], kept)
    yield opening_of([*_FIRST_ROUND, *earlier, turn], kept)  # the template may not count the user's turn as a question
    if opening.before.part != "Call0":
        return
    # The text beside this call is dropped even there, so it is written as the start of an answer would be.
    said = turn | {"content": turn["content"].strip() + _STOP}
    answer = opening_of([*earlier, {key: said[key] for key in said if key != "tool_calls"}], _STOP)
    _, has_text, up_to_call = render([*earlier[:1], said]).partition(kept)[0].partition(_STOP)
    if has_text:
        yield answer + up_to_call
    header = opening_of([*earlier, {"role": "assistant", "content": _STOP}], _STOP)
    if opening.text.startswith(header) and marker(opening.before.turn, "Thought") not in opening.text:
        yield answer + opening.text.removeprefix(header)
