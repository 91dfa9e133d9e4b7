"""fidelity: divergence from the original on held-out text. The original runs once for all smaller models."""

from winnow.data.tokens import Tokens
from winnow.evaluate.fidelity import divergence, final_states
from winnow.pipeline.job import Job
from winnow.stages.machine import runner_for
from winnow.storage import write_record
from winnow.tensors.files import read_tensors, write_tensors


def record_reference(job: Job) -> None:
    runner = runner_for(job, job.model_folder)
    write_tensors(
        job.output, final_states(runner, _heldout(job), "fidelity: original"), dtype=runner.compute.dtype_name
    )


def measure_fidelity(job: Job) -> None:
    artifacts = job.artifacts
    variant = artifacts.variant(job.key)
    original, record = read_tensors(artifacts.path("reference", artifacts.reference))
    # In the reference's type, so that rounding does not pass for damage.
    runner = runner_for(job, artifacts.path("checkpoint", variant.checkpoint).parent, record["dtype"])
    smaller = final_states(runner, _heldout(job), f"fidelity: {variant.method} {variant.ratio}")
    sources = {key: divergence(runner, original[key], smaller[key]) for key in smaller}
    write_record(job.output, {"dtype": record["dtype"], "sources": sources})


def _heldout(job: Job) -> dict[str, Tokens]:
    return {key: Tokens.load(job.artifacts.path("heldout", key)) for key in job.artifacts.heldout}
