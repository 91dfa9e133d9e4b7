"""The whole workflow. One run goes through the real command, and most tests go on from a copy of its results."""

import json
import os
import re
import shutil
import signal
import subprocess
import time

import pandas as pd
import pytest
from safetensors.torch import load_file

from winnow.errors import WinnowError
from winnow.evaluate.code.sandbox import sandbox_fault
from winnow.prune.methods.catalog import METHODS

import hub_stand_in
import tiny
from project import Project, planned_jobs

STORES = ("tokens", "statistics", "plans", "checkpoints", "answers")
SMOKE = {"benchmarks": "[smoke]", "limit": 2, "max_new_tokens": 4}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, checkpoint):
    project = Project(tmp_path_factory.mktemp("finished"), checkpoint("granite"))
    project.config |= SMOKE | {"benchmarks": "auto", "decontaminate": "auto", "allow_unsandboxed": True}
    project.printed = project.run()
    return project


@pytest.fixture
def project(finished, tmp_path):
    """Return a copy of the finished run, in another place."""
    copy = Project(tmp_path, finished.config["model"])
    copy.config = dict(finished.config)
    shutil.copytree(finished.results, copy.results)
    return copy


def test_one_command_leaves_a_checkpoint_and_a_table(finished):
    original, smaller = finished.summary()
    assert [(row["method"], row["ratio"], row["experts"]) for row in (original, smaller)] == [
        ("baseline", "0.0", "8"),
        ("reap", "0.25", "6"),
    ]
    folder = finished.results / smaller["checkpoint"]
    assert int(smaller["parameters"]) == tiny.load(folder).num_parameters() < int(original["parameters"])
    assert float(smaller["size_gb"]) * 1e9 == pytest.approx(4 * int(smaller["parameters"]))
    assert float(smaller["kl"]) > 0 and 0 < float(smaller["top1_agreement"]) <= 1
    assert (smaller["smoke"], "humaneval" in smaller) == ("0.0", False)
    assert "partial, the first 2 of 20" in smaller["notes"]
    assert "only `smoke` is scored" in finished.printed
    summary = (finished.results / "summary.md").read_text()
    assert finished.printed.count("\n|--") == 1 < summary.count("\n|--")
    assert summary.split("\n\n")[1] in finished.printed and summary.partition("Recommendation\n")[2] in finished.printed
    assert "The only candidate is 6 of 8 experts" in finished.printed
    assert finished.printed.count(f"Checkpoint: results/{smaller['checkpoint']}") == 1

    data = pd.read_csv(finished.results / "data.csv")
    assert data[["use", "rows_available", "tokens"]].values.tolist() == [
        ["calibration", 60, 384],
        ["held out", 60, 256],
    ]
    assert "\n    <s>2025[user]1." in (finished.results / "data.md").read_text()

    record = json.loads((folder / "winnow.json").read_text())
    assert [len(layer["keep"]) for layer in record["plan"]["layers"].values()] == [6, 6, 6]
    assert not {"limit", "benchmarks", "results", "device"} & set(record["settings"])
    tokens = load_file(finished.results / record["token_files"][0])
    shapes = {"input_ids": (6, 64), "attention_mask": (6, 64)} | dict.fromkeys(("kinds", "rows", "calls"), (6 * 64,))
    assert {name: tuple(t.shape) for name, t in tokens.items()} == shapes


def test_a_run_shows_a_line_per_job_and_ends_with_what_to_open(finished):
    before, _, ending = finished.printed.partition((finished.results / "summary.md").read_text().split("\n\n")[1])
    lines = re.findall(r"^ *(\d+)/(\d+) +[\d:]+  (\w+) ", before, re.MULTILINE)
    logs = finished.results.glob("logs/*/*.log")
    assert sorted(rule for _, _, rule in lines) == sorted(log.parent.name for log in logs)
    assert [(int(done), int(total)) for done, total, _ in lines] == [(n + 1, len(lines)) for n in range(len(lines))]
    assert len(before.splitlines()) <= len(lines) + 6 + 2, before  # with the two that say what it makes
    assert re.search(r"^Making 6 of 8 experts \(.* GB\).\nThat stores about .* GB", before, re.MULTILINE)
    assert not list(finished.results.glob("logs/running/*"))
    assert re.findall(r"^(\w+): results/", ending, re.MULTILINE) == ["Report", "Table", "Checkpoint"]
    assert "winnow chat results/checkpoints/" in ending


