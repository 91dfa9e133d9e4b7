"""A dry run foretells a run's repairs, and changes nothing."""

import shutil

import pytest

from winnow.cli import gc
from winnow.evaluate.code.benchmarks import RELEASES, smoke_release

import tiny
from paths import STORED
from project import Project, planned_jobs


def state(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def test_a_dry_run_lists_the_jobs_that_lost_files_need_and_changes_nothing(tmp_path, checkpoint):
    project = Project(tmp_path, tiny.copy(checkpoint("granite"), tmp_path / "model"))
    project.config |= {"benchmarks": "smoke", "limit": 1, "max_new_tokens": 2, "allow_unsandboxed": True}
    project.make()
    for folder in ("answers", "tasks", "seals/plans"):
        shutil.rmtree(project.results / folder)
    next(project.results.glob("divergence/*")).write_bytes(b"damaged")
    (tmp_path / "a.jsonl").touch()
    before = state(project.results)
    assert planned_jobs(project.run("--dry-run")) == {"all": 1, "fidelity": 1, "generate": 2, "grade": 2, "report": 1}
    assert state(project.results) == before


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--summary", "--dag dot", "--executor dryrun"])
def test_snakemakes_other_ways_to_look_change_nothing(tmp_path, checkpoint, option):
    project = Project(tmp_path, checkpoint("granite"))
    project.make("sample_calibration")
    next(project.results.glob("tokens/*")).write_bytes(b"damaged")
    before = state(project.results)
    assert "A run would set it aside" in project.run(*option.split())
    assert state(project.results) == before


@pytest.mark.slow
def test_a_first_dry_run_makes_no_results_folder(tmp_path, checkpoint):
    project = Project(tmp_path, checkpoint("granite"))
    (tmp_path / RELEASES["humaneval"].file_names[1]).write_bytes(smoke_release())
    printed = project.run("--dry-run", benchmarks="humaneval", benchmark_data=".", decontaminate="auto")
    assert "generate" in planned_jobs(printed) and not project.results.exists()


def test_gc_changes_nothing_without_delete(tmp_path):
    results = shutil.copytree(STORED / "5fe4d2b/results", tmp_path / "results")
    before = state(results)
    gc.main([str(results), "--keep", "1"])
    assert state(results) == before
