"""Find what 0.6.0 stored for the stages whose keys left out every setting at its default, and keep its name."""

from winnow.errors import WinnowError
from winnow.model.architecture import vllm
from winnow.progress import tell
from winnow.quantise.llama_cpp.tools import find_program
from winnow.run.config.settings import Settings
from winnow.run.pipeline import Pipeline
from winnow.stages.base.stage import Artifact, new_key
from winnow.stages.generate_rows import GenerateRows
from winnow.stages.gguf import ConvertGguf, Importance, QuantiseGguf
from winnow.stages.quantise import Quantise
from winnow.store.checksums import checksum_path

_DEFAULTS = {
    **{"dtype": "auto", "batch_size": 1, "seq_len": 2048, "packing": True, "seed": 42, "probe_tokens": 4096},
    **{"columns": {}, "text_rows": "line", "source_weights": {}, "refit_tokens": 262144},
}
_SETTINGS: dict[type[Artifact], set[str]] = {  # each comes after its inputs
    GenerateRows: {"seq_len", "packing", "seed", "dtype"},
    ConvertGguf: set(),
    Importance: {"dtype", "seq_len", "source_weights"},
    Quantise: set(_DEFAULTS),
    QuantiseGguf: set(_DEFAULTS) - {"refit_tokens"},
}


def with_stored_keys(pipeline: Pipeline) -> Pipeline:
    """Return the pipeline with 0.6.0's key for each artifact that it stored, and that is still right."""
    for kind in _SETTINGS:
        if [job for job in pipeline.jobs(kind.name) if _adopts(job, pipeline.settings)]:
            pipeline = pipeline.rebuilt()  # the keys downstream have changed too
    return pipeline


def _adopts(artifact: Artifact, settings: Settings) -> bool:
    if not artifact.is_result or artifact.exists():
        return False
    host, former = artifact.host, _former_key(artifact, settings)
    stored = artifact.location.with_name(artifact.location.name.replace(artifact.key, former))
    # A deleted checkpoint has left its checksums, and may have scores.
    if former == artifact.key or not (stored.exists() or checksum_path(host.results, stored).exists()):
        return False
    if isinstance(artifact, Quantise) and not _is_written_alike(artifact):
        return False
    if isinstance(artifact, QuantiseGguf):  # 0.6.0 checked none
        for path in stored.glob("*.gguf"):
            find_program("llama-server")
            try:
                artifact.checker().check(path)
            except WinnowError as fault:  # it is not remembered, since the fault may be the host's
                tell(f"Notice: {path} fails a check that its release lacked, so it is made again: {fault}")
                return False
    host.renames.rename(artifact.key, former)
    return True


def _former_key(artifact: Artifact, settings: Settings) -> str:
    if type(artifact) not in _SETTINGS:
        return artifact.key
    values = ((name, getattr(settings, name)) for name in _SETTINGS[type(artifact)])
    parts = {name: value for name, value in values if value != _DEFAULTS[name]}
    inputs = Artifact.inputs(artifact)  # by its fields, since 0.6.0 wrote every checkpoint that it quantised
    parts |= {f"<{name}": [_former_key(item, settings) for item in items] for name, items in inputs.items()}
    if isinstance(artifact, GenerateRows):
        instance = [artifact.requests, artifact.sequences, artifact.is_heldout]
        return new_key(artifact.label, artifact.name, 1, instance, parts | {"model": artifact.weights.model.identity})
    parts |= {"calibration version": 2} if isinstance(artifact, Quantise) and artifact.tokens else {}
    return new_key(artifact.label, artifact.name, 1, [vars(artifact)["variant"].identity], parts)


def _is_written_alike(stage: Quantise) -> bool:
    """Return whether 0.6.0's checkpoint is free of the faults that CHANGELOG.md lists for 0.7.0."""
    layout, format = stage.layout, stage.variant.stored_as
    split, whole = (format.split(layout.split, gpus) for gpus in (stage.gpus, 1))
    return not (
        format.has_global_scale
        or split.group_size != whole.group_size
        or any(split.quantises(width) != whole.quantises(width) for width in split.dense_widths)
        or layout.quantisation
        or layout.has_towers
        or vllm.family(layout.model_type) in (*vllm.FUSES_PLAIN, *vllm.SINGLE_EXPERTS)
    )
