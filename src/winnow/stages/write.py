"""write: the smaller checkpoint, with the record of how it was made."""

from typing import Any

from winnow.checkpoint.apply import PlannedExperts
from winnow.checkpoint.write import library_versions, write_checkpoint
from winnow.data.paths import data_format
from winnow.pipeline.artifacts import Artifacts
from winnow.pipeline.job import Job
from winnow.pipeline.subjects import Variant
from winnow.stages.machine import weights_for
from winnow.storage import read_record


def write(job: Job) -> None:
    artifacts = job.artifacts
    variant = artifacts.variant(job.key)
    record, refit_folder = _record(artifacts, variant), None
    if variant.refit:
        refit = artifacts.path("refit", variant.refit)
        record["refit"], refit_folder = read_record(refit), refit.parent
    experts = PlannedExperts.load(
        weights_for(job, job.model_folder), artifacts.path("plan", variant.plan), refit_folder
    )
    write_checkpoint(experts, job.output.parent, record, job.progress / "checkpoint")


def _record(artifacts: Artifacts, variant: Variant) -> dict[str, Any]:
    model, sources = artifacts.run.model, artifacts.tokens.values()
    sampling = artifacts.settings.model_dump(
        include={"batch_size", "seq_len", "packing", "seed", "dtype", "probe_tokens"}
    )
    formats = {data_format(file) for source in sources for file in source.files}
    has_hub_source = any(source.kind == "hub" for source in sources)
    token_files = [artifacts.path("tokens", key).relative_to(artifacts.results) for key in artifacts.tokens]
    return {
        "settings": {
            "model": model.name,
            **({"revision": model.commit} if model.commit else {}),
            "dataset": ",".join(str(source.spec) for source in sources),
            "decontaminate": sorted({name for source in sources for name in source.decontaminate}),
            **({"columns": columns} if (columns := artifacts.settings.columns) else {}),
            **({"text_rows": artifacts.settings.text_rows} if "text" in formats else {}),
            **({"max_download_gb": artifacts.settings.max_download_gb} if has_hub_source else {}),
            **sampling,
            **variant.settings,
        },
        "versions": library_versions(),
        "token_files": [path.as_posix() for path in token_files],
    }
