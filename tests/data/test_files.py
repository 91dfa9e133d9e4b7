"""Test the reading of local files, as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from winnow.data.files import json_rows
from winnow.data.rows.values import MOST_CHARACTERS, MOST_LEVELS
from winnow.errors import WinnowError

from sampling import listed, read, sample, texts

ROWS = [
    {"prompt": "007", "completion": "NA"},
    {"prompt": 'a, "b"; c\n\nd', "completion": "1.50"},
    {"prompt": "=1+1", "completion": " é\u2028中\t|"},
    *({"prompt": f"{number}", "completion": "null"} for number in range(5)),
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
QUOTES, TYPED = ('"', '""'), [list(ROWS[0]), *(row.values() for row in ROWS)]


def table(delimiter=",", header=("prompt", "completion"), gap=()):
    written = io.StringIO()
    rows = [header, *(cells for row in ROWS for cells in (list(row.values()), *gap))]
    csv.writer(written, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return written.getvalue()


def windows(text):
    return b"\xef\xbb\xbf" + text.replace("\n", "\r\n").rstrip("\r\n").encode()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def workbook(hidden=(), **sheets):
    book, written = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(list(row))
    book.save(written)
    return written.getvalue()


FRAME, ORIENTS = pd.DataFrame(ROWS), ("columns", "index", "split", "table", "records")
FILES = {
    **{f"{orient}.json": FRAME.to_json(orient=orient).encode() for orient in ORIENTS},
    "indented.json": windows(FRAME.to_json(indent=2)),
    "without lines.jsonl": FRAME.to_json().encode(),
    "lists.json": json.dumps(FRAME.to_dict("list")).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "wrapped by hand.json": ('{"rows": [\n' + ",\n".join(map(json.dumps, ROWS)) + "\n]}").encode(),
    "splits.json": json.dumps({"train": ROWS[:5], "test": ROWS[5:]}).encode(),
    "joined.jsonl": b"".join(windows(json.dumps(row)) + b"\r\n" for row in ROWS),
    "two frames.jsonl.zst": zstd(LINES.encode()[:50]) + zstd(LINES.encode()[50:]),
    "rows.csv.bz2": bz2.compress(table().encode()),
    "rows.jsonl.xz": lzma.compress(LINES.encode()),
    "titled.xlsx": workbook(rows=[["My rows"], [], *TYPED]),
    "two sheets.xlsx": workbook(a=TYPED[:4], b=[TYPED[0], *TYPED[4:]]),
    "as saved.jsonl": windows(LINES.replace("}\n", "}\n\n{}\n")),
    "lines.json": LINES.encode(),
    "list.json": windows(json.dumps(ROWS, indent=2)),
    "rows.JSONL.gz": gzip.compress(windows(LINES)),
    "rows.csv": table().encode(),
    "excel.csv": windows("sep=;\n" + table(";", ("Prompt ", "COMPLETION"), gap=[[], ["", ""]])),
    "titled.csv": b"# exported today\nMy rows,\n\n" + table().encode(),
    "headed.csv": b"Conversations\n" + table().encode(),
    "dated.csv": b"Saved on May 3, 2025\n" + table().encode(),
    "typed.csv": "\n".join(", ".join(f'"{c.replace(*QUOTES)}"' for c in row) for row in TYPED).encode(),
    "tabs.tsv.gz": gzip.compress(table("\t").encode()),
    "indexed.csv": pd.DataFrame(ROWS).to_csv().encode(),
    "rows.parquet": pd.DataFrame(ROWS).to_parquet(row_group_size=3),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_tokens_of_the_rows(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    drawn, clean = (sample(corpus, seq_len=99) for corpus in (read(tmp_path / name), listed(ROWS)))
    assert read(tmp_path / name).warnings == []
    assert drawn.sequences == clean.sequences
    assert "2025[user]007[assistant]NA" in texts(drawn)


def test_how_rows_are_spread_over_files_changes_nothing(tmp_path):
    rows = [{"text": f"row {number}"} for number in range(700)]
    pd.DataFrame(rows[:600]).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "b.jsonl").touch()
    (tmp_path / "c.txt").write_text("\n\n".join(row["text"] for row in rows[600:]))
    spread = sample(read(*sorted(tmp_path.iterdir())), sequences=650)
    assert spread.sequences == sample(listed(rows), sequences=650).sequences


def test_parquet_values_that_datasets_stored_as_json_are_decoded(tmp_path):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": [{"type": "text", "text": "A"}]}]
    features = datasets.Features(messages=datasets.List({"role": datasets.Value("string"), "content": datasets.Json()}))
    datasets.Dataset.from_list([{"messages": turns}], features).to_parquet(tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet").take([0])[0].content == "Q\n\nA"


@pytest.mark.parametrize(
    ("text_rows", "rows"), [("line", ["a", " b", "c"]), ("paragraph", ["a\n b", "c"]), ("file", ["a\n b\n\nc"])]
)
def test_a_text_file_has_a_row_per_line_paragraph_or_file(tmp_path, text_rows, rows):
    (tmp_path / "notes.txt").write_bytes(windows("a\n b\n\nc"))
    corpus = read(tmp_path / "notes.txt", text_rows=text_rows)
    assert [example.text for example in corpus.take(range(len(corpus)))] == rows


def test_a_single_column_may_hold_any_delimiter(tmp_path):
    (tmp_path / "one.csv").write_text('text\na, b; c\n"d\ne"\n')
    assert [example.text for example in read(tmp_path / "one.csv").take([0, 1])] == ["a, b; c", "d\ne"]


def exchanges(tmp_path, name, content):
    """Return the turns of each of a file's rows, and its corpus."""
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    corpus = read(tmp_path / name)
    examples = corpus.take(range(len(corpus)))
    return [[turn["content"] for turn in example.messages] or [example.text] for example in examples], corpus


