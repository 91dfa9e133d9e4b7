"""Test the reading of local files, as people save them."""

import csv
import gzip
import io
import json

import datasets
import pandas as pd
import pytest

from winnow.data.files import json_rows
from winnow.data.values import MOST_CHARACTERS, MOST_LEVELS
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


FILES = {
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
        ("a.parquet", b"PAR1", "can't be read as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_gets_a_message_with_the_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(json_rows, "MOST_FILE_CHARACTERS", 100)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(WinnowError, match=rf"{name}.*{message}"):
        read(tmp_path / name)
