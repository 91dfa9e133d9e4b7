"""Spare the tests' processes their imports, which take nine tenths of a run on a tiny model.

The command and each job are still processes of their own, but forked from a server that has imported the libraries.
Each imports Winnow itself, and the command's server has no torch.
"""

import atexit
import os
import resource
import socket
import subprocess
import sys
import tempfile
from functools import cache

import torch

import fork_server

_COMMAND_LIBRARIES = ("snakemake.cli", "snakemake.report", "smart_open", "huggingface_hub.hf_api", "pydantic.main")
_JOB_LIBRARIES = (
    *("transformers.modeling_utils", "transformers.models.auto.modeling_auto", "transformers.generation.utils"),
    *("transformers.models.auto.tokenization_auto", "snakemake.iocontainers", "snakemake.logging", "pydantic.main"),
    *("matplotlib.figure", "matplotlib.backends.backend_svg", "pandas", "scipy.stats"),
)
# Libraries read many variables while they are imported, so a fork may differ from its server in these alone.
_FREE_VARIABLES = {"PATH", "PYTEST_CURRENT_TEST", "XDG_CACHE_HOME", "HF_HOME", "GGML_NO_BACKTRACE"}
_USUAL_VARIABLES = {}
_SCRATCH = tempfile.TemporaryDirectory()
_HUB_HOME = {"HF_HOME": f"{_SCRATCH.name}/hf"}  # offline and without models, like a new project's


def command(words, variables):
    """Return the words and the variables with which to start `winnow`: forked, unless that could change its work."""
    if not _can_fork(variables):
        return words, variables
    jobs = {fork_server.JOBS_VARIABLE: _server(_JOB_LIBRARIES)}
    return [*fork_server.caller(_server(_COMMAND_LIBRARIES)), *words], variables | _HUB_HOME | jobs


def python():
    """Return the words that stand for `python`, for a script that needs torch and transformers."""
    return fork_server.caller(_server(_JOB_LIBRARIES)) if _can_fork(os.environ) else [sys.executable]


def install():
    """Note the usual variables, before the first test, and fork the programs that stages start in this process."""
    _USUAL_VARIABLES.update(os.environ)
    fork_server.fork_helpers(lambda variables: _can_fork(variables) and _server(_JOB_LIBRARIES))


def _can_fork(variables):
    changed = {name for name, _ in variables.items() ^ _USUAL_VARIABLES.items()}
    is_limited = resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY  # as for a full disk
    is_safe = sys.platform == "linux" and not torch.accelerator.is_available()  # a driver does not work after a fork
    return is_safe and changed <= _FREE_VARIABLES and not is_limited


@cache
def _server(libraries):
    """Start a server that ends with this process, and return its address."""
    address = f"{tempfile.mkdtemp(dir=_SCRATCH.name)}/socket"
    own = {"XDG_CACHE_HOME": f"{_SCRATCH.name}/cache", "OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        words = [sys.executable, fork_server.__file__, "serve", str(listener.fileno()), *libraries]
        server = subprocess.Popen(
            words, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=_USUAL_VARIABLES | _HUB_HOME | own
        )
    atexit.register(server.communicate)
    return address
