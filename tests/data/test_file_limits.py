"""Test that a small file can't take much memory or time, in a process whose memory is capped."""

import bz2
import gzip
import json
import lzma
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")

READER = """
import json, resource, sys
from pathlib import Path

resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
import pyarrow
from winnow.data.sources.corpus import Corpus, open_file
from winnow.errors import WinnowError

pyarrow.set_memory_pool(pyarrow.system_memory_pool())  # the others reserve a gigabyte at once
pyarrow.set_cpu_count(1)

def outcome(path):
    try:
        corpus = Corpus([open_file(path)])
        return f"{len(corpus)} rows, the last of {len(corpus.take([len(corpus) - 1])[0].content)}"
    except (WinnowError, MemoryError) as error:
        return repr(error)

print(json.dumps({path.name: outcome(path) for path in Path(sys.argv[1]).iterdir()}))
"""
LONG, ROWS = "ab " * 3_166_000, b'{"text": "a"}\n' * 75_000
WIDE = [f"c{number}" for number in range(100_000)]
EXPANDS, TOO_WIDE = "expands past the limit", "limit of 10,000 columns"


def parquet(path, column, **options):
    pq.write_table(pa.table({"text": column}), path, compression="zstd", store_schema=False, **options)


def repeated(text, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, "int32"), [text])


def lists(values):
    return pa.ListArray.from_arrays([0, len(values)], values)


def wide_csv(path, names):
    path.write_text(f"text,{','.join(names)}\n" + f"a{',1' * len(names)}\n" * 3)


def padded_workbook(path):
    openpyxl.Workbook().save(path)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", b" " * 60_000_000)


# A compressed file may be many streams in a row. These hold 20 GB, which the test would never finish reading.
FILES = {
    "bomb.jsonl.gz": (lambda path: path.write_bytes(gzip.compress(ROWS) * 20_000), EXPANDS),
    "bomb.jsonl.zst": (lambda path: path.write_bytes(pa.compress(ROWS, "zstd", asbytes=True) * 20_000), EXPANDS),
    "bomb.txt.xz": (lambda path: path.write_bytes(lzma.compress(b"\n" * 10**6) * 20_000), EXPANDS),
    "bomb.csv.bz2": (lambda path: path.write_bytes(bz2.compress(b"\n" * 10**6) * 20_000), EXPANDS),
    "lines.txt.gz": (lambda path: path.write_bytes(gzip.compress(b"\n" * 10**6) * 40), EXPANDS),
    "bomb.xlsx": (padded_workbook, EXPANDS),
    "dictionary.parquet": (lambda path: parquet(path, repeated(LONG, 256)), EXPANDS),
    "one list.parquet": (lambda path: parquet(path, lists(repeated(LONG, 256))), EXPANDS),
    "nulls.parquet": (lambda path: parquet(path, lists(pa.nulls(10**7, pa.int8()))), EXPANDS),
    "prefixes.parquet": (
        lambda path: parquet(path, [LONG] * 8, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"),
        EXPANDS,
    ),
    "wide.csv": (lambda path: wide_csv(path, WIDE), TOO_WIDE),
    "wide.jsonl": (lambda path: path.write_text(json.dumps(dict.fromkeys(["text", *WIDE], "a"))), TOO_WIDE),
    "wide.parquet": (
        lambda path: pq.write_table(pa.table(dict.fromkeys(WIDE[:10_001], pa.array([1]))), path),
        TOO_WIDE,
    ),
    "brackets.json": (lambda path: path.write_text("[" + "{}," * 15_000_000 + "{}]"), "10,000,000 opening brackets"),
    "cells.csv": (lambda path: path.write_text("text,b\n" + f'"{LONG}\n",' * 3), "line 2: the row is longer than"),
    "widest.csv": (lambda path: wide_csv(path, WIDE[:9_999]), "3 rows, the last of 1"),
    "long.jsonl.gz": (
        lambda path: path.write_bytes(gzip.compress(json.dumps({"text": LONG}).encode())),
        f"1 rows, the last of {len(LONG)}",
    ),
    "long.csv": (lambda path: path.write_text(f"text\n{LONG}"), f"1 rows, the last of {len(LONG)}"),
    "long.parquet": (lambda path: parquet(path, ["a"] * 999 + [LONG]), f"1000 rows, the last of {len(LONG)}"),
    "long table.json": (
        lambda path: path.write_text(json.dumps({"text": {"0": LONG, "1": LONG}})),
        f"2 rows, the last of {len(LONG)}",
    ),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (write, _) in FILES.items():
        write(folder / name)
    done = subprocess.run([sys.executable, "-c", READER, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit_is_refused_and_one_below_it_is_read(outcomes, name):
    assert FILES[name][1] in outcomes[name]
