"""Find the stored calibration samples that hold tasks which this run scores, and give them new keys."""

from winnow.progress import tell
from winnow.run.jobs.runner import make_in_process
from winnow.stages.pipeline.artifact import Artifact
from winnow.stages.pipeline.graph import Pipeline
from winnow.stages.sample import SampleCalibration
from winnow.store.files import read_tensor_record


def replace_samples_with_tasks(pipeline: Pipeline) -> bool:
    """Check each sample, and return whether any got a new key. The pipeline must then be built again."""
    is_changed = False
    for sample in SampleCalibration.wanted(pipeline):
        if reason := _fault(sample):
            tell(
                f"Notice: {sample.title}: {reason}. So it is sampled again, and what was made from {sample.path} is "
                "made again. The earlier results stay until `winnow gc` removes them."
            )
            sample.kept_out().replace(sample.key)
            is_changed = True
        else:
            known = sample.kept_out().task_sets(sample.key) if sample.exists() else set()
            sample.kept_out().record(sample.key, known | sample.scored_tasks.identities)
    return is_changed


def unchecked_notices(pipeline: Pipeline) -> list[str]:
    """Return what `replace_samples_with_tasks` would do, without reading anything."""
    return [
        f"A run first looks in {sample.path} for tasks of {', '.join(sample.scored_tasks.names)}. If it holds any, "
        "the run also redoes what was made from it, which this dry run does not show."
        for sample in SampleCalibration.wanted(pipeline)
        if sample.exists() and sample.scored_tasks.identities - sample.kept_out().task_sets(sample.key)
    ]


def has_results(sample: Artifact) -> bool:
    """Return whether the token file is stored, or anything that was made from it."""
    dependents = {sample}
    for artifact in sample.pipeline.artifacts:  # each comes after its inputs
        if any(item in dependents for items in artifact.inputs().values() for item in items):
            dependents.add(artifact)
    return any(artifact.is_result and artifact.exists() for artifact in dependents)


def _fault(sample: SampleCalibration) -> str | None:
    """Return why this run can't use what is stored under the sample's key, if it can't."""
    scored, known = sample.scored_tasks, sample.kept_out().task_sets(sample.key)
    if not sample.exists():
        is_same_draw = scored.identities == known
        return None if is_same_draw or not has_results(sample) else "its token file is gone, and other tasks are scored"
    if sample.settings.decontaminate == []:
        lacks_rows = known and "overlaps a benchmark" in read_tensor_record(sample.path)["skipped"]
        return "rows with a benchmark's tasks were left out, and decontaminate=[] keeps them" if lacks_rows else None
    if scored.identities <= known or not _holds_tasks(sample):
        return None
    return f"its calibration holds tasks of {' or '.join(scored.names)}, which this run scores"


def _holds_tasks(sample: SampleCalibration) -> bool:
    from winnow.data.render import load_tokenizer
    from winnow.data.tokens import Tokens

    make_in_process([*sample.inputs()["tokenizer"], *sample.scored_tasks.fetches()])
    model, overlap = sample.run.model, sample.scored_tasks.overlap()
    tokenizer = load_tokenizer(model.folder(), model.trust_remote_code, model.chat_template)
    texts = (tokenizer.decode(ids, skip_special_tokens=True) for ids in Tokens.load(sample.path).input_ids)
    return any(map(overlap.found_in, texts))
