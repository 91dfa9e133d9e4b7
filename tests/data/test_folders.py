"""Test which files of a folder are read, and that all others are named."""

import json
from pathlib import Path

import pytest

from winnow.data.files.paths import is_local
from winnow.data.sources.corpus import Corpus, open_file
from winnow.data.sources.folders import data_files
from winnow.errors import WinnowError

from project import Project

ROW = '{"text": "row"}\n'
CODE = {
    "CMakeLists.txt": "project(a)\nadd_library(a)",
    "docs/guide.md": "# Guide\n\nWords.",
    "license.py": "def f():\n\n    return 1",
    "main.RS": "fn main() {}",
    "web/turns.js": json.dumps([{"role": "user", "content": "Q"}]),
}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, content in files.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_bytes(content if isinstance(content, bytes) else content.encode())


def read(name="data", results="results", **options):
    """Return the rows' texts, and all warnings."""
    files, left_out = data_files(name, Path(results))
    corpus = Corpus(list(map(open_file, files)), **options)
    return [example.content for example in corpus.take(range(len(corpus)))], "\n".join(left_out + corpus.warnings)


def test_each_file_of_source_code_is_a_row_and_the_rest_is_named():
    others = {
        ".env": "A=1",
        "README.md": "About",
        "logo.png": b"\x89PNG",
        "key.pem": "-----",
        "old.c": "/* café */".encode("cp1252"),
        "package.json": '{\n"name": "a"\n}',
        "tsconfig.json": "// settings\n{}",
        "tests/points.csv": "x,y\n1,2\n",
    }
    folders = {".git/a.py": "a", "node_modules/a.js": "a", "env/pyvenv.cfg": "a", "__pycache__/a.pyc": "a"}
    write(CODE | others | folders | {"__init__.py": ""})
    Path("data/loop").symlink_to(".")
    Path("data/gone.py").symlink_to("nowhere")
    rows, warnings = read()
    assert rows == list(CODE.values())
    for name in (*others, *(Path(name).parent for name in folders), "loop", "gone.py"):
        assert f"data/{name}" in warnings


def test_named_columns_leave_source_files_as_they_are():
    write({"a.jsonl": '{"words": "row"}', "b.py": "pass"})
    assert read(columns={"text": "words"}) == (["row", "pass"], "")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jsonl": '{"x": "y"}', "make.py": "pass"}, r"a\.jsonl, line 1: its columns"),
        ({"a.json": '[{"text": "a"}, {', "make.py": "pass"}, r"a\.json, line 1: it is not JSON"),
        ({"a.jsonl": ROW + "{"} | CODE, r"a\.jsonl, line 2: it is not JSON"),
        ({"a.jsonl": ROW, "b.json": '{"x": "y"}'}, r"b\.json, line 1: its columns"),
        ({"a.pdf": "%PDF"}, r"no data files\. Left out as of no known format: data/a\.pdf"),
    ],
)
def test_broken_data_is_still_refused(files, message):
    write(files)
    with pytest.raises(WinnowError, match=message):
        read()


@pytest.mark.parametrize("name", ["data", "data/**", "**/*.jsonl"])
def test_a_results_folder_within_the_data_is_not_read(name):
    earlier = {"earlier/pins.json": "{}", "earlier/runs/a.json": "{}", "earlier/fetched/a.rows.jsonl": ROW}
    write({"a.jsonl": ROW, "new/answers/a.jsonl": ROW, "results/b.jsonl": ROW} | earlier)
    assert read(name, results="data/new") == (["row", "row"], "Left out as Winnow's results: data/earlier, data/new")
    assert read("data/earlier/fetched/*.jsonl") == (["row"], "")
    with pytest.raises(WinnowError, match="data is a results folder"):
        read(results="data")


def test_a_hub_id_may_end_as_source_code_does():
    assert [is_local(name) for name in ("org/three.js", "main.py", "org/a.jsonl.zst")] == [False, True, True]


def test_what_is_not_read_is_named_in_data_md_even_if_the_tokens_are_stored(checkpoint, tmp_path):
    project = Project(tmp_path, checkpoint("granite"))
    write({"a.jsonl": '{"text": "row", "title": "Rows"}', "b.py": "pass\n" * 99})
    project.config |= {"dataset": "data:1", "fidelity": "false"}
    project.make("describe_samples")
    write({"photo.png": "x"})
    assert project.make("describe_samples") == ["describe_samples"]
    described = (project.results / "data.md").read_text()
    assert "photo.png" in described and "title" in described
