"""refit: replacement tensors for one plan, a file per layer."""

import logging

from winnow.checkpoint.apply import PlannedExperts, refit_file
from winnow.data.tokens import Tokens
from winnow.methods.refit import refit_layers, split_sequences
from winnow.pipeline.job import Job
from winnow.progress import progress
from winnow.stages.machine import runner_for
from winnow.storage import read_tensor_record, whole_folder, write_record
from winnow.tensors.files import write_tensors

log = logging.getLogger(__name__)


def refit(job: Job) -> None:
    artifacts, settings = job.artifacts, job.artifacts.settings
    variant, runner = artifacts.variant(job.key), runner_for(job, job.model_folder)
    planned = PlannedExperts.load(runner.weights, artifacts.path("plan", variant.plan))
    sources = [(Tokens.load(artifacts.path("tokens", key)), own) for key, own in artifacts.source_weights.items()]
    fitting, checking = split_sequences(sources, settings.refit_tokens, settings.seed)
    layers = sorted(planned.plan.layers)
    with (
        whole_folder(job.output.parent, job.progress / "layers") as draft,
        progress(f"refit {variant.method} {variant.ratio}", len(layers)) as bar,
    ):
        if not refit_file(draft, layers[0]).exists():  # a saved stream is of no use without the layers before it
            job.forget_saves()
        for index, tensors, fit in refit_layers(runner, planned.layer, fitting, checking, job.saves()):
            write_tensors(refit_file(draft, index), tensors, ridge=fit.strength, error_share=fit.error_share)
            log.info("Layer %d: ridge %s leaves %s of the error", index, fit.strength, fit.error_share)
            bar.update(layers.index(index) + 1 - bar.n)
        fits = {index: read_tensor_record(refit_file(draft, index)) for index in layers}
        counts = {"fitting_tokens": fitting.tokens.count, "checking_tokens": checking.tokens.count}
        write_record(draft / job.output.name, {**counts, "dtype": runner.compute.dtype_name, "layers": fits})