@pytest.mark.slow
def test_processes_that_import_their_libraries_themselves_give_the_same_table(finished, tmp_path):
    """`Project.run` forks the command and its jobs, and `Project.start` does not."""
    fresh = Project(tmp_path, finished.config["model"])
    process = fresh.start(config=finished.config, stdout=subprocess.PIPE)
    printed = process.communicate()[0]
    assert process.returncode == 0 and "Traceback" not in printed, printed
    assert fresh.summary() == finished.summary()


def test_write_prints_the_checkpoint_and_verbose_shows_snakemakes_output(project):
    path = f"Checkpoint: results/{project.summary()[1]['checkpoint']}"
    assert path in (quiet := project.run("run", "write")) and "Building DAG" not in quiet
    assert "Building DAG" in project.run("write", "--verbose")


def test_renaming_a_data_file_redoes_only_the_tables(project):
    (project.folder / "a.jsonl").rename(project.folder / "chats.jsonl")
    assert project.make(dataset="chats.jsonl:6") == ["describe_samples", "report"]
    assert "chats.jsonl" in (project.results / "data.md").read_text()


def test_moving_touching_and_machine_settings_redo_nothing(project):
    for path in (project.folder / "a.jsonl", *project.times("tokens", "fetched")):
        os.utime(path)
    assert "Nothing to be done" in project.run(batch_tokens=7, ratio="0.250")


def test_every_method_and_ratio_shares_the_one_observation(project):
    names = [*METHODS, *(f"{name}+refit" for name in METHODS)]
    planned = project.run("--dry-run", method=f"[{','.join(names)}]", ratio="[0.25,0.5]")
    jobs = planned_jobs(planned)
    assert not {"sample_calibration", "observe_sources", "fidelity_reference"} & set(jobs)
    # reap at 0.25 is done already, and a method shares its plan with its +refit.
    assert (jobs["plan_variant"], jobs["refit"]) == (2 * len(METHODS) - 1, 2 * len(METHODS))


def test_other_methods_run_and_the_tables_follow_the_latest_run(project):
    before, first_table = project.times(*STORES), project.summary()
    methods = {"method": "[reconstruct,ream+refit]", "merge_keep_router": "true"}
    project.make(ratio=0.25, multiple_of=4, benchmarks="[]", fidelity="false", **methods)
    printed = (project.results / "summary.md").read_text()
    original, pruned, merged = project.summary()
    assert [(row["method"], row["experts"]) for row in (pruned, merged)] == [("reconstruct", "4"), ("ream+refit", "8")]
    assert (pruned["ratio"], pruned["ratio_reached"]) == ("0.25", "0.5")
    assert "not smaller" in merged["notes"] and merged["parameters"] == original["parameters"]
    assert "too thin" in printed and "never routed to" in printed
    record = json.loads((project.results / merged["checkpoint"] / "winnow.json").read_text())
    assert len(record["plan"]["layers"]["0"]["groups"]) == 4 and len(record["refit"]["layers"]) == 3
    fates = pd.read_csv(project.results / "experts.csv").groupby(["method", "fate"]).size()
    assert fates["reconstruct"].to_dict() == {"kept": 12, "removed": 12}
    assert set(fates["ream+refit"].index) == {"kept", "merged"}

    project.make()
    assert project.summary() == first_table
    assert before.items() <= project.times(*STORES).items()


