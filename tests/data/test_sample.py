import ast
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from winnow.data.chat.render import load_tokenizer
from winnow.data.kinds import Kind
from winnow.data.sampling.decontaminate import BenchmarkOverlap
from winnow.data.sampling.labels import Labels
from winnow.data.sampling.pack import Encoded, PackedSequences
from winnow.data.sampling.token_file import write_token_file
from winnow.data.sources.stdlib import stdlib_rows
from winnow.data.tokens import Tokens
from winnow.errors import WinnowError

import tiny
from sampling import listed, sample, texts

NUMBERS = listed([{"text": f"{number:03}"} for number in range(100)])


def packed(rows, count, seq_len):
    filling = PackedSequences(count, seq_len, bos_id=0, seed=0)
    for row in rows:
        filling.add(row)
    filling.finish()
    return filling.done


def test_packing_opens_each_sequence_at_a_row_or_with_bos():
    rows = map(Encoded, [[0, 1, 2], [0, 3, 4], [0, *range(10, 20)], [0, 5]])
    assert packed(rows, 9, 4) == [
        [0, 1, 2, 0],
        [0, 10, 11, 12],
        [0, 13, 14, 15],
        [0, 16, 17, 18],
        [0, 5, 3, 4],
        [0, 19],
    ]


@given(st.lists(st.tuples(st.integers(1, 90), st.integers(0, 20)), max_size=8), st.integers(2, 9), st.integers(1, 99))
def test_packing_repeats_no_token_and_falls_short_only_with_all_used(shapes, seq_len, count):
    rows = [
        Encoded([0, *range(100 * n + 1, 100 * n + size)], min(size, preamble))
        for n, (size, preamble) in enumerate(shapes)
    ]
    sequences = packed(rows, count, seq_len)
    used = [token for sequence in sequences for token in sequence if token]
    assert len(used) == len(set(used)) and all(sequence[0] == 0 for sequence in sequences)
    assert all(len(sequence) == seq_len for sequence in sequences[:-1]) and len(sequences) <= count
    if sum(map(len, sequences)) < count * seq_len:
        assert sorted(used) == [token for row in rows for token in row.ids if token]


def test_rows_that_are_longer_than_a_sequence_show_how_they_end():
    rows = [Encoded([0, *[1] * size, 2]) for size in range(2600, 4000, 100)]
    filling = PackedSequences(10, 2048, bos_id=0, seed=0)
    for row in rows:
        filling.add(row)
    assert [(len(ids), ids[0]) for ids in filling.done] == [(2048, 0)] * 10
    assert sum(ids.count(2) for ids in filling.done) >= 5


def test_packed_sequences_are_full_and_padded_ones_hold_one_row():
    assert [len(ids) for ids in sample(NUMBERS, packing=True).sequences] == [20] * 10
    assert [len(ids) for ids in sample(NUMBERS).sequences] == [5] * 10
    cut = sample(NUMBERS, seq_len=3)
    assert ([len(ids) for ids in cut.sequences], cut.long_rows, cut.cut_tokens) == ([3] * 10, 10, 30)


def test_a_draw_is_the_same_everywhere_and_reaches_every_row_once():
    assert texts(sample(NUMBERS, sequences=3)) == ["080", "084", "033"] != texts(sample(NUMBERS, sequences=3, seed=2))
    assert sorted(texts(sample(NUMBERS, sequences=200))) == [f"{number:03}" for number in range(100)]


