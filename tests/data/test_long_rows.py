"""Very long rows: only what a draw can use of them is tokenised, and memory does not grow with the rest."""

import json
import re
import subprocess
import sys
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

from winnow.data.kinds import NO_CALL, Kind, Span
from winnow.data.sampling import decontaminate, encode
from winnow.data.sampling import sample as drawing
from winnow.data.sampling.decontaminate import BenchmarkOverlap
from winnow.data.sampling.labels import Labeller, token_labels
from winnow.data.sampling.pack import Encoded, Sequences

import tiny
from paths import SUPPORT
from sampling import TEMPLATES, TOKENIZER, listed, sample, texts

TASK = "return the sum of all even numbers that stand before the last one"


def numbered(count, separator="\n"):
    return "".join(f"{number:07}{separator}" for number in range(count))


@pytest.fixture
def small_pieces(monkeypatch):
    """Let rows of a few thousand characters count as very long."""
    monkeypatch.setattr(drawing, "MOST_WHOLE_CHARACTERS", 2000)
    monkeypatch.setattr(encode, "MOST_WHOLE_CHARACTERS", 500)


@pytest.fixture
def tokenised(monkeypatch):
    """Return the lengths of the texts that the tokenizer is given."""
    lengths, stock = [], type(TOKENIZER)._encode_plus

    def recording(self, text, *arguments, **options):
        lengths.extend(map(len, [text] if isinstance(text, str) else text))
        return stock(self, text, *arguments, **options)

    monkeypatch.setattr(type(TOKENIZER), "_encode_plus", recording)
    return lengths


@pytest.mark.parametrize("packing", [True, False])
def test_a_tenth_of_a_long_row_is_tokenised_at_most(tokenised, packing):
    text = numbered(1_000_000)
    drawn = sample(listed([{"prompt": "Count", "completion": text}]), sequences=4, seq_len=512, packing=packing)
    assert 0 < sum(tokenised) < len(text) / 10 and max(tokenised) <= 2**16
    assert [len(ids) for ids in drawn.sequences] == [512] * (4 if packing else 1)
    assert all(window[:100] in text for window in texts(drawn) if "Count" not in window)
    assert drawn.long_rows == 1 and drawn.cut_tokens == pytest.approx(len(text), rel=0.01)  # a token is a byte


