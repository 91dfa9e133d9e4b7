"""A program that Winnow starts ends with its job and with its run."""

import ast
import os
import subprocess
import sys

import psutil
import pytest
import tenacity

# The tool has a worker, prints nothing, and so gets no SIGPIPE.
JOB = """
from winnow.quantise.llama_cpp.tools import run_tool
run_tool(["sh", "-c", "sleep 600 & echo $$ $! > pids.new; mv pids.new pids; wait"], "It failed.")
"""
RUN = f"""
import subprocess, sys
from winnow.engine.processes import mark_as_run
mark_as_run()
subprocess.run([sys.executable, "-c", {JOB!r}])
"""

eventually = tenacity.retry(stop=tenacity.stop_after_delay(60), wait=tenacity.wait_fixed(0.05), reraise=True)


@eventually
def tools(folder):
    return [psutil.Process(int(pid)) for pid in (folder / "pids").read_text().split()]


@eventually
def assert_ended(process):
    assert not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("code", [JOB, RUN], ids=["job", "run"])
@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_tool_and_its_workers_end_with_what_is_killed(code, kill, tmp_path):
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, start_new_session=True) as killed:
        started = tools(tmp_path)
        kill(killed.pid, 9)
        for process in started:
            assert_ended(process)


def test_a_job_on_a_cluster_keeps_its_tool_after_the_run_has_ended():
    mark = "import os; from winnow.engine.processes import mark_as_run; mark_as_run(); print(repr(dict(os.environ)))"
    inherited = ast.literal_eval(subprocess.check_output([sys.executable, "-c", mark], text=True))
    job = [
        sys.executable,
        "-c",
        "from winnow.quantise.llama_cpp.tools import run_tool; run_tool(['sleep', '1'], 'It failed.')",
    ]
    assert subprocess.run(job, env=inherited | {"SLURM_JOB_ID": "7"}).returncode == 0
    assert b"It failed." in subprocess.run(job, env=inherited, capture_output=True).stderr
