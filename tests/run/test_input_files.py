"""Input files that change: nothing is stored under a fingerprint that no longer stands for them."""

import json
import os
import shutil
import subprocess
import time
from contextlib import chdir, contextmanager

import pytest
from safetensors.torch import load, load_file, save
from torch.testing import assert_close

from winnow.data.sampling import sample
from winnow.errors import WinnowError
from winnow.run.jobs.input_files import with_unchanged_inputs
from winnow.run.jobs.runner import make_in_process
from winnow.store import checksums
from winnow.store.files import whole_folder, write_record, write_text
from winnow.store.pins import Pins
from winnow.store.saves import Saves

import drawing
import tiny
from project import Project


@pytest.fixture
def project(checkpoint, tmp_path):
    tiny.copy(checkpoint("granite"), tmp_path / "model")
    with chdir(tmp_path):
        yield Project(tmp_path, "model")


def overwrite(path, content):
    """Replace a file's bytes, and keep its size and modification time as `cp -p` can."""
    before = path.stat()
    assert len(content) == before.st_size
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock is coarse
        path.write_bytes(content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        time.sleep(0.001)


def edit(path):
    """Change a file's content to other valid content of the same size."""
    content = path.read_bytes()
    if path.suffix == ".safetensors":
        header = 8 + int.from_bytes(content[:8], "little")
        doubled = save({name: 2 * tensor for name, tensor in load(content).items()})
        overwrite(path, content[:header] + doubled[header - len(content) :])
    else:
        overwrite(path, content.replace(b"sift", b"lift") if b"sift" in content else content.replace(b" ", b"\t", 1))


def watching(project, stage, **config):
    """Return the run's last job of that stage, and a function that gives the context in which it runs."""
    pipeline = project.pipeline(**config)
    job = pipeline.jobs(stage)[-1]
    return job, lambda: with_unchanged_inputs(pipeline.run, job)


@contextmanager
def refused(message):
    with pytest.raises(WinnowError, match=f"{message}.* during the run"):
        yield


@pytest.mark.parametrize("name", ["a.jsonl", "model/model.safetensors", "model/tokenizer_config.json"])
def test_a_file_replaced_with_the_same_size_and_time_gets_new_keys_and_a_touched_one_does_not(project, name):
    def key():
        return project.pipeline().jobs("observe_sources")[0].key

    before, path = key(), project.folder / name
    overwrite(path, path.read_bytes())
    assert key() == before
    edit(path)
    assert key() != before


def test_a_pin_without_a_change_time_is_read_and_its_file_is_hashed_once(tmp_path):
    (path := tmp_path / "rows").write_bytes(b"abc")
    pin = {"stamp": [3, path.stat().st_mtime_ns], "sha256": "of what it held before"}
    write_record(tmp_path / "pins.json", {f"file {path.resolve()}": pin, "model a/b@None": "c0ffee"})
    assert Pins(tmp_path).digests([path])[path].startswith("ba7816bf8f01cfea")  # FIPS 180's example
    written = (tmp_path / "pins.json").stat().st_ino
    assert (pins := Pins(tmp_path)).digests([path]) and pins.get("model a/b@None") == "c0ffee"
    assert (tmp_path / "pins.json").stat().st_ino == written


def test_an_artifact_replaced_with_the_same_size_and_time_is_damaged(tmp_path):
    write_record(path := tmp_path / "plan.json", {"keep": "sift"})
    checksums.record_checksums(tmp_path, path)
    edit(path)
    assert checksums.damage(tmp_path, path) == "plan.json has changed since it was written"


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("a.jsonl", "sample_calibration"),
        ("a.jsonl", "sample_heldout"),
        ("model/tokenizer_config.json", "sample_calibration"),
        ("model/model.safetensors", "observe_sources"),
        ("model/model.safetensors", "write_checkpoint"),
        ("model/config.json", "fidelity_reference"),
    ],
)
def test_a_job_refuses_a_file_that_changed_after_the_run_began(project, name, stage):
    pipeline, path = project.pipeline(), project.folder / name
    (job,) = pipeline.jobs(stage)
    make_in_process(pipeline.run, (item for items in job.prerequisites().values() for item in items))
    content = path.read_bytes()
    edit(path)
    project.pipeline()  # a dry run beside it, which pins the new digest
    with refused(f"{name} was changed"):
        make_in_process(pipeline.run, [job])
    assert not any(artifact.exists() for artifact in (job, *job.side_outputs()))
    overwrite(path, content)
    assert make_in_process(pipeline.run, [job]) == [job]


def test_a_change_that_is_undone_before_the_job_ends_is_refused(project, monkeypatch):
    path, draw = project.folder / "a.jsonl", sample.draw

    def drawn_from_other_rows(*arguments):
        content = path.read_bytes()
        edit(path)
        drawn = draw(*arguments)
        overwrite(path, content)
        return drawn

    monkeypatch.setattr(sample, "draw", drawn_from_other_rows)
    with refused("a.jsonl was changed"):
        project.make("sample_calibration")
    assert not list(project.results.glob("tokens/*"))