@pytest.mark.parametrize(
    "rows",
    [
        [["a", '"Hello'], ["b", "c"], ["d", 'a 5"'], ["e", "f"]],
        [['"a', "b"], ['c"', "d"]],
        [["a", '"Hello" she said'], ["b", '"c"']],
        [["a", '"never closed'], ["b", "c"]],
    ],
)
def test_a_stray_quote_in_a_tsv_is_text(tmp_path, rows):
    found, corpus = exchanges(tmp_path, "a.tsv", "prompt\tcompletion\n" + "\n".join(map("\t".join, rows)))
    assert found == rows
    assert "a.tsv, line 2: a quote does not close within its cell" in corpus.warnings[0]


def test_a_stray_quote_is_found_where_a_tsvs_first_column_is_empty(tmp_path):
    found, _ = exchanges(tmp_path, "a.tsv", 'system\tprompt\tcompletion\n\ta\t"b\n\tc\td"\n')
    assert found == [["a", '"b'], ["c", 'd"']]


def test_a_tsv_may_quote_code_that_is_indented_with_tabs(tmp_path):
    found, corpus = exchanges(tmp_path, "a.tsv", 'prompt\tcompletion\na\t"if b:\n\tc"\nd\te\n')
    assert (found, corpus.warnings) == ([["a", "if b:\n\tc"], ["d", "e"]], [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", 'text\n"a\nb\nc"\n'),
        ("a.csv", 'prompt,completion\na,"b\nc,d"\ne,"f\ng"\n'),
    ],
)
def test_a_quoted_cell_that_may_hold_rows_is_warned_of(tmp_path, name, content):
    (warning,) = exchanges(tmp_path, name, content)[1].warnings
    assert f"{name}, line 2: a quote opens a cell that holds the next lines" in warning


def hundred_rows(delimiter, width, changes):
    rows = {number: [f"q{number}", f"an answer {number}", "tag"][:width] for number in range(1, 101)}
    for (number, column), cell in changes.items():
        rows[number][column] = cell
    header = ["prompt", "completion", "kind"][:width] if width > 1 else ["text"]
    return "\n".join(map(delimiter.join, [header, *rows.values()]))


@pytest.mark.parametrize(("delimiter", "width"), [(",", 2), (";", 3), ("\t", 2), (", ", 2), (",", 1)])
@pytest.mark.parametrize("other", ['"a{}b"', '"two\nlines{}a ""quote"""'])
@pytest.mark.parametrize("column", [0, -1])
def test_rows_between_two_stray_quotes_are_refused_with_the_line(tmp_path, delimiter, width, other, column):
    changes = {(10, column): '"open', (90, column): 'a 5"', (95, 0): other.format(delimiter)}
    with pytest.raises(WinnowError, match="line 11: a quote opens a cell that holds the next lines"):
        exchanges(tmp_path, "a.csv", hundred_rows(delimiter, width, changes))


def stray_pairs(pairs):
    return hundred_rows(
        ",", 1, {(row, 0): cell for pair in pairs for row, cell in zip(pair, ('"open', 'a 5"'), strict=True)}
    )


@pytest.mark.parametrize("pairs", [[(10, 45), (50, 90)], [(10, 30), (40, 60), (70, 90)]])
def test_one_column_that_is_mostly_between_stray_quotes_is_refused(tmp_path, pairs):
    with pytest.raises(WinnowError, match="line 11: a quote opens a cell that holds the next lines"):
        exchanges(tmp_path, "a.csv", stray_pairs(pairs))


