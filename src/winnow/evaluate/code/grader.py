"""Run generated code against its tests. This program starts in the sandbox, so it imports nothing of Winnow.

Arguments: the benchmark's name and the number of workers. Standard input: a JSON list of tasks, each with its
`solutions`. Standard output: a JSON line per task, with a verdict for each solution.
"""

import ctypes
import errno
import json
import mmap
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import evalplus.eval as evalplus
import psutil
from evalplus.eval.utils import TimeoutException, swallow_io
from evalplus.gen.util import trusted_exec

_MEMORY_BYTES, _MOST_SECONDS = 4 * 2**30, 62  # for all of a task's tests; both are evalplus's

# A limit on processes does not bind root, and an answer could signal its neighbours.
_DENIED_CALLS = (
    *("fork", "vfork", "clone", "clone3", "ptrace", "process_vm_writev", "pidfd_send_signal"),
    *("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"),
)
_SCMP_ACT_ALLOW, _SCMP_ACT_ERRNO = 0x7FFF0000, 0x00050000  # from seccomp.h

# evalplus 0.3.1 never records a pass for HumanEval/32 (evalplus#201), so its check moves into the code under test.
_ROOT_CHECK = """
def _finds_a_root(coefficients):
    import math
    root = find_zero(list(coefficients))
    return bool(abs(sum(c * math.pow(root, i) for i, c in enumerate(coefficients))) <= {atol})
"""


class Outcome(NamedTuple):
    kind: str  # pass, wrong answer, exception, timeout or killed
    detail: str = ""


class Tests:
    """Tests holds one set of a task's inputs, with the reference solution's outputs and times."""

    def __init__(self, benchmark: str, task: dict[str, Any], name: str) -> None:
        self._benchmark, self._name, self._atol = benchmark, name, task["atol"]
        self._entry_point, self._inputs, self._suffix = task["entry_point"], task[f"{name}_input"], ""
        if benchmark == "mbpp":
            from evalplus.data.mbpp import mbpp_deserialize_inputs  # it imports `datasets`, which is slow

            self._inputs = mbpp_deserialize_inputs(task["task_id"], self._inputs)
        self._expected, seconds = trusted_exec(
            task["prompt"] + task["canonical_solution"],
            self._inputs,
            self._entry_point,
            record_time=True,
            output_not_none=benchmark == "mbpp" and self._entry_point in evalplus.MBPP_OUTPUT_NOT_NONE_TASKS,
        )
        factor, least = evalplus.DEFAULT_GT_TIME_LIMIT_FACTOR, evalplus.DEFAULT_MIN_TIME_LIMIT
        self._limits = [max(least, factor * taken) for taken in seconds]
        if (benchmark, self._entry_point) == ("humaneval", "find_zero"):
            self._suffix = _ROOT_CHECK.format(atol=self._atol)
            self._entry_point, self._expected = "_finds_a_root", [True] * len(self._inputs)

    def run(self, solution: str) -> Outcome:
        """Run a solution in a child process, which reports its outcome through shared memory."""
        with mmap.mmap(-1, 4096) as report:
            if (pid := os.fork()) == 0:
                try:
                    _confine()
                    report.write(json.dumps(self._execute(solution)).encode() + b"\n")
                except BaseException as error:
                    report.write(json.dumps(Outcome("exception", _described(error))).encode() + b"\n")
                finally:
                    os._exit(0)
            child = psutil.Process(pid)
            try:
                status = child.wait(min(_MOST_SECONDS, sum(self._limits) + 2))
            except psutil.TimeoutExpired:
                child.kill()
                child.wait()
                return Outcome("timeout", f"{self._name} tests: stopped by force")
            with suppress(ValueError):
                return Outcome(*json.loads(report.readline()))
        return Outcome("killed" if status == -signal.SIGKILL else "exception", f"the process ended: status {status}")

    def _execute(self, solution: str) -> Outcome:
        raised: list[Outcome] = []

        @contextmanager
        def watched() -> Iterator[None]:
            try:
                with swallow_io():
                    yield
            except BaseException as error:
                is_late = isinstance(error, TimeoutException)
                raised.append(Outcome("timeout", "too slow") if is_late else Outcome("exception", _described(error)))
                raise

        evalplus.swallow_io = watched  # all of an answer runs within it, and evalplus keeps no exception
        status, done = SimpleNamespace(value=None), SimpleNamespace(value=0)
        tests = (self._inputs, self._expected, self._limits, self._atol)
        with suppress(Exception):  # from clearing its folder, with functions that it has itself disabled
            evalplus.unsafe_execute(
                self._benchmark, self._entry_point, solution + self._suffix, *tests, True, status, {}, done
            )
        if status.value is None:
            return Outcome("exception", "evalplus could not start the tests")
        if status.value == evalplus._SUCCESS:
            return Outcome("pass")
        kind, detail = raised[0] if raised else Outcome("wrong answer", "another result was expected")
        return Outcome(kind, f"{self._name} test {done.value}: {detail}" if done.value else detail)


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:200].encode(errors="replace").decode()


def _confine() -> None:
    """Limit this process's memory, and stop it from starting processes, sending signals or writing files."""
    os.closerange(3, 1024)  # the pipes of the pool
    limits = {resource.RLIMIT_AS: _MEMORY_BYTES, resource.RLIMIT_STACK: _MEMORY_BYTES}
    for kind, limit in (limits | {resource.RLIMIT_FSIZE: 0, resource.RLIMIT_NPROC: 0, resource.RLIMIT_CORE: 0}).items():
        hard = resource.getrlimit(kind)[1]
        with suppress(ValueError):  # macOS takes no limit on memory
            resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)
    with suppress(OSError):  # without libseccomp, the limits above remain
        seccomp = ctypes.CDLL("libseccomp.so.2")
        seccomp.seccomp_init.restype = ctypes.c_void_p
        rules = ctypes.c_void_p(seccomp.seccomp_init(_SCMP_ACT_ALLOW))
        for call in _DENIED_CALLS:
            number = seccomp.seccomp_syscall_resolve_name(call.encode())
            seccomp.seccomp_rule_add(rules, _SCMP_ACT_ERRNO | errno.EPERM, number, 0)
        seccomp.seccomp_load(rules)


def grade(benchmark: str, task: dict[str, Any]) -> list[tuple[str, Outcome]]:
    """Return, for each solution, the last set of tests that it reached and its outcome there."""
    tests = cache(partial(Tests, benchmark, task))

    def judge(solution: str) -> tuple[str, Outcome]:
        if (base := tests("base").run(solution)).kind != "pass" or not task["plus_input"]:
            return "base", base
        return "plus", tests("plus").run(solution)

    return list(map(judge, task["solutions"]))


def _prepare_worker() -> None:
    os.environ["EVALPLUS_MAX_MEMORY_BYTES"] = "-1"  # evalplus's limit fails every answer where the host's is lower
    tempfile.gettempdir()  # it finds the folder by writing to it, which an answer's process can't
    for stream in (1, 2):  # answers must not write to the stream that carries the verdicts
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def main() -> None:
    benchmark, workers = sys.argv[1], int(sys.argv[2])
    tasks = json.load(sys.stdin)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _prepare_worker) as pool:
        for results in pool.map(partial(grade, benchmark), tasks):
            print(json.dumps(results), flush=True)


if __name__ == "__main__":
    main()
