import csv

import pytest

from winnow.errors import WinnowError
from winnow.prune.checkpoint.plan import LayerPlan, Plan
from winnow.report.experts import coverage_notes
from winnow.report.tables import markdown_table, markdown_text, write_csv
from winnow.store.files import read_record


def test_a_name_stays_text_in_a_spreadsheet(tmp_path):
    write_csv(tmp_path / "t.csv", [{"model": "=1+1,x", "kl": -0.5, "experts": 6}, {"model": "m\r=1", "experts": None}])
    with (tmp_path / "t.csv").open() as file:
        assert list(csv.reader(file))[1:] == [["'=1+1,x", "-0.5", "6"], ["m\n=1", "", ""]]


def test_a_name_stays_text_in_markdown():
    assert markdown_table([{"source": "<b>|\n[x](y)"}]).splitlines()[2] == r"| \<b\>\| \[x\](y) |"
    assert markdown_text("__old__/ean_sum~") == r"\_\_old\_\_/ean_sum\~"


@pytest.mark.parametrize(("content", "cause"), [('{"format_version": 2}', "version 2"), ('{"form', "is damaged")])
def test_a_newer_or_damaged_record_is_refused_by_name(tmp_path, content, cause):
    (tmp_path / "plan.json").write_text(content)
    with pytest.raises(WinnowError, match=rf"plan\.json .*{cause}"):
        read_record(tmp_path / "plan.json")


def test_unused_experts_are_listed_and_thin_calibration_is_flagged():
    def notes(routed):
        return coverage_notes(Plan(experts=2, layers={3: LayerPlan(keep=[0, 1], routed=routed)}))

    assert notes([500, 100, 0, 900]) == ["Experts never routed to in calibration: layer 3: 2."]
    listed, warning = notes([500, 99, 1, 900])
    assert listed.endswith("none.") and "too thin" in warning
