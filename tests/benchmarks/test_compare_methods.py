"""The script that makes the methods page's table agrees with the workflow's, and counts seeds equally."""

import runpy
from contextlib import chdir

import numpy as np
import pandas as pd
import pytest

from paths import ROOT
from project import Project

SCRIPT = runpy.run_path(str(ROOT / "benchmarks/compare_methods.py"))


def rows(*kl_and_tokens):
    kl, tokens = np.array(kl_and_tokens).T
    return kl * tokens, tokens


def test_a_seed_with_more_tokens_counts_no_more():
    few, many = rows((1, 1), (3, 3)), rows((5, 100), (7, 100))
    assert SCRIPT["mean_cell"]([few, many]).startswith("4.250 (")  # of 2.5 and 6
    assert SCRIPT["ratio_cell"]([few, many], [rows((1, 1), (1, 3)), rows((9, 100), (9, 100))]).startswith("0.85 (")


def test_a_ratios_interval_is_paired_by_row():
    assert SCRIPT["ratio_cell"]([rows((1, 5), (40, 9))], [rows((2, 5), (80, 9))]) == "0.50 (0.50 to 0.50)"


def test_the_table_has_the_pages_columns_and_each_figure_in_its_own():
    config, kl = SCRIPT["RECIPES"]["code"].config, {"reap": 8, "weighted_energy": 4, "reconstruct+refit": 2}
    seed = [
        (ratio, "a", name, *rows((kl[name] + 4 * ratio, 5))) for name in config["method"] for ratio in config["ratio"]
    ]
    (row,) = SCRIPT["fidelity_rows"]("code", [seed])
    assert list(row.values()) == ["code", "a", 1, "3.000", "0.33", "0.60", "4.000", "0.40", "0.67"]
    assert f"\n| {' | '.join(row)} |\n" in (ROOT / "docs/methods.md").read_text()


def test_only_recipes_that_measure_fidelity_compare_methods():
    comparing = [name for name, recipe in SCRIPT["RECIPES"].items() if recipe.compares_methods]
    assert comparing == ["code", "mix", "other-text"]


def test_a_key_without_a_value_is_named(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["compare_methods.py", "ratio", "0.25"])
    with pytest.raises(SystemExit):
        SCRIPT["main"]()
    assert "ratio: write a config key as KEY=VALUE" in capsys.readouterr().err


def test_the_rows_give_the_workflows_answer_kl(checkpoint, tmp_path):
    project = Project(tmp_path, checkpoint("granite"))
    project.config |= {"off_calibration": "b.jsonl:2", "method": "reap,frequency"}
    project.make()
    (recipe := tmp_path / "recipe.yaml").write_text("seq_len: 16")  # which the given keys override
    with chdir(tmp_path):  # the keys are as typed, such as benchmarks=[]
        given = project.config | {"results": project.results}
        found = SCRIPT["answer_rows"](SCRIPT["Recipe"](str(recipe), {}), given)
        files = {"a": "a.jsonl", "b (not calibrated on)": "b.jsonl"}
        means = {(method, files[source]): sums.sum() / counts.sum() for _, source, method, sums, counts in found}
    table = pd.read_csv(project.results / "fidelity.csv")
    assert len(means) == 4
    assert means == pytest.approx(table.set_index(["method", "source"]).answer_kl.to_dict(), rel=1e-4)
