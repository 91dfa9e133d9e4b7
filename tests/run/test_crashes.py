"""The whole run, killed again and again. WINNOW_CRASH_KILLS sets how often; CI keeps it short."""

import os
import random
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress

import pytest

import tiny
from project import Project

KILLS = int(os.environ.get("WINNOW_CRASH_KILLS", 6))
RULES = ["observe_sources", "refit", "write_checkpoint", "generate", "grade", "harness"]
RULES += ["sample_calibration", "sample_heldout", "plan_variant", "fidelity_reference", "fidelity", "report"]
UNITS = ("Saved progress", "Wrote ", "Scored ")  # log lines, each of which follows a unit of work


def new_project(folder, model):
    folder.mkdir()
    project = Project(folder, model)
    tiny.write_harness_tasks(folder / "tasks")
    project.config |= {"dataset": "a.jsonl:8,b.jsonl:4", "method": "reap+refit", "dtype": "float32", "batch_tokens": 64}
    project.config |= {"benchmarks": "smoke", "limit": 6, "max_new_tokens": 24, "temperature": 1, "baseline": "false"}
    project.config |= {"lm_eval_tasks": "sifting,sayings", "lm_eval_folder": "tasks", "allow_unsandboxed": True}
    project.config |= {"save_seconds": 0, "device": "cpu"}
    return project


def logged(project, rule, *marks):
    texts = [path.read_text() for path in project.results.glob(f"logs/{rule}/*.attempts")]
    return sum(text.count(mark) for text in texts for mark in marks)


def run_with_kills(project, reference):
    """Run until the end, and return the kills per rule.

    A tiny model's jobs are mostly start-up, so each kill follows a random unit of one stage's work.
    """
    generator, moments = random.Random(0), []
    for number in range(KILLS):
        rule = RULES[number % len(RULES)]
        moments.append((rule, generator.randint(0 if number >= 6 else 1, logged(reference, rule, *UNITS) or 0)))
    kills = Counter()
    while True:
        starts = {rule: logged(project, rule, "started as") for rule in RULES}
        run = project.start(stdout=subprocess.DEVNULL, start_new_session=True)
        while run.poll() is None:
            time.sleep(0.003)
            running = [rule for rule in RULES if logged(project, rule, "started as") > starts[rule]]
            reached = {rule: logged(project, rule, *UNITS) for rule in running}
            if due := next(((rule, units) for rule, units in moments if reached.get(rule, -1) >= units), None):
                time.sleep(generator.uniform(0, 0.02 if due[1] else 1))
                with suppress(ProcessLookupError):
                    os.killpg(run.pid, signal.SIGKILL)
                    moments.remove(due)
                    kills[due[0]] += 1
                break
        if run.wait() != -signal.SIGKILL:
            assert run.returncode == 0
            return kills


@pytest.mark.slow
def test_a_run_that_is_killed_at_random_ends_with_the_same_bytes(tmp_path, checkpoint):
    reference, killed = (new_project(tmp_path / name, checkpoint("glm")) for name in ("reference", "killed"))
    reference.run()
    kills = run_with_kills(killed, reference)
    print(f"{kills.total()} kills: {dict(kills)}")
    assert kills.total() >= 0.75 * KILLS  # a job may end before its second kill is due

    def contents(project, store):
        files = (path for path in (project.results / store).rglob("*") if path.is_file() and path.suffix != ".partial")
        return sorted(path.read_bytes() for path in files if path.suffix != ".done")

    for store in ("checkpoints", "answers", "grades", "lm-eval", "statistics", "refits"):
        assert contents(killed, store) == contents(reference, store) != [], store
    assert killed.summary() == reference.summary()
    for rule in RULES:
        assert logged(killed, rule, "started as") >= kills[rule]  # or the logs would hide earlier attempts' work
        # Generation computes its prompts again, which is a pass for each.
        allowed = (logged(killed, rule, "started as") - 1) * (7 if rule == "generate" else 1)
        assert logged(killed, rule, *UNITS) <= logged(reference, rule, *UNITS) + allowed, rule