@pytest.mark.parametrize("pairs", [2, 5, 9])
def test_no_number_of_stray_quotes_joins_one_columns_rows_in_silence(tmp_path, pairs):
    (warning,) = exchanges(tmp_path, "a.csv", stray_pairs((10 * n, 10 * n + 3) for n in range(1, pairs + 1)))[
        1
    ].warnings
    assert "line 11: a quote opens a cell that holds the next lines" in warning


def test_one_column_of_documents_is_read_without_a_warning(tmp_path):
    documents = ["A title", *(f"Document {number}\nhas\nlines" for number in range(9))]
    found, corpus = exchanges(tmp_path, "a.csv", pd.DataFrame({"text": documents}).to_csv(index=False))
    assert (found, corpus.warnings) == ([[text] for text in documents], [])


@pytest.mark.parametrize("first", [1, 10])
def test_stray_quotes_are_found_where_only_the_header_has_no_spaces(tmp_path, first):
    table = hundred_rows(", ", 2, {(first, 0): '"open', (90, 0): 'a 5"'}).replace(", ", ",", 1)
    with pytest.raises(WinnowError, match=f"line {first + 1}: a quote opens a cell that holds the next lines"):
        exchanges(tmp_path, "a.csv", table)


@pytest.mark.parametrize(
    "cell", ["Hi Bob,\nthanks, Al", "Red,\nblue,\ngreen,", "def f(a,b):\n    return g(a,b)", "a\n\nb", 'a\n"b",c']
)
@pytest.mark.parametrize(("width", "column"), [(2, 0), (2, 1), (3, 1), (1, 0)])
def test_a_tables_only_cell_of_several_lines_is_read_whole(tmp_path, cell, width, column):
    table = hundred_rows(",", width, {(10, column): f'"{cell.replace(*QUOTES)}"'})
    found, _ = exchanges(tmp_path, "a.csv", table)
    assert len(found) == 100 and found[9][column] == cell


@pytest.mark.parametrize(
    "second", ["prompt,completion\nc,d", '\ufeff"Prompt","Completion"\nc,d', "completion,prompt\nd,c"]
)
def test_a_repeated_header_is_counted_and_names_the_rows_below_it(tmp_path, second):
    found, corpus = exchanges(tmp_path, "a.csv", f"prompt,completion\nprompt,prompt\n{second}")
    assert (found, corpus.skipped) == ([["prompt", "prompt"], ["c", "d"]], {"repeats the header": 1})


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("a.csv", "text,,\na,what it is about,\n", "not read: 'column 2'"),
        ("a.json", '{"data": [{"text": "a"}], "notes": ["b"]}', "are left out: notes"),
        ("a.txt", '{"text": "a"}\n', "make its name end in .jsonl"),
        ("a.txt", "prompt\tcompletion\n", "make its name end in .tsv"),
        ("a.xlsx", workbook(a=[["text"], ["a"]], b=[["notes"], ["b"]]), "the sheet 'b' is left out"),
        ("a.xlsx", workbook("b", a=[["text"], ["a"]], b=[["text"], ["b"]]), "the hidden sheet 'b' is left out"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_part_of_a_file_that_is_not_read_is_warned_of(tmp_path, name, content, warning):
    found, corpus = exchanges(tmp_path, name, content)
    assert len(found) == len(corpus.warnings) == 1 and warning in corpus.warnings[0]


def test_a_wider_second_header_does_not_make_a_title_of_the_rows_above_it(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\na,b\nsystem,prompt,completion\nc,d,e")
    with pytest.raises(WinnowError, match="3 cells, and the header on line 1 has 2"):
        read(tmp_path / "a.csv")


def test_a_workbooks_numbers_and_dates_become_text(tmp_path):
    cells = [["prompt", "completion"], [7, 1.5], [pd.Timestamp("2025-03-04"), "a_x000D_\nb"]]
    assert exchanges(tmp_path, "a.xlsx", workbook(a=cells))[0] == [["7", "1.5"], ["2025-03-04", "a\nb"]]


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.json"])
def test_messages_come_back_from_what_pandas_writes(tmp_path, name):
    question, answer = {"role": "user", "content": "It's Q"}, {"role": "assistant", "content": "A", "tool_calls": None}
    for row in ({"messages": [question, answer]}, {"prompt": [question], "completion": [answer]}):
        frame = pd.DataFrame([row])
        {"a.csv": frame.to_csv, "a.xlsx": frame.to_excel, "a.json": frame.to_json}[name](tmp_path / name)
        assert read(tmp_path / name).take([0]) == listed([row]).take([0])


def test_one_row_of_lists_is_no_table(tmp_path):
    row = {"prompt": [{"role": "user", "content": "Q"}], "completion": [{"role": "assistant", "content": "A"}]}
    assert exchanges(tmp_path, "a.json", json.dumps(row))[0] == [["Q", "A"]]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dictionary_pagesize_limit": 100},
        {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}},
    ],
)
def test_parquet_of_any_encoding_and_nesting_is_read(tmp_path, options):
    words = [f"row {number % 2500}" for number in range(3000)]
    extras = {
        "lists": [None, [], [{"a": "b"}, None, {"a": None}]] * 1000,
        "map": pa.array([[("k", "v")], None] * 1500, pa.map_(pa.string(), pa.string())),
        "category": pa.array(["a", None] * 1500).dictionary_encode(),
        "nothing": pa.nulls(3000, pa.string()),
        "pair": pa.array([["a", "b"]] * 3000, pa.list_(pa.string(), 2)),
    }
    pq.write_table(pa.table({"text": words} | extras), tmp_path / "a.parquet", row_group_size=2900, **options)
    assert [example.text for example in read(tmp_path / "a.parquet").take(range(3000))] == words


