"""Turn settings into a run, refusing what can't work before anything heavy starts."""

import shlex
import shutil
import sys

from winnow.evaluate.code.sandbox import SANDBOX_REMEDY, sandbox_fault
from winnow.evaluate.harness.files import harness_digests
from winnow.evaluate.servers.secrets import HIDDEN, public_command
from winnow.model.checkpoint.companions import left_out_notice
from winnow.model.checkpoint.headers import unneeded_files
from winnow.model.resolved import Original
from winnow.progress import tell
from winnow.quantise.formats import MLX
from winnow.run.config.settings import Settings
from winnow.run.resolve.budgets import resolve_budgets
from winnow.run.resolve.devices import host_devices
from winnow.run.resolve.models import resolve_compared, resolve_opened, resolve_original
from winnow.run.resolve.run import Run, results_folder
from winnow.run.resolve.sources import added_sources, resolve_sources
from winnow.run.resolve.task_files import TaskFiles
from winnow.run.resolve.templates import template_notices
from winnow.run.resolve.variants import named_variants, with_method
from winnow.store.pins import Pins


def resolve(settings: Settings, original: Original | None = None, reads_data: bool = True) -> Run:
    """Return the run that the settings describe. `original` is for a caller that has opened the model already."""
    pins = Pins(results_folder(settings))
    sources, heldout, off_calibration = resolve_sources(settings, pins, reads_data)
    model = resolve_opened(settings, original, pins) if original else resolve_original(settings, pins)
    settings, method_notices = with_method(settings, model.layout)
    devices, device_notices = host_devices(settings.device)
    budgets = resolve_budgets(settings, model, devices, pins)
    fitted = dict.fromkeys(variant for variants in budgets.variants.values() for variant in variants)
    variants = list(fitted) if settings.has_budget else named_variants(settings, model, pins)

    task_files = TaskFiles(settings, pins)
    benchmarks = task_files.to_score()
    methods = [variant.method for variant in variants if variant.steps]
    added, added_notices = added_sources(settings, methods if settings.ratio else settings.method)  # as for `api`
    sources = [
        source.model_copy(update={"decontaminate": task_files.to_keep_out(source, benchmarks)})
        for source in (*sources, *added)
    ]
    notices = added_notices + task_files.notices
    fault = sandbox_fault() if benchmarks else None
    if fault and settings.allow_unsandboxed:
        notices.append(f"Generated code runs unconfined, since {fault} and allow_unsandboxed=true.")
    elif fault:
        notices.append(f"Grading waits for the sandbox: {fault}. The answers are kept. {SANDBOX_REMEDY}")
    words = shlex.split(public_command(settings.server_command or ""))
    program = next((word for word in words if "=" not in word), HIDDEN)
    if program != HIDDEN and not shutil.which(program):  # a cluster's nodes may have it
        print(f"Warning: server_command: this host has no {program}, so scoring will fail here.", file=sys.stderr)
    if not original and not model.commit and (unneeded := unneeded_files(model.folder())):
        tell(f"Notice: {left_out_notice(unneeded)}")
    compared = {name: resolve_compared(name, model, pins) for name in settings.compare}
    for reason in {variant.projector_fault for variant in variants} - {None}:
        notices.append(f"The GGUF files read text alone, since {reason}.")
    if model.layout.has_towers and any(variant.stored_as.container is MLX for variant in variants):
        notices.append("The MLX checkpoints read text alone, since mlx-lm runs no vision or audio.")
    templates = template_notices(model, list(compared.values()))
    return Run(
        model=model,
        variants=variants,
        budgets=budgets.variants,
        serving=budgets.serving,
        compared=compared,
        scores_original=settings.baseline,
        sources=sources,
        heldout=(heldout or [source for source in sources if not source.is_added]) if settings.fidelity else [],
        off_calibration=off_calibration,
        benchmarks=benchmarks,
        harness=harness_digests(settings.lm_eval_tasks, settings.lm_eval_folder, results_folder(settings), pins),
        devices=devices,
        can_grade=not fault or settings.allow_unsandboxed,
        notices=method_notices + budgets.notices + notices + device_notices + templates,
        hashed_files=pins.hashed_files,  # last, when every file has been hashed
    )