def test_progress_from_changed_weights_is_not_saved_and_earlier_progress_is_used(project, monkeypatch):
    project.config |= {"save_seconds": 0, "batch_tokens": 64, "dtype": "float32"}
    project.make("observe_sources", results=project.folder / "clean")
    path, offer, saved = project.folder / "model/model.safetensors", Saves.offer, []
    content = path.read_bytes()

    def changing_weights(saves, *arguments):
        offer(saves, *arguments)
        saved.append(project.times("progress"))
        edit(path)

    with monkeypatch.context() as patch, refused("model.safetensors was changed"):
        patch.setattr(Saves, "offer", changing_weights)
        project.make("observe_sources")
    assert saved == [project.times("progress")] != [{}] and not list(project.results.glob("statistics/*"))
    overwrite(path, content)
    project.make("observe_sources")
    (resumed,), (clean,) = (project.folder.glob(f"{name}/statistics/*.safetensors") for name in ("results", "clean"))
    assert_close(load_file(resumed), load_file(clean), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("stage", "name", "event"),
    [
        ("sample_calibration", "model/special_tokens_map.json", "added"),
        ("sample_calibration", "model/chat_template.jinja", "removed"),
        ("sample_calibration", "a.jsonl", "removed"),
        ("fidelity", "other/model.safetensors", "changed"),
        ("harness", "sifting.jsonl", "changed"),
        ("harness", "tasks/more.yaml", "added"),
    ],
)
def test_no_folder_takes_its_name_after_an_input_is_added_removed_or_changed(project, stage, name, event):
    tiny.write_harness_tasks(project.folder / "tasks")
    shutil.copytree(project.folder / "model", project.folder / "other")
    _, watched = watching(project, stage, compare="other", lm_eval_tasks="sifting", lm_eval_folder="tasks")
    act = {"added": lambda path: path.write_text("{}"), "removed": os.remove, "changed": edit}[event]
    with refused(f"{name} was {event}"), watched(), whole_folder(project.results / "made"):
        act(project.folder / name)
    assert not list(project.results.glob("made*"))


def test_an_error_that_follows_a_change_names_the_change(project):
    with refused("a.jsonl was changed"), watching(project, "sample_calibration")[1]():
        (project.folder / "a.jsonl").write_text('{"half a')
        json.loads((project.folder / "a.jsonl").read_text())


def test_jobs_go_on_when_rows_that_are_already_drawn_change(project):
    pipeline = project.pipeline()
    make_in_process(pipeline.run, pipeline.checks)
    edit(project.folder / "a.jsonl")
    assert make_in_process(pipeline.run, pipeline.jobs("observe_sources"))[-1].exists()


def test_what_a_run_writes_among_lm_evals_files_is_no_input(project):
    (project.folder / "cached").mkdir()
    (project.folder / "tasks").mkdir()
    (project.folder / "tasks/sifting.yaml").write_text("dataset_kwargs: {cache_dir: cached}")
    config = {"lm_eval_tasks": "sifting", "lm_eval_folder": "tasks", "results": "tasks/results"}
    job, watched = watching(project, "harness", **config)
    with watched():
        write_text(project.folder / "cached/rows.arrow", "")
        write_text(job.path, "")
    assert project.pipeline(**config).jobs("harness")[-1].key == job.key


def test_a_log_that_grows_among_lm_evals_files_stops_no_job(project):
    (project.folder / "tasks").mkdir()
    for name in ("sifting.yaml", "run.log", "printed.txt"):
        (project.folder / "tasks" / name).write_text("task: sifting")
    job, watched = watching(project, "harness", lm_eval_tasks="sifting", lm_eval_folder="tasks")
    with watched():
        for name in ("run.log", "printed.txt", "slurm-1.out"):
            (project.folder / "tasks" / name).write_text("more")
        write_text(job.path, "")
    (project.folder / "tasks/sifting.yaml").write_text("task: other")
    with pytest.raises(WinnowError, match=r"sifting\.yaml was changed"), watched():
        pass


def test_calibration_rows_among_lm_evals_files_are_still_watched(project):
    (project.folder / "tasks").mkdir()
    (project.folder / "tasks/sifting.yaml").write_text("task: sifting")
    (project.folder / "tasks/rows.txt").write_text("Some text to calibrate on.")
    config = {"dataset": "tasks/rows.txt:1", "lm_eval_tasks": "sifting", "lm_eval_folder": "tasks"}
    job, watched = watching(project, "sample_calibration", **config)
    with refused("rows.txt was changed"), watched():
        edit(project.folder / "tasks/rows.txt")
        write_text(job.path, "")


def test_every_deleted_table_is_made_again_and_nothing_else_is(project):
    project.make()
    tables = {path: path.read_bytes() for path in project.results.glob("[!.]*.*") if path.name != "pins.json"}
    assert len(tables) >= 11
    for path, content in tables.items():
        path.unlink()
        if path.suffix == ".html":
            drawing.forget()
        assert set(project.make()) - {"describe_samples"} == {"report"}
        assert path.read_bytes() == content


@pytest.mark.slow
def test_the_command_stops_for_a_changed_file_and_rebuilds_deleted_tables(project):
    project.config |= {"fidelity": "false"}
    process = project.start("sample", stdout=subprocess.PIPE)
    while not (project.results / "runs/latest.json").exists():
        assert process.poll() is None
        time.sleep(0.01)
    edit(project.folder / "a.jsonl")
    printed = process.communicate()[0]
    assert process.returncode and "a.jsonl was changed" in printed and "Traceback" not in printed
    assert not list(project.results.glob("tokens/*"))

    project.make()
    for path in (deleted := [project.results / name for name in ("data.csv", "experts.csv", "report.html")]):
        path.unlink()
    project.run()
    assert all(path.exists() for path in deleted)
