"""Set up bubblewrap so that generated code sees no network, no environment and none of the user's files."""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_TMP_BYTES = 256 * 2**20
_SYSTEM_FOLDERS = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")

# Each BLAS thread would take address space from the limit on an answer's memory.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "HOME": "/tmp", "LANG": "C.UTF-8"}

SANDBOX_REMEDY = (
    "Install bubblewrap 0.8 or later and run again, or set allow_unsandboxed=true to run the models' code "
    "unconfined, with your permissions."
)


def confined(command: Sequence[str], readable: Sequence[Path] = ()) -> list[str]:
    """Return `command`, wrapped so that it can read only the system's programs, this Python and `readable`."""
    python = sorted({sys.prefix, sys.base_prefix, str(Path(sys.executable).resolve().parent)} - {"/"})
    arguments = [
        shutil.which("bwrap") or "bwrap",
        *("--unshare-all", "--unshare-user", "--disable-userns", "--uid", "65534", "--gid", "65534"),
        *("--cap-drop", "ALL", "--die-with-parent", "--new-session", "--clearenv"),
        *("--proc", "/proc", "--dev", "/dev"),
    ]
    for scratch in ("/tmp", "/dev/shm"):
        arguments += ["--size", str(_TMP_BYTES), "--tmpfs", scratch]
    for path in (*_SYSTEM_FOLDERS, *python, *map(str, readable)):
        arguments += ["--ro-bind-try", path, path]
    for name, value in ENVIRONMENT.items():
        arguments += ["--setenv", name, value]
    return [*arguments, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp", "--", *command]


def sandbox_fault() -> str | None:
    """Return why the sandbox can't be used on this host, or None if it can."""
    if shutil.which("bwrap") is None:
        return "bubblewrap (bwrap) is not installed"
    trial = subprocess.run(confined([sys.executable, "-I", "-S", "-c", ""]), capture_output=True, text=True)
    if trial.returncode:
        return f"bubblewrap can't start ({' '.join(trial.stderr.split())[:200]})"
    return None