def nested(levels):
    return b'{"text": "x", "more": ' + b"[" * (levels - 1) + b"]" * (levels - 1) + b"}"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": ', "is not JSON"),
        (b'{"messages": [{"role": "bot", "content": "x"}]}', "role 'bot' is unknown"),
        (b'{"messages": [{"role": "user", "tool_calls": [{}]}]}', "has no `name`"),
        (b'{"messages": "[{"}', "`messages` is text that is not JSON"),
        (b"[1]", "holds a list"),
        (b'{"text": "caf\xe9"}', "Save the file as UTF-8"),
        (b'{"body": "x"}', r"columns \('body'\) match no known shape"),
        (b'{"messages": [{"from": "human"}]}', "`role` and `content`"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b'{"text": "' + b"x" * MOST_CHARACTERS + b'"}', "limit of 10,000,000 characters"),
        (nested(MOST_LEVELS + 1), "limit of 64 levels"),
        (nested(10**6), "limit of 64 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_row_is_named_by_file_and_line(tmp_path, line, cause):
    (tmp_path / "rows.jsonl").write_bytes(nested(MOST_LEVELS) + b"\n\n" + line)
    with pytest.raises(WinnowError, match=rf"rows\.jsonl, line 3: .*{cause}"):
        sample(read(tmp_path / "rows.jsonl"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: it has 3 cells, and the header on line 1 has 2"),
        ("a.csv", b'prompt,completion\na,b\n"c,d\ne,f\n', "line 3: a quote is unclosed"),
        ("a.csv", b"id,type,content\n1,text,Hi\n2,code,x\n", r"line 2: its columns \('id', 'type', 'content'\)"),
        ("a.csv", b"text,Text\na,b\n", "line 1: two columns are named 'text'"),
        ("a.csv", b'text\n"' + (b"x" * 999 + b"\n") * (MOST_CHARACTERS // 500), "line 2: the row is longer than"),
        ("a.csv", "text\na\n".encode("utf-16"), "line 1: it is not UTF-8"),
        ("a.txt", "a\nb\n".encode("utf-16-le"), "line 1: it is not UTF-8"),
        ("a.json", b'[\n{"text": "a"},\n{"text": }\n]', "line 3: it is not JSON"),
        ("a.json", b'[{"text": "a"}, {"text": []}, {"text": [1]}]', "item 3: `text` must be text"),
        ("a.json", b"[" + b" " * 200 + b"]", "Save it as JSON Lines"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "can't be read"),
        ("a.jsonl.zst", zstd(LINES.encode())[:-9], "can't be read"),
        ("a.jsonl.xz", LINES.encode(), "can't be read"),
        ("a.xlsx", LINES.encode(), "can't be read as a workbook"),
        ("a.xlsx", workbook(a=[[], ["x", "y"], [1, 2]]), r"sheet 'a', row 3: its columns \('x', 'y'\)"),
        ("a.json", b'{"data": [{"x": "a"}]}', r"item 1: its columns \('x'\)"),
        ("a.json", b'{"x": {"0": "a"}, "y": {"0": "b"}}', r"item 1: its columns \('x', 'y'\)"),
        ("a.json", b'\n{"messages": [{"role": "bot", "content": "x"}]}', "line 2: the role 'bot' is unknown"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        ("a.parquet", b"PAR1", "can't be read as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_gets_a_message_with_the_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(json_rows, "MOST_FILE_CHARACTERS", 100)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(WinnowError, match=rf"{name}.*{message}"):
        read(tmp_path / name)
