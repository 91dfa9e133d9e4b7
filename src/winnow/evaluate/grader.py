"""The program that runs generated code. It is started in the sandbox, so it imports nothing of Winnow.

Arguments: the benchmark's name and the number of workers. Standard input: a JSON list of tasks, each with a
`solution`. Standard output: a JSON line per task.
"""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

from evalplus.data.mbpp import mbpp_deserialize_inputs
from evalplus.eval import PASS, untrusted_check
from evalplus.eval._special_oracle import MBPP_OUTPUT_NOT_NONE_TASKS
from evalplus.gen.util import trusted_exec

# evalplus 0.3.1 never records a pass for HumanEval/32 (evalplus#201), so its check moves into the code under test.
_ROOT_CHECK = """
def _finds_a_root(coefficients):
    import math
    root = find_zero(list(coefficients))
    return bool(abs(sum(c * math.pow(root, i) for i, c in enumerate(coefficients))) <= {atol})
"""


def run_tests(benchmark: str, task: dict[str, Any], inputs: list[Any]) -> str:
    """`pass`, `fail` or `timeout`."""
    entry_point, solution = task["entry_point"], task["solution"]
    if benchmark == "mbpp":
        inputs = mbpp_deserialize_inputs(task["task_id"], inputs)
    expected, seconds = trusted_exec(
        task["prompt"] + task["canonical_solution"],
        inputs,
        entry_point,
        record_time=True,
        output_not_none=benchmark == "mbpp" and entry_point in MBPP_OUTPUT_NOT_NONE_TASKS,
    )
    if (benchmark, entry_point) == ("humaneval", "find_zero"):
        solution += _ROOT_CHECK.format(atol=task["atol"])
        entry_point, expected = "_finds_a_root", [True] * len(inputs)
    return untrusted_check(benchmark, solution, inputs, entry_point, expected, task["atol"], seconds, True)[0]


def grade(benchmark: str, task: dict[str, Any]) -> dict[str, str]:
    """`plus` covers the base tests too, as in EvalPlus's scores."""
    base = run_tests(benchmark, task, task["base_input"])
    plus = run_tests(benchmark, task, task["plus_input"]) if base == PASS and task["plus_input"] else base
    return {"task_id": task["task_id"], "base": base, "plus": plus}


def silence() -> None:
    """Answers must not write to the stream that carries the verdicts."""
    multiprocessing.set_start_method("fork", force=True)  # a new interpreter would eat an answer's time limit
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def main() -> None:
    benchmark, workers = sys.argv[1], int(sys.argv[2])
    tasks = json.load(sys.stdin)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), silence) as pool:
        # Where evalplus can't set its limits, every answer fails without a word.
        known = {**tasks[0], "solution": tasks[0]["prompt"] + tasks[0]["canonical_solution"]}
        if pool.submit(run_tests, benchmark, known, known["base_input"]).result() != PASS:
            sys.exit(f"the reference solution of {known['task_id']} fails, so no verdict could be trusted")
        for verdict in pool.map(partial(grade, benchmark), tasks):
            print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
