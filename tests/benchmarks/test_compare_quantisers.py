"""The script that makes the GGUF page's table gives its rivals no fewer bytes, and makes nothing twice."""

import importlib
import subprocess
import sys

import gguf
import numpy as np
import pandas as pd
import pytest

import gguf_models
from paths import ROOT
from project import Project


def test_the_share_is_the_geometric_mean_over_sources_however_long_they_are(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    share = importlib.import_module("compare_quantisers").share
    ours = [(np.array([1.0, 3]), None), (np.array([100.0, 500, 70]), None)]
    assert share(ours, [(kl * factor, None) for (kl, _), factor in zip(ours, (2, 8), strict=True)]) == (
        "0.25 (0.25 to 0.25)"
    )


@pytest.mark.slow
@gguf_models.needs_llama_cpp
def test_the_table_has_every_rival_and_the_workflows_figures(tmp_path):
    project = Project(tmp_path, gguf_models.shared("granite"))
    project.config |= {"gguf_converter": gguf_models.CONVERTER, "format": "Q3_K_M", "ratio": 0}
    project.config |= {"heldout": "a.jsonl:2", "off_calibration": "b.jsonl:2"}
    keys = (f"{key}={value}" for key, value in project.config.items())
    command = [sys.executable, ROOT / "benchmarks/compare_quantisers.py", *keys, "--stock", "Q2_K"]

    def table():
        printed = subprocess.check_output(command, cwd=tmp_path, env=project.environment, text=True)
        names, _, *rows = (line.split("|")[1:-1] for line in printed.splitlines()[-6:])
        return pd.DataFrame(rows, columns=list(map(str.strip, names))).map(str.strip).set_index("File")

    found = table()
    assert set(found.index) == {"Stock `Q2_K`", "Stock `Q3_K_M`", "By rule", "Winnow"}
    assert float(found.at["Stock `Q2_K`", "Winnow's share"][:4]) < 1
    measured = pd.read_csv(project.results / "fidelity.csv").query("format == 'Q2_K' and source == 'a.jsonl'")
    assert found.at["Stock `Q2_K`", "a"] == f"{measured.answer_kl.item():.3f}"
    ours, stock, by_rule = sorted(project.results.glob("checkpoints/*Q3_K_M*/*.gguf"), key=lambda p: p.stat().st_size)
    assert "winnow" in ours.name and "winnow" not in stock.name
    assert {item.tensor_type.name for item in gguf.GGUFReader(by_rule).tensors if "attn_q" in item.name} == {"Q6_K"}
    before = project.times("divergence")
    assert table().equals(found) and project.times("divergence") == before
