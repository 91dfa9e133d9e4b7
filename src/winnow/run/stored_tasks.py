"""Find the stored calibration samples that hold tasks which this run scores, and give them new keys."""

from winnow.progress import tell
from winnow.run.jobs.runner import make_in_process
from winnow.run.pipeline import Pipeline
from winnow.stages.base.stage import Artifact
from winnow.stages.sample import SampleCalibration
from winnow.store.files import read_tensor_record
from winnow.store.renames import successor


def replace_samples_with_tasks(pipeline: Pipeline) -> bool:
    """Check each sample, and return whether any got a new key. The pipeline must then be built again."""
    is_changed, renames = False, pipeline.host.renames
    for sample in pipeline.samples:
        if reason := _fault(pipeline, sample):
            tell(
                f"Notice: {sample.title}: {reason}. So it is sampled again, and what was made from {sample.path} is "
                "made again. The earlier results stay until `winnow gc` removes them."
            )
            renames.rename(sample.key, successor(sample.key, sample.mode), sample.mode)
            is_changed = True
            continue
        now = sample.scored_tasks.identities | (_kept_out(sample) if sample.exists() else set())
        if now != _kept_out(sample):
            renames.set(f"kept out {sample.key}", sorted(now))
    return is_changed


def unchecked_notices(pipeline: Pipeline) -> list[str]:
    """Return what `replace_samples_with_tasks` would do, without reading anything."""
    return [
        f"A run first looks in {sample.path} for tasks of {', '.join(sample.scored_tasks.names)}. If it holds any, "
        "the run also redoes what was made from it, which this dry run does not show."
        for sample in pipeline.samples
        if sample.exists() and sample.scored_tasks.identities - _kept_out(sample)
    ]


def has_results(pipeline: Pipeline, sample: Artifact) -> bool:
    """Return whether the token file is stored, or anything that was made from it."""
    dependents = {sample}
    for artifact in pipeline.artifacts:  # each comes after its inputs
        if any(item in dependents for items in artifact.inputs().values() for item in items):
            dependents.add(artifact)
    return any(artifact.is_result and artifact.exists() for artifact in dependents)


def _kept_out(sample: SampleCalibration) -> set[str]:
    """Return the sets of tasks that the sample is known to be without."""
    return set(sample.host.renames.get(f"kept out {sample.key}") or ())


def _fault(pipeline: Pipeline, sample: SampleCalibration) -> str | None:
    """Return why this run can't use what is stored under the sample's key, if it can't."""
    scored, known = sample.scored_tasks, _kept_out(sample)
    if not sample.exists():
        is_usable = scored.identities == known or not has_results(pipeline, sample)
        return None if is_usable else "its token file is gone, and other tasks are scored"
    if sample.lets_tasks_in:
        lacks_rows = known and "overlaps a benchmark" in read_tensor_record(sample.path)["skipped"]
        return "rows with a benchmark's tasks were left out, and decontaminate=[] keeps them" if lacks_rows else None
    if scored.identities <= known or not _holds_tasks(pipeline, sample):
        return None
    return f"its calibration holds tasks of {' or '.join(scored.names)}, which this run scores"


def _holds_tasks(pipeline: Pipeline, sample: SampleCalibration) -> bool:
    from winnow.data.chat.render import load_tokenizer
    from winnow.data.tokens import Tokens

    make_in_process(pipeline.run, [sample.tokenizer, *sample.waits_for["tasks"]])
    model, overlap = sample.tokenizer.model, sample.scored_tasks.overlap()
    tokenizer = load_tokenizer(model.folder(), model.trust_remote_code, model.chat_template)
    texts = (tokenizer.decode(ids, skip_special_tokens=True) for ids in Tokens.load(sample.path).input_ids)
    return any(map(overlap.found_in, texts))