def test_every_part_of_a_source_is_as_likely():
    rows = listed([{"text": str(number // 300)} for number in range(3000)])
    tenths = Counter(text for seed in range(10) for text in texts(sample(rows, sequences=50, seed=seed)))
    assert len(tenths) == 10 and chisquare(list(tenths.values())).pvalue > 0.01


def test_only_the_rows_that_are_needed_are_tokenised(monkeypatch):
    tokenizer, seen = tiny.tokenizer(), []
    stock = type(tokenizer).__call__

    def recording(self, batch, **options):
        seen.extend(batch)
        return stock(self, batch, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", recording)
    sample(listed([{"text": str(number)} for number in range(20_000)]), tokenizer)
    assert 10 <= len(seen) <= 256


def traces(count, system, work):
    """Return rows that each repeat a different letter, after a system prompt of dots."""
    roles = ("system", "user", "assistant")
    contents = (("." * system, "?", letter * work) for letter in "ABCDEFGH"[:count])
    return listed(
        [{"messages": [{"role": r, "content": c} for r, c in zip(roles, turns, strict=True)]} for turns in contents]
    )


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize(("system", "work"), [(3000, 17_000), (1100, 800)])
@pytest.mark.parametrize("sequences", [1, 8])
def test_a_long_trace_gives_more_than_its_system_prompt(packing, system, work, sequences):
    drawn = "".join(texts(sample(traces(8, system, work), seq_len=1024, sequences=sequences, packing=packing)))
    assert drawn.count(".") < sum(map(drawn.count, "ABCDEFGH"))


def test_one_long_row_fills_the_sample_only_if_it_must_and_a_row_is_spared():
    rows = traces(4, 10, 20_000)
    used = [len(sample(rows, seq_len=500, sequences=count, packing=True).row_digests) for count in (8, 100, 150)]
    assert used == [2, 3, 4]


def test_heldout_rows_are_never_calibration_rows_even_as_duplicates():
    rows = listed([{"text": str(number % 20)} for number in range(40)])
    calibration = sample(rows)
    heldout = sample(rows, sequences=40, calibrated_on=set(calibration.row_digests))
    assert set(texts(heldout)) == {str(number) for number in range(20)} - set(texts(calibration))


@pytest.mark.parametrize("packing", [True, False])
def test_a_calibration_file_labels_the_answers(tmp_path, packing):
    rows = listed([{"prompt": "p" * size, "completion": "Z" * size} for size in range(5, 40)])
    drawn, tokenizer = sample(rows, seq_len=64, packing=packing), tiny.tokenizer()
    write_token_file(path := tmp_path / "tokens", Tokens.padded(drawn.sequences, 64, 0), drawn, tokenizer, 35, [], 1)
    tokens, labels = Tokens.load(path), Labels.load(path)
    ids = tokens.input_ids[tokens.attention_mask.bool()].numpy()
    assert len(ids) == len(labels.kinds) == len(labels.rows) == len(labels.calls)
    for letter, kind in (("p", Kind.PROMPT), ("Z", Kind.ANSWER_TEXT)):
        is_letter = ids == tokenizer.convert_tokens_to_ids(letter)
        assert set(labels.kinds[:-1][is_letter[:-1] & is_letter[1:]]) == {kind}


TASK = "return the sum of all even numbers that stand before the last one"


@pytest.mark.parametrize("lead", range(8))
def test_a_run_of_13_words_is_found_wherever_it_stands(lead):
    overlap = BenchmarkOverlap([TASK])
    assert overlap.found_in("“word” " * lead + TASK.upper().replace(" ", ",\n"))
    assert not overlap.found_in("word " * lead + TASK.removesuffix("one") + "two")


def test_a_short_prompt_counts_whole_and_a_short_solution_never():
    overlap = BenchmarkOverlap(["Sift two grains. assert sift(1, 2)"], ["return a + b"])
    assert overlap.found_in("Please: sift two grains\nassert sift(1,2) == 3")
    assert not overlap.found_in("Sift two grains: return a + b")


def test_a_short_statement_counts_without_its_example():
    overlap = BenchmarkOverlap(['"""\nWrite a function to sift a grain.\nassert sift(1) == 2\n"""'])
    assert overlap.found_in("Now write a function to sift a grain, please")
    assert not overlap.found_in("Write a function to sift a grainy photo")


def test_rows_that_quote_a_benchmark_are_dropped_and_counted():
    call = {"role": "assistant", "tool_calls": [{"name": "write", "arguments": {"code": f"x\n{TASK}"}}]}
    rows = [{"text": f"Task: {TASK}!"}, {"messages": [call]}, {"text": "return the sum"}, {"text": " "}]
    drawn = sample(listed(rows), benchmarks=BenchmarkOverlap([TASK]))
    assert texts(drawn) == ["return the sum"]
    assert drawn.skipped == {"overlaps a benchmark": 2, "empty": 1}


def test_a_model_without_tokenizer_files_is_refused(checkpoint, tmp_path):
    tiny.load(checkpoint("granite")).save_pretrained(tmp_path)
    with pytest.raises(WinnowError, match="tokenizer files"):
        load_tokenizer(tmp_path, False)


def test_stdlib_rows_answer_their_instruction_without_repeating_it():
    for row in islice(stdlib_rows(), 50):
        function = ast.parse(row["output"].removeprefix("```python\n").removesuffix("\n```")).body[0]
        assert f"`{function.name}`" in row["instruction"]
        assert ast.get_docstring(function) is None
