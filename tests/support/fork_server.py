"""Run Python programs in forks of a process that has imported their libraries. `forking.py` starts both ends.

    python fork_server.py serve LISTENER MODULE...             LISTENER is a socket's file descriptor
    python fork_server.py run ADDRESS (-m MODULE | SCRIPT) [ARGUMENT...]

The program gets the streams, the folder and the variables of `run`, which ends as it does. No signal is passed on,
but killing `run` kills the program and its children.
"""

import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress

JOBS_VARIABLE = "WINNOW_TEST_JOB_SERVER"  # the address of the server for the programs that the command starts


def run(address, words):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(marshal.dumps((words, os.path.abspath("."), dict(os.environ))))  # noqa: PTH100
        status = marshal.load(connection.makefile("rb"))
    if status < 0:
        os.kill(os.getpid(), -status)
    sys.exit(status)


def serve(listener, modules):
    """Import the modules, and fork for each request until the standard input closes. Only the forks return."""
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, _reap)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                return _fork_and_watch(connection)
    os._exit(0)


def _reap(*_):
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _fork_and_watch(connection):
    """Return the program's words in a new process. This one waits for that, and sends its exit status."""
    streams = socket.recv_fds(connection, 1, 3)[1]
    with connection.makefile("rb") as request:
        words, folder, variables = marshal.load(request)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if (program := os.fork()) == 0:
        os.setsid()
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(variables)
        return words
    if connection in select.select([connection, os.pidfd_open(program)], [], [])[0]:  # the caller was killed
        os.killpg(program, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
    try:
        connection.sendall(marshal.dumps(status))
    finally:
        os._exit(0)


def caller(address):
    """Return the words that take the place of `python`."""
    return [sys.executable, "-I", "-S", __file__, "run", address]


def fork_helpers(get_address):
    """Send Winnow's `python -P` programs, such as the converter, to the server that `get_address(variables)` gives."""
    import subprocess

    start = subprocess.Popen.__init__

    def start_forked(process, args, *others, **options):
        is_helper = isinstance(args, list) and args[:2] == [sys.executable, "-P"]
        if is_helper and args[2] != "-c" and (address := get_address(options.get("env") or os.environ)):
            args = [*caller(address), *args[2:]]
        start(process, args, *others, **options)

    subprocess.Popen.__init__ = start_forked


def _fork_jobs(address):
    import shlex

    from snakemake.script import PythonScript

    execute, python = PythonScript._execute_cmd, {"py_exec": shlex.join(caller(address))}
    PythonScript._execute_cmd = lambda script, command, **values: execute(script, command, **values | python)


def _run_as_main(words):
    """Run a program and return its exit status."""
    if address := os.environ.get(JOBS_VARIABLE):
        fork_helpers(lambda _: address)
        if "snakemake.cli" in sys.modules:
            _fork_jobs(address)
    sys.orig_argv, sys.argv = [sys.executable, *words], words
    try:
        if words[0] == "-m":
            del sys.argv[0]
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            raise  # for Python to print
        return ending.code or 0
    return 0


def _exit(status):
    """End as Python does, without freeing every object first. In a fork, that would copy all their pages."""
    import atexit
    import threading

    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    if sys.argv[1] == "run":
        run(sys.argv[2], sys.argv[3:])
    _exit(_run_as_main(serve(socket.socket(fileno=int(sys.argv[2])), sys.argv[3:])))
