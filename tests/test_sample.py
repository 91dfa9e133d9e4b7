import ast
import json
from itertools import islice

import pytest

from winnow.data.decontaminate import BenchmarkOverlap
from winnow.data.render import encode, load_tokenizer
from winnow.data.rows import recognise
from winnow.data.sample import draw, pack
from winnow.data.sources import json_lines_rows, numbered_rows
from winnow.data.stdlib import stdlib_rows
from winnow.errors import WinnowError

import tiny

TOKENIZER = tiny.tokenizer()
EXCHANGE = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
NUMBERS = numbered_rows("numbers", [{"text": f"{number:03}"} for number in range(100)])


def sample(rows, tokenizer=TOKENIZER, **changes):
    usual = {"sequences": 10, "seq_len": 20, "packing": False, "seed": 1, "benchmarks": BenchmarkOverlap([])}
    return draw(rows, tokenizer, **usual | changes)


def texts(drawn):
    return TOKENIZER.batch_decode(drawn.sequences, skip_special_tokens=True)


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Q", "output": "A"},
        {"Instruction": "Q", "input": "", "Response": "A"},
        {"prompt": "Q", "completion": "A", "messages": None},
        {"question": "Q", "answer": "A", "id": 3},
        {"messages": EXCHANGE},
        {"messages": [{"role": "Human", "content": "Q"}, {"role": "gpt", "content": "A"}]},
        {"query": "Q", "answer": "A", "messages": []},
        {"messages": json.dumps(EXCHANGE)},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}, EXCHANGE[1]]},
    ],
)
def test_a_conversation_gets_the_template_with_one_bos_and_a_fixed_date(row):
    assert TOKENIZER.decode(encode(TOKENIZER, recognise(row))) == "<s>2025[user]Q</s>[assistant]A</s>"


def test_input_and_history_reach_the_model():
    row = {"instruction": "Q", "input": "I", "context": "C", "output": "A", "history": [["q", "a"]]}
    assert recognise(row).content == "q\n\na\n\nQ\n\nI\n\nC\n\nA"


def test_plain_text_and_base_models_get_no_template():
    assert TOKENIZER.decode(encode(TOKENIZER, recognise({"text": "007"}))) == "<s>007</s>"
    assert TOKENIZER.decode(encode(tiny.tokenizer(None), recognise({"messages": EXCHANGE}))) == "<s>Q\n\nA</s>"


def test_packing_opens_each_sequence_at_a_row_or_with_bos():
    rows = [[0, 1, 2], [0, 3, 4], [0, *range(10, 20)], [0, 5]]
    assert list(pack(rows, 4, bos_id=0)) == [[0, 1, 2, 0], [0, 10, 11, 12], [0, 13, 14, 15], [0, 16, 17, 18], [0, 5]]


def test_packed_sequences_are_full_and_padded_ones_hold_one_row():
    assert [len(ids) for ids in sample(NUMBERS, packing=True).sequences] == [20] * 10
    assert [len(ids) for ids in sample(NUMBERS).sequences] == [5] * 10
    assert [len(ids) for ids in sample(NUMBERS, seq_len=3).sequences] == [3] * 10


def test_a_draw_is_seeded_and_reaches_every_row_once():
    assert texts(sample(NUMBERS)) == texts(sample(NUMBERS)) != texts(sample(NUMBERS, seed=2))
    assert sorted(texts(sample(NUMBERS, sequences=200))) == [f"{number:03}" for number in range(100)]


def test_heldout_rows_are_never_calibration_rows_even_as_duplicates():
    rows = numbered_rows("twice", [{"text": str(number % 20)} for number in range(40)])
    calibration = sample(rows)
    heldout = sample(rows, sequences=40, calibrated_on=set(calibration.row_digests))
    assert set(texts(heldout)) == {str(number) for number in range(20)} - set(texts(calibration))


def test_rows_that_quote_a_benchmark_are_dropped_and_counted():
    task = "return the sum of all the even numbers that stand before the last odd one"
    rows = numbered_rows("rows", [{"text": f"Task: {task.upper()}!"}, {"text": "return the sum"}, {"text": " "}])
    drawn = sample(rows, benchmarks=BenchmarkOverlap([task]))
    assert texts(drawn) == ["return the sum"]
    assert drawn.skipped == {"overlaps a benchmark": 1, "empty": 1}


def test_a_file_saved_on_windows_gives_the_same_tokens(tmp_path):
    clean = tiny.write_rows(tmp_path / "clean.jsonl")
    saved = tmp_path / "as saved.jsonl"
    saved.write_bytes(b"\xef\xbb\xbf" + clean.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    assert sample(json_lines_rows([saved]), sequences=60) == sample(json_lines_rows([clean]), sequences=60)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": ', "is not JSON"),
        (b'{"messages": [{"role": "bot", "content": "x"}]}', "role 'bot' is unknown"),
        (b'{"question": "Q", "options": ["x"], "answer": "A"}', "multiple-choice"),
        (b"[1]", "holds a list"),
        (b'{"text": "caf\xe9"}', "Save the file as UTF-8"),
        (b'{"body": "x"}', r"columns \(body\) match no known shape"),
        (b'{"messages": [{"from": "human"}]}', "`role` and `content`"),
        (b'{"text": "\\ud800"}', "refuses this row"),
    ],
)
def test_a_broken_row_is_named_by_file_and_line(tmp_path, line, cause):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(b'{"text": "fine"}\n\n' + line)
    with pytest.raises(WinnowError, match=rf"rows\.jsonl, line 3.*{cause}"):
        sample(json_lines_rows([path]))


def test_a_template_that_refuses_a_row_names_it():
    with pytest.raises(WinnowError, match=r"chat, row 1.*roles must alternate"):
        sample(
            numbered_rows("chat", [{"messages": EXCHANGE}]),
            tiny.tokenizer("{{ raise_exception('roles must alternate') }}"),
        )


def test_a_model_without_tokenizer_files_is_refused(checkpoint, tmp_path):
    tiny.load(checkpoint("granite")).save_pretrained(tmp_path)
    with pytest.raises(WinnowError, match="tokenizer files"):
        load_tokenizer(tmp_path, False)


def test_stdlib_rows_answer_their_instruction_without_repeating_it():
    for row in islice(stdlib_rows(), 50):
        function = ast.parse(row["output"].removeprefix("```python\n").removesuffix("\n```")).body[0]
        assert f"`{function.name}`" in row["instruction"]
        assert ast.get_docstring(function) is None
