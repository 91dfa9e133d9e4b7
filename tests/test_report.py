import csv

import pytest

from winnow.errors import WinnowError
from winnow.report.tables import markdown_table, write_csv
from winnow.storage import read_record


def test_a_name_stays_text_in_a_spreadsheet(tmp_path):
    write_csv(tmp_path / "t.csv", [{"model": "=1+1,x", "kl": -0.5, "experts": 6}, {"model": "m", "experts": None}])
    with (tmp_path / "t.csv").open() as file:
        assert list(csv.reader(file))[1:] == [["'=1+1,x", "-0.5", "6"], ["m", "", ""]]


def test_a_name_stays_text_in_markdown():
    assert markdown_table([{"source": "<b>|\n[x](y)"}]).splitlines()[2] == r"| \<b\>\| \[x\](y) |"


@pytest.mark.parametrize(("content", "cause"), [('{"format_version": 2}', "version 2"), ('{"form', "is damaged")])
def test_a_newer_or_damaged_record_is_refused_by_name(tmp_path, content, cause):
    (tmp_path / "plan.json").write_text(content)
    with pytest.raises(WinnowError, match=rf"plan\.json .*{cause}"):
        read_record(tmp_path / "plan.json")
