"""The whole workflow on a real SLURM of one node with two fake GPUs.

WINNOW_SLURM_UP names a script that takes `start DIR`, `run DIR COMMAND...` and `stop DIR`, and keeps the
cluster's config in DIR/etc.
"""

import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from winnow.cli import init
from winnow.prune.checkpoint.plan import Plan

from project import Project

SLURM_UP = os.environ.get("WINNOW_SLURM_UP")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (SLURM_UP and shutil.which("slurmctld")), reason="set WINNOW_SLURM_UP, and install SLURM"),
]


@pytest.fixture
def cluster(tmp_path):
    subprocess.run(["bash", SLURM_UP, "start", tmp_path / "slurm"], check=True)
    yield ["bash", SLURM_UP, "run", tmp_path / "slurm"]
    subprocess.run(["bash", SLURM_UP, "stop", tmp_path / "slurm"], check=True)


@pytest.fixture
def project(tmp_path, checkpoint):
    init.main([str(tmp_path)])
    profile = tmp_path / "profiles/slurm/config.yaml"
    added = "slurm-no-account: true\nseconds-between-status-checks: 2\n"
    profile.write_text(profile.read_text().replace("# slurm_partition: gpu", "slurm_partition: test") + added)
    return Project(tmp_path, checkpoint("glm"))


def keep(project):
    plan = Plan.load(next(project.results.glob("plans/*/plan.json")))
    return {index: layer.keep for index, layer in plan.layers.items()}


def test_a_sharded_run_survives_a_cancelled_job_and_plans_as_a_local_one(cluster, tmp_path, project):
    project.config |= {"dataset": "a.jsonl:45", "batch_tokens": 64, "save_seconds": 0, "heldout": "b.jsonl:2"}
    project.config |= {"benchmarks": "smoke", "limit": 3, "max_new_tokens": 4, "baseline": "false"}
    project.make("plan_variant", results=tmp_path / "local")

    def slurm(*command):
        return subprocess.run([*cluster, *command], capture_output=True, text=True, check=True).stdout

    with (tmp_path / "printed").open("w") as printed:
        run = project.start("--profile", "profiles/slurm", config={"shards": 3}, through=cluster, stdout=printed)
        while not (begun := list(project.results.glob("progress/observe_shard-*/snapshot.json"))):
            assert run.poll() is None, (tmp_path / "printed").read_text()
            time.sleep(0.002)
        log = project.results / "logs/observe_shard" / f"{begun[0].parent.name.partition('-')[2]}.log"
        process = re.search(r"started as process (\d+)", log.read_text())[1]
        os.kill(int(process), signal.SIGSTOP)  # since a tiny model would finish before scancel acts
        job = re.search(rb"SLURM_JOB_ID=(\d+)", Path(f"/proc/{process}/environ").read_bytes())[1]
        slurm("scancel", job.decode())
        assert run.wait() == 0, (tmp_path / "printed").read_text()

    assert "Going on from" in log.read_text() and project.summary()[1]["smoke"] == "0.0"
    jobs = [
        line.split("|")
        for line in slurm("squeue", "-h", "-t", "all", "-O", "Comment:200|,tres-per-job:50").splitlines()
    ]
    gpus = {re.match(r"rule_(\w+?)_wildcards", comment)[1]: "gpu:1" in request for comment, request in jobs}
    assert {rule for rule, has_gpu in gpus.items() if has_gpu} == {
        "observe_shard",
        "generate_shard",
        "fidelity",
        "fidelity_reference",
    }
    assert {"grade", "observe_sources", "plan_variant"} < gpus.keys() and not any("fetch" in rule for rule in gpus)
    on_slurm, project.results = keep(project), tmp_path / "local"
    assert on_slurm == keep(project)


def test_the_profile_works_as_a_workflow_profile_too(cluster, project):
    run = project.start("sample", "--workflow-profile", "profiles/slurm", through=cluster, stdout=subprocess.PIPE)
    printed = run.communicate()[0]
    assert run.returncode == 0 and "submitted with SLURM" in printed, printed
    assert len(list(project.results.glob("tokens/*.safetensors"))) == 1


def test_a_job_that_is_preempted_for_good_is_submitted_again(cluster, tmp_path, project):
    def slurm(*command):
        return subprocess.run([*cluster, *command], capture_output=True, text=True, check=True, cwd=tmp_path).stdout

    with (tmp_path / "slurm/etc/slurm.conf").open("a") as config:
        config.write("PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n")
        config.write("PartitionName=urgent Nodes=ALL PriorityTier=9 DefMemPerCPU=1000\n")
    slurm("scontrol", "reconfigure")
    with (tmp_path / "printed").open("w") as printed:
        config = {"fidelity": "false"}
        run = project.start("sample", "--profile", "profiles/slurm", config=config, through=cluster, stdout=printed)
        while "RUNNING" not in slurm("squeue", "-h", "-o", "%T"):
            assert run.poll() is None, (tmp_path / "printed").read_text()
            time.sleep(0.2)
        slurm("sbatch", "--partition", "urgent", "--exclusive", "--wrap", "true")
        try:
            assert run.wait(timeout=300) == 0, (tmp_path / "printed").read_text()
        finally:
            run.kill()
    assert "PREEMPTED" in slurm("squeue", "-h", "-t", "all", "-o", "%T")
    assert len(list(project.results.glob("tokens/*.safetensors"))) == 1
