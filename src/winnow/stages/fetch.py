"""fetch: the models and the rows, on the submitting host."""

from winnow import hub
from winnow.pipeline.job import Job
from winnow.storage import write_lines, write_record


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
    """Into the results folder, so that sampling needs neither the network nor `datasets`."""
    from winnow.data.hub_rows import HubSplit, pooled_lines  # slow to import, and the model's jobs don't need it

    artifacts, settings = job.artifacts, job.artifacts.settings
    source = next(own for own in artifacts.sampled.values() if artifacts.rows_key(own) == job.key)
    spec, sequences = source.spec, source.spec.count * settings.batch_size
    with hub.explaining_dataset(spec):
        split = HubSplit.find(spec, source.content)
        most_bytes = settings.max_download_gb * 1e9
        pool = split.pool(settings.seed, most_bytes) if split.is_larger_than(most_bytes) else {}
        if not (path := artifacts.fetched_lines(source, is_whole=not pool)).exists():
            write_lines(path, pooled_lines(pool, sequences, settings.seq_len) if pool else split.all_lines())
            job.record_checksums(path)
    write_record(job.output, {"is_whole": not pool, "shards": len(split.files), "pooled_shards": len(pool)})


def fetch_compared(job: Job) -> None:
    from winnow.stages.machine import stored_for  # torch is slow to import

    subject = job.artifacts.compared(job.key)
    if commit := subject.model.commit:
        hub.fetch_companions(subject.model.name, commit)
        hub.fetch_weights(subject.model.name, commit)
    stored = stored_for(job, job.folder(subject))
    sizes = {"parameters": stored.parameters, "size_bytes": stored.size_bytes}
    write_record(job.output, {"model": subject.model.name, "commit": commit, **sizes})
