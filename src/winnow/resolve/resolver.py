"""Turn settings into a run, refusing what can't work before anything heavy starts."""

import shlex
import shutil
import sys

from winnow.config import Settings
from winnow.evaluate.sandbox import SANDBOX_REMEDY, sandbox_fault
from winnow.jobs.devices import host_devices
from winnow.resolve.harness_files import harness_digests
from winnow.resolve.models import resolve_compared, resolve_original
from winnow.resolve.pins import Pins
from winnow.resolve.run import Run, results_folder
from winnow.resolve.sources import resolve_sources
from winnow.resolve.task_files import TaskFiles


def resolve(settings: Settings) -> Run:
    pins = Pins(results_folder(settings))
    sources, heldout = resolve_sources(settings, pins)
    model = resolve_original(settings, pins)

    task_files = TaskFiles(settings, pins)
    benchmarks = task_files.to_score()
    sources = [
        source.model_copy(update={"decontaminate": task_files.to_keep_out(source, benchmarks)}) for source in sources
    ]
    notices = task_files.notices
    fault = sandbox_fault() if benchmarks else None
    if fault and settings.allow_unsandboxed:
        notices.append(f"Generated code runs unconfined, since {fault} and allow_unsandboxed=true.")
    elif fault:
        notices.append(f"Grading waits for the sandbox: {fault}. The answers are kept. {SANDBOX_REMEDY}")
    program = next((word for word in shlex.split(settings.server_command or "") if "=" not in word), None)
    if program and not shutil.which(program):  # a cluster's nodes may have it
        print(f"Warning: server_command: this host has no {program}, so scoring will fail here.", file=sys.stderr)
    return Run(
        settings=settings,
        model=model,
        sources=sources,
        heldout=heldout or sources,
        benchmarks=benchmarks,
        harness=harness_digests(settings, pins),
        compared={name: resolve_compared(name, pins) for name in settings.compare},
        devices=host_devices(settings),
        can_grade=not fault or settings.allow_unsandboxed,
        notices=notices,
    )
