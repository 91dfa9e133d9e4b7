"""Run other programs. None from `child_process` outlives the process that started it, or the run that it belongs to."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from winnow.errors import WinnowError
from winnow.store.files import fingerprint

_GRACE_SECONDS = 20
# Its input closes when the process that started it ends, even by `kill -9`.
_WATCHDOG = (
    f'read _; kill -TERM "-$0"; for _ in $(seq {_GRACE_SECONDS}); do kill -0 "-$0" || exit; sleep 1; done; '
    'kill -KILL "-$0"'
)


def mark_as_run() -> None:
    """Make the programs that this process's local jobs start end with it."""
    os.environ[_run_variable()] = str(os.getpid())


@contextmanager
def child_process(words: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[Any]]:
    """Start a program with `Popen`'s options. It is stopped, with its workers, when the block or the run ends."""
    options.setdefault("stdin", subprocess.DEVNULL)
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
    with (
        subprocess.Popen(words, start_new_session=True, **options) as process,
        subprocess.Popen(["sh", "-c", _WATCHDOG, str(process.pid)], stdin=subprocess.PIPE, **quiet) as watchdog,
    ):
        is_over = threading.Event()
        try:
            threading.Thread(target=_stop_with_run, args=(process, is_over), daemon=True).start()
            yield process
        finally:
            is_over.set()
            _stop(process)
            watchdog.kill()


def ask_python(arguments: Sequence[str], failure: str, remedy: str) -> Any:
    """Run another Python, and return the JSON in its last line. If it fails, raise `failure` with the cause."""
    done = subprocess.run([sys.executable, "-P", *arguments], capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise WinnowError(f"{failure} ({cause}). {remedy}.")
    return json.loads(done.stdout.splitlines()[-1])


def quoted_output(lines: Sequence[str]) -> str:
    """Return a program's lines for an error's message: indented, cut short, and without control characters."""
    return "".join(f"\n    {''.join(filter(str.isprintable, line[:300]))}" for line in lines)


def _run_variable() -> str:
    """Return a name under which only local jobs find the run. A cluster's jobs go on without it."""
    return f"WINNOW_PID_{fingerprint(socket.gethostname(), os.environ.get('SLURM_JOB_ID'))}"


def _stop_with_run(process: subprocess.Popen[Any], is_over: threading.Event) -> None:
    run = int(os.environ.get(_run_variable(), os.getpid()))
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(run).status() != psutil.STATUS_ZOMBIE:
            if is_over.wait(0.5):
                return
    _stop(process)


def _stop(process: subprocess.Popen[Any]) -> None:
    """Stop a program and its workers, which may have left its process group or outlived it."""
    workers = []
    with suppress(psutil.Error):
        workers = psutil.Process(process.pid).children(recursive=True)
    for sign in (signal.SIGTERM, signal.SIGKILL):
        with suppress(OSError):
            os.killpg(process.pid, sign)
        for worker in workers:
            with suppress(psutil.Error):
                worker.send_signal(sign)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
