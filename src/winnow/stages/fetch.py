"""fetch: the only jobs that use the network."""

from winnow.errors import WinnowError
from winnow.pipeline import hub
from winnow.pipeline.job import Job
from winnow.storage import write_record


def fetch_companions(job: Job) -> None:
    model = job.artifacts.run.model
    if model.commit:
        hub.fetch_companions(model.name, model.commit)
    write_record(job.output, {"model": model.name, "commit": model.commit})


def fetch_weights(job: Job) -> None:
    model = job.artifacts.run.model
    if model.commit:
        hub.fetch_weights(model.name, model.commit)
    write_record(job.output, {"model": model.name, "commit": model.commit})


def fetch_rows(job: Job) -> None:
    """Fills `datasets`' cache, and records the Arrow files so that sampling needs no network."""
    import datasets  # slow to import, and the model's jobs don't need it

    run = job.artifacts.run
    source = next(s for s in run.sources + run.heldout if job.artifacts.rows_key(s) == job.key)
    spec = source.spec
    remedy = "Check the [subset] and the network; a gated dataset needs its terms accepted and `hf auth login`."
    with hub.explained(f"{spec.label} can't be loaded", remedy):
        splits = datasets.load_dataset(spec.name, spec.subset, revision=source.content)
    split = spec.split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise WinnowError(f"{spec.label} has no split '{split}'. Name one in round brackets: {', '.join(splits)}.")
    write_record(job.output, {"files": [file["filename"] for file in splits[split].cache_files]})
