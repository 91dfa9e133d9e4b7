"""write: the smaller checkpoint, with the record of how it was made."""

from importlib.metadata import version
from typing import Any

from winnow.checkpoint.plan import Plan
from winnow.checkpoint.write import write_checkpoint
from winnow.models.weights import Weights
from winnow.pipeline.artifacts import Artifacts, Variant
from winnow.pipeline.job import Job

_LIBRARIES = ("winnow-moe", "torch", "transformers", "safetensors", "tokenizers")


def write(job: Job) -> None:
    variant = job.artifacts.variant(job.key)
    plan = Plan.load(job.artifacts.path("plan", variant.plan))
    write_checkpoint(Weights(job.model_folder), plan, job.output.parent, _record(job.artifacts, variant))


def _record(artifacts: Artifacts, variant: Variant) -> dict[str, Any]:
    model, sources = artifacts.run.model, artifacts.tokens.values()
    sampling = artifacts.settings.model_dump(include={"batch_size", "seq_len", "packing", "seed", "dtype"})
    token_files = [artifacts.path("tokens", key).relative_to(artifacts.results) for key in artifacts.tokens]
    return {
        "settings": {
            "model": model.name,
            **({"revision": model.commit} if model.commit else {}),
            "dataset": ",".join(str(source.spec) for source in sources),
            "decontaminate": sorted({name for source in sources for name in source.decontaminate}),
            **sampling,
            **variant.settings,
        },
        "versions": {name: version(name) for name in _LIBRARIES},
        "token_files": [path.as_posix() for path in token_files],
    }