def test_a_new_source_is_observed_alone_and_order_changes_nothing(project, caplog):
    caplog.set_level("INFO", "winnow")
    before = project.times(*STORES)
    project.make(dataset="a.jsonl:6,b.jsonl:3", fidelity="false")
    assert re.findall(r"Observed \d+ tokens of (.*)", caplog.text) == ["b.jsonl"]
    assert before.items() <= project.times(*STORES).items()
    assert "Nothing to be done" in project.run("write", dataset="b.jsonl:3,a.jsonl:6")

    before, plans = project.times("statistics"), set(project.results.glob("plans/*/plan.json"))
    project.make("plan_variant", dataset="a.jsonl:6,b.jsonl:3", source_weights="{a.jsonl: 0.5, b.jsonl: 0}")
    (weighted,) = set(project.results.glob("plans/*/plan.json")) - plans
    alone = min(plans, key=os.path.getmtime)
    assert weighted.read_text() == alone.read_text() and project.times("statistics") == before


@pytest.mark.slow
def test_a_deleted_checkpoint_is_written_again_and_keeps_its_scores(project):
    table, before = project.summary(), project.times("fidelity", "answers", "plans")
    weights = project.results / table[1]["checkpoint"] / "model.safetensors"
    written = weights.read_bytes()
    for folder in ("checkpoints", "statistics"):
        shutil.rmtree(project.results / folder)
    project.run()
    assert (project.summary(), weights.read_bytes()) == (table, written)
    assert project.times("fidelity", "answers", "plans") == before


@pytest.mark.slow
def test_a_killed_run_goes_on_and_a_second_run_is_refused(project):
    project.config |= {"method": "frequency", "benchmarks": "[]", "fidelity": "false"}
    first = project.start(stdout=subprocess.DEVNULL, start_new_session=True)
    while not list(project.results.glob("logs/plan_variant/*frequency*.log")):
        assert first.poll() is None
        time.sleep(0.05)
    os.killpg(first.pid, signal.SIGSTOP)
    try:
        assert "in use by another run" in project.run(succeeds=False)
    finally:
        os.killpg(first.pid, signal.SIGKILL)
        first.wait()
    project.run()
    assert tiny.load(project.results / project.summary()[1]["checkpoint"]).config.num_local_experts == 6


def test_changed_rows_are_sampled_again(project):
    tiny.write_rows(project.folder / "a.jsonl", seed=3)
    assert "sample_calibration" in project.run("--dry-run")


def test_without_a_sandbox_grading_waits_and_all_else_is_kept(project, tmp_path):
    shutil.rmtree(project.results / "grades")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/bwrap").write_text("#!/bin/sh\necho 'no user namespaces' >&2; exit 1")
    (tmp_path / "bin/bwrap").chmod(0o755)
    project.environment["PATH"] = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
    printed = project.run(allow_unsandboxed="false")
    assert "no user namespaces" in printed and "allow_unsandboxed=true" in printed
    assert [row["smoke"] for row in project.summary()] == ["awaits sandbox"] * 2
    assert float(project.summary()[1]["kl"]) > 0
    assert not (project.results / "grades").exists()

    before = project.times(*STORES)
    project.environment["PATH"] = os.environ["PATH"]
    project.make(allow_unsandboxed=sandbox_fault() is not None)
    assert [row["smoke"] for row in project.summary()] == ["0.0"] * 2
    assert project.times(*STORES) == before


def test_a_failed_evaluation_is_marked_and_the_rest_stays(project):
    weights_bytes = float(project.summary()[0]["size_gb"])
    printed = project.run(succeeds=False, max_new_tokens=3, max_memory_gb=weights_bytes * 0.95)
    assert [row["smoke"] for row in project.summary()] == ["failed", "0.0"]
    assert (project.results / project.summary()[1]["checkpoint"] / "config.json").exists()
    assert "baseline=false" in "".join(printed.splitlines()[-3:])
    assert printed.count("generate failed") == 1
    assert printed.index("The original can't be scored here") < printed.index(" generate ")


def test_too_little_data_stops_before_any_model_runs(project):
    before = project.times(*STORES)
    printed = project.run(succeeds=False, dataset="b.jsonl:500", max_new_tokens=3)
    assert "needs 32,000 tokens" in "".join(printed.splitlines()[-3:])
    assert project.times(*STORES) == before


