"""Scores, statistics and the page, from a whole run."""

import csv
import json
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from winnow.engine import compute
from winnow.model.checkpoint.weights import Weights
from winnow.store.files import read_records

import tiny
from project import Project
from server_stand_in import SCRIPT, command

NAME = "=$x$<b>dense"


def table(project, name):
    with (project.results / name).open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def scored(tmp_path_factory, checkpoint):
    """Return a finished run. A server stands in for the models, so that their answers are known."""
    project = Project(tmp_path_factory.mktemp("scored"), checkpoint("granite"))
    tiny.save_minicpm3(project.folder / NAME, pickled=True)
    project.config |= {"dataset": "a.jsonl:6,b.jsonl:4", "ratio": "[0.25,0.5]", "compare": NAME}
    project.config |= {"benchmarks": "smoke", "allow_unsandboxed": True, "server_command": command("plain")}
    project.make()
    project.printed = (project.results / "summary.md").read_text()
    return project


@pytest.fixture
def project(scored, tmp_path):
    shutil.copytree(scored.folder, tmp_path, dirs_exist_ok=True)
    copy = Project(tmp_path, scored.config["model"])
    copy.config = scored.config | {"ratio": 0.25}
    return copy


def test_the_tables_give_intervals_changes_reasons_and_settings(scored):
    original, smaller, _, dense = scored.summary()
    assert [row["smoke"] for row in (original, smaller, dense)] == ["0.95", "0.6", "0.95"]
    assert (float(smaller["smoke_low"]), float(smaller["smoke_high"])) == pytest.approx((0.3866, 0.7812), abs=1e-4)
    assert [smaller[f"smoke_{name}"] for name in ("lost", "gained", "verdict", "cut_off", "looping")] == [
        *("8", "1", "worse", "2", "1")
    ]
    assert float(smaller["smoke_p"]) == pytest.approx(20 / 512)
    assert (dense["model"], dense["method"], dense["smoke_p"]) == (f"'{NAME}", "compare", "1.0")
    assert (
        (dense["experts"], dense["checkpoint"]) == ("", "")
        and float(dense["answer_kl"]) > 0
        and int(dense["parameters"]) > 0
    )
    assert (dense["prompt"], dense["temperature"], dense["max_new_tokens"]) == ("chat", "0.0", "4096")
    assert 1024 < int(smaller["max_new_tokens"]) < 2048  # what its context leaves
    reasons = [row["reason"] for row in table(scored, "answers.csv") if row["ratio"] == "0.25"]
    assert reasons[:9] == [
        *("wrong answer", "exception", "timeout", "no code", "cut off", "cut off", "wrong answer", "wrong answer", "")
    ]
    assert "2 cut off at max_new_tokens, 1 of them looping" in scored.printed and "inconclusive" in scored.printed
    assert [row["smoke_verdict"] for row in (original, smaller, dense)] == ["", "worse", "inconclusive"]
    assert [name for name in original if name.endswith("verdict")] == ["smoke_verdict"]
    assert list(original)[:4] == ["model", "method", "ratio", "format"] and list(original)[-2:] == [
        "checkpoint",
        "notes",
    ]
    assert dense["smoke_tasks_needed"] == "73" and {row["recommended"] for row in scored.summary()} == {"False"}
    for path in scored.results.glob("*.csv"):
        assert not [cell for row in table(scored, path.name) for cell in row.values() if cell.startswith("=")]


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_the_page_opens_offline_and_text_stays_text(scored):
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page, fetched, complaints = browser.new_page(offline=True, bypass_csp=True), [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(address := (scored.results / "report.html").as_uri())
        assert [url for url in fetched if not url.startswith("data:")] == [address] and not complaints
        assert page.title().startswith("Winnow") and page.locator("script, b").count() == 0
        assert f"The least damaged is {NAME}" in page.locator(".advice").inner_text()
        assert {NAME, "reap", "smoke"} <= set(page.locator("#quality text").all_text_contents())
        assert {"a.jsonl", "b.jsonl"} <= set(page.locator("#divergence text").all_text_contents())
        assert page.locator("#usage figcaption").all_inner_texts() == ["a.jsonl", "b.jsonl"]

        for number, row in enumerate(scored.summary()[1:3]):
            page.check(f"#plan-{number}")
            shown = page.locator("[id^=removed-]:visible")
            assert [mark.get_attribute("id") for mark in shown.all()] == [
                f"removed-{number}-0",
                f"removed-{number}-1",
            ]
            plan = json.loads((scored.results / row["checkpoint"] / "winnow.json").read_text())["plan"]["layers"]
            crossed = np.array(shown.first.evaluate(OPACITY)).reshape(len(plan), 9, 8, 9).any((1, 3))
            assert [np.flatnonzero(~layer).tolist() for layer in crossed] == [entry["keep"] for entry in plan.values()]

        page.get_by_text("6 of 8 experts, smoke: 8 lost").click()
        page.get_by_text("Smoke/0: wrong answer").first.click()
        before, after = page.locator("pre:visible").all()
        assert after.inner_text().startswith(SCRIPT) and before.inner_text().startswith("```python")
        assert before.bounding_box()["y"] == after.bounding_box()["y"]
        assert before.bounding_box()["x"] + before.bounding_box()["width"] <= after.bounding_box()["x"]


OPACITY = """async (element) => {
    const image = new Image();
    image.src = element.href.baseVal;
    await image.decode();
    const canvas = new OffscreenCanvas(image.width, image.height).getContext("2d");
    canvas.drawImage(image, 0, 0);
    return Array.from(canvas.getImageData(0, 0, image.width, image.height).data.filter((_, at) => at % 4 == 3));
}"""


@pytest.mark.slow
def test_a_dead_server_fails_one_cell_and_runs_csv_holds_the_finished_runs(project):
    printed = project.run(succeeds=False, server_command=command("original-dies"), compare="[]", limit=3)
    assert "CUDA out of memory" in printed
    assert [row["smoke"] for row in project.summary()] == ["failed", "0.0"]
    assert len(table(project, "runs.csv")) == 4

    sampled = {"temperature": 1, "samples": 2, "limit": 2, "server_command": command("original-dies")}
    project.make(baseline="false", compare="[]", **sampled)
    original, smaller = project.summary()
    assert (original["smoke"], smaller["smoke"], smaller["smoke_pass@2"], smaller["smoke_p"]) == ("", "0.0", "0.0", "")
    assert "`temperature` had no effect" in smaller["notes"]
    runs = table(project, "runs.csv")
    assert [row["limit"] for row in runs] == [""] * 4 + ["2"] * 2 and len({row["run"] for row in runs}) == 2


def test_lm_eval_scores_every_model_and_keeps_each_task(project):
    tiny.write_harness_tasks(project.folder / "tasks")
    project.config |= {"benchmarks": "[]", "server_command": "null", "lm_eval_folder": "tasks", "baseline": "false"}
    project.make(lm_eval_tasks="sifting")
    assert all(0 < float(row["sifting_low"]) < float(row["sifting"]) for row in project.summary()[1:])
    before = project.times("lm-eval")
    project.make(lm_eval_tasks="sifting,sayings", compare="[]")
    printed = (project.results / "summary.md").read_text()
    smaller = project.summary()[1]
    assert float(smaller["lm_eval_mean"]) == (float(smaller["sifting"]) + float(smaller["sayings"])) / 2
    assert before.items() <= project.times("lm-eval").items() and "sifting is acc_norm, 0-shot" in printed


def test_the_original_and_a_smaller_model_are_scored_in_one_dtype(tmp_path, monkeypatch):
    monkeypatch.setattr(compute, "_float32_is_faster", lambda _: True)
    project = Project(tmp_path, tiny.save("granite", tmp_path / "model", "bfloat16", intermediate_size=256))
    project.config |= {"ratio": 0.75, "benchmarks": "smoke", "limit": 1, "max_new_tokens": 2}
    project.make("write_checkpoint")
    layouts = [Weights(folder).layout for folder in (tmp_path / "model", *project.results.glob("checkpoints/*"))]
    limit_gb = 4 * layouts[0].parameters / 1e9
    alone = [compute.choose_compute(item.dtype, item.parameters, max_memory_gb=limit_gb) for item in layouts]
    assert [choice.dtype_name for choice in alone] == ["bfloat16", "float32"]
    project.make("generate", max_memory_gb=limit_gb)
    assert [read_records(path)[0]["dtype"] for path in project.results.glob("answers/*")] == ["bfloat16"] * 2