def test_a_row_at_the_limit_is_tokenised_whole(tokenised):
    sample(listed([{"text": "<s>" * (2**20 // 3) + "x"}]))
    assert tokenised == [2**20]


@pytest.mark.parametrize("packing", [True, False])
def test_windows_come_from_all_over_the_row_and_few_from_its_system_prompt(small_pieces, packing):
    turns = [("system", "." * 20_000), ("user", "?"), ("assistant", numbered(4000))]
    row = {"messages": [{"role": role, "content": content} for role, content in turns]}
    draws = [sample(listed([row]), sequences=3, seq_len=32, packing=packing, seed=seed) for seed in range(30)]
    drawn = "".join(text for each in draws for text in texts(each))
    assert {int(number) // 1000 for number in re.findall(r"\n(\d{7})\n", drawn)} == {0, 1, 2, 3}
    assert drawn.count(".") < len(drawn) / 10


CALLS = [{"name": "count", "arguments": {"text": text}} for text in ("short", "x" * 900)]
LONG_ROWS = [
    {"text": numbered(400)},
    {"text": numbered(400, " ")},
    {"text": numbered(400, "é")},
    {"messages": [{"role": role, "content": numbered(40)} for role in ("user", "assistant") * 5]},
]


@pytest.mark.parametrize("row", LONG_ROWS, ids=["lines", "words", "neither", "turns"])
def test_a_row_that_is_needed_whole_gives_the_same_tokens_and_labels_in_pieces(row, request):
    def drawn():
        found = sample(listed([row]), sequences=200, seq_len=64, packing=True)
        return found.sequences, found.labels.kinds.tolist(), found.cut_tokens

    whole = drawn()
    request.getfixturevalue("small_pieces")
    assert drawn() == whole


def test_one_long_row_fills_any_sample_that_it_has_the_tokens_for(small_pieces):
    for count in (1, 9, 30, 62):
        drawn = sample(listed([{"text": numbered(500)}]), sequences=count, seq_len=64, packing=True)
        assert [len(ids) for ids in drawn.sequences] == [64] * count


def test_an_excerpts_labels_follow_its_tokens(small_pieces):
    turns = [{"role": role, "content": letter * 700} for role, letter in [("user", "p"), ("assistant", "Z")] * 20]
    drawn = sample(listed([{"messages": turns}]), sequences=30, seq_len=64, packing=True)
    kinds = {"p": set(), "Z": set()}
    for ids, labels in zip(drawn.sequences, drawn.labels.kinds.reshape(30, 64), strict=True):
        for pair, kind in zip(pairwise(TOKENIZER.convert_ids_to_tokens(ids)), labels, strict=False):
            if pair in (("p", "p"), ("Z", "Z")):
                kinds[pair[0]].add(kind)
    assert kinds == {"p": {Kind.PROMPT}, "Z": {Kind.ANSWER_TEXT}}


def test_a_call_counts_only_if_it_is_whole_in_a_piece(small_pieces):
    row = {"messages": [{"role": "user", "content": "?" * 2000}, {"role": "assistant", "tool_calls": CALLS}]}
    drawn = sample(listed([row]), tiny.tokenizer(TEMPLATES["dict"]), seq_len=5000)
    assert len(set(drawn.labels.calls) - {NO_CALL}) == 1 and (drawn.labels.kinds == Kind.TOOL_CALL).sum() > 900


def test_labels_are_not_kept_for_each_token_that_is_cut():
    labeller, row = Labeller(Sequences, 20, 16, 0, None), Encoded([1] * 20_000)
    labels = token_labels(TOKENIZER, row, "", None)
    tracemalloc.start()
    for _ in range(20):
        labeller.add(row, labels)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 20 * 20_000 and labeller.finish().rows.tolist() == np.repeat(range(20), 16).tolist()


def test_a_tokenizer_without_offsets_reads_a_row_of_many_turns_twice(tokenised, monkeypatch):
    text, spans = numbered(400), [Span(start, start + 8, Kind.ANSWER_TEXT) for start in range(8, 3200, 16)]
    row = Encoded(TOKENIZER.encode(text, add_special_tokens=False))
    tokenised.clear()
    monkeypatch.setattr(type(TOKENIZER), "is_fast", False)
    assert token_labels(TOKENIZER, row, text, spans)[:-1, 0].tolist() == ([0] * 8 + [1] * 8) * 200
    assert len(text) < sum(tokenised) <= 2 * len(text)


@pytest.mark.parametrize("task", [TASK, "Sift two grains"])
def test_a_quoted_task_is_found_wherever_a_long_text_is_cut(task, monkeypatch):
    monkeypatch.setattr(decontaminate, "_PART_BYTES", 30)
    overlap = BenchmarkOverlap([task])
    for lead in range(80):
        assert overlap.found_in(("ab " * lead)[:lead] + f" {task}" + " cd" * (lead % 3))
        assert not overlap.found_in(("ab " * lead)[:lead] + f" {task}s cd")


CAPPED_DRAW = """
import resource, sys
from pathlib import Path
from winnow.data.sampling.decontaminate import BenchmarkOverlap
from sampling import read, sample

rows, overlap = read(Path(sys.argv[1])), BenchmarkOverlap([sys.argv[2]])
cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 600_000_000
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
drawn = sample(rows, sequences=3, seq_len=2048, benchmarks=overlap)
packed = sample(rows, sequences=64, seq_len=2048, packing=True)
print(len(drawn.sequences), dict(drawn.skipped), len(packed.labels.kinds))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_rows_of_9_5_mb_are_drawn_in_600_mb(tmp_path, monkeypatch):
    text = numbered(9_500_000 // 8, " ")
    rows = [{"text": text}, {"prompt": "Count", "completion": text}, {"text": text + TASK}]
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # each thread reserves addresses
    command = [sys.executable, "-c", CAPPED_DRAW, path, TASK]
    done = subprocess.run(command, cwd=SUPPORT, capture_output=True, text=True)
    assert done.stdout == f"2 {{'overlaps a benchmark': 1}} {64 * 2048}\n", done.stderr