def test_a_token_outside_the_vocabulary_is_named_by_source_sequence_and_position(tmp_path, checkpoint):
    model, tokenizer = tiny.copy(checkpoint("granite"), tmp_path / "model"), tiny.tokenizer()
    tokenizer.add_tokens([f"<extra {number}>" for number in range(999)])
    tokenizer.save_pretrained(model)
    (tmp_path / "my rows.csv").write_text("Title;Words\nx;ab<extra 998>\n")
    with pytest.raises(WinnowError, match=r"my rows\.csv, sequence 0, position 3: the token id 1257 is outside"):
        Project(tmp_path, model).make(dataset="my rows.csv:1", columns="{text: words}", packing="false")


@pytest.mark.parametrize(
    ("config", "remedy"),
    [
        ({"ratio": 25}, "write 0.25"),
        ({"ratio": 0.01}, "ratio=0.125"),
        ({"ratio": 0.9}, "ratio=0.75"),
        ({"raito": 0.25}, "`ratio`"),
        ({"dataset": "a.jsonl"}, "name[subset](split):N"),
        ({"dataset": "absent.jsonl:4"}, "no such file"),
        pytest.param({"model": "dense"}, "Choose a Mixture-of-Experts model", marks=pytest.mark.slow),
        ({"benchmarks": "humaneval"}, "set benchmark_data"),
    ],
)
def test_bad_input_is_refused_in_a_line_before_any_job(tmp_path, finished, config, remedy):
    (tmp_path / "dense").mkdir()
    (tmp_path / "dense/config.json").write_text('{"model_type": "llama"}')
    project = Project(tmp_path, finished.config["model"])
    project.results.mkdir()
    shutil.copy(finished.results / "pins.json", project.results)  # the layout, which takes seconds to derive
    last_line = project.run(succeeds=False, **config).strip().splitlines()[-1]
    assert last_line.startswith("Error: ") and next(iter(config)) in last_line and remedy in last_line
    assert not (project.results / "logs").exists()


def test_a_model_with_a_nested_config_is_sampled_for(tmp_path):
    project = Project(tmp_path, tiny.synthetic("qwen3_vl_moe", tmp_path / "model"))
    project.make("sample_calibration")
    (tokens,) = project.results.glob("tokens/*")
    assert load_file(tokens)["input_ids"].shape == (6, 64)


@pytest.mark.slow
def test_a_hub_model_and_dataset(tmp_path, checkpoint):
    model = tiny.copy(checkpoint("glm"), tmp_path / "served model")
    (model / "consolidated.safetensors").write_text("a second copy")
    dataset = tmp_path / "served dataset"
    (dataset / "code").mkdir(parents=True)
    (dataset / "README.md").write_text(
        "---\nconfigs:\n- config_name: code\n  data_files:\n  - {split: tool, path: code/tool.jsonl}\n"
        "  - {split: train, path: code/train.jsonl}\n---\n"
    )
    tiny.write_rows(dataset / "code/tool.jsonl", seed=1)
    tiny.write_rows(dataset / "code/train.jsonl", seed=9)
    project = Project(tmp_path, "org/model")
    project.config |= {"dataset": "org/rows[code](tool):6", "fidelity": "false", "packing": "false", "seq_len": 128}

    with hub_stand_in.serve({"org/model": model, "org/rows": dataset}) as (endpoint, downloads):
        project.environment |= hub_stand_in.online(endpoint)
        assert "keeps 6 experts" in project.run("inspect")
        assert not [name for name in downloads if name.endswith(".safetensors")]
        project.run("observe")
        assert "consolidated.safetensors" not in downloads
    project.run("write", mtp="drop")  # the Hub is gone
    (record,) = project.results.glob("checkpoints/*/winnow.json")
    assert json.loads(record.read_text())["settings"]["revision"] == hub_stand_in.COMMIT
    assert tiny.load(record.parent).config.num_nextn_predict_layers == 0

    project.run("sample", dataset="a.jsonl:6")  # the same rows, from a file
    from_hub, from_file = (path.read_bytes() for path in project.results.glob("tokens/*"))
    assert from_hub == from_file
