"""Grade answers with evalplus, in a process of its own."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from winnow.errors import WinnowError
from winnow.evaluate.benchmarks import Task
from winnow.evaluate.extract import extract_solution
from winnow.evaluate.sandbox import ENVIRONMENT, confined, sandbox_fault
from winnow.progress import progress

_GRADER = Path(__file__).resolve().with_name("grader.py")

SANDBOX_REMEDY = (
    "Install bubblewrap 0.8 or later and run again, or set allow_unsandboxed=true to run the models' code "
    "unconfined, with your own permissions."
)


def grade_answers(
    benchmark: str,
    tasks: Sequence[Task],
    answers: Mapping[str, str],
    *,
    workers: int,
    allow_unsandboxed: bool,
    description: str = "grade",
) -> list[dict[str, str]]:
    """A verdict per task, from its answer in `answers`. The sandbox is used wherever it works."""
    command = [sys.executable, "-I", str(_GRADER), benchmark, str(workers)]
    if (fault := sandbox_fault()) is None:
        command = confined(command, [_GRADER])
    elif not allow_unsandboxed:
        raise WinnowError(f"Grading waits for the sandbox: {fault}. {SANDBOX_REMEDY}")
    jobs = [{**task, "solution": extract_solution(answers[task["task_id"]], task["entry_point"])} for task in tasks]
    verdicts = []
    with tempfile.TemporaryFile("w+") as given, tempfile.TemporaryFile("w+") as errors:
        json.dump(jobs, given)
        given.seek(0)
        with (
            subprocess.Popen(command, stdin=given, stdout=subprocess.PIPE, stderr=errors, env=ENVIRONMENT) as grader,
            progress(description, len(jobs)) as bar,
        ):
            for line in grader.stdout or ():
                verdicts.append(json.loads(line))
                bar.update()
        if len(verdicts) != len(jobs):
            errors.seek(0)
            cause = errors.read().strip().rpartition("\n")[2] or f"exit status {grader.returncode}"
            raise WinnowError(f"The grader stopped after {len(verdicts)} of {len(jobs)} tasks: {cause}.")
    return verdicts
