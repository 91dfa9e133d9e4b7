"""Write a plan's checkpoint, a tensor at a time. The model is never loaded."""

import json
import shutil
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from winnow.data.chat.template_files import write_template
from winnow.errors import WinnowError
from winnow.model.architecture.config import Config, with_count, without_mtp
from winnow.model.checkpoint.companions import SETTINGS_FILES, licence_files
from winnow.model.checkpoint.expert_entries import Survivors, changed_settings_files, with_survivors
from winnow.model.checkpoint.headers import CONFIG, companion_files, tensor_names, unneeded_files
from winnow.model.checkpoint.inspection import default_mtp_key
from winnow.model.checkpoint.unwritten import UnwrittenWeights
from winnow.model.checkpoint.weights import Weights
from winnow.model.tensors.files import shards_size, write_shards
from winnow.prune.checkpoint.apply import PlannedExperts
from winnow.prune.checkpoint.plan import Plan
from winnow.prune.checkpoint.refit_files import link_refit_shards, refitted_tensors
from winnow.prune.checkpoint.tensors import lay_out
from winnow.store.checksums import RECORD
from winnow.store.files import check_free_space, copy_files, whole_file, whole_folder, write_record


def write_checkpoint(
    experts: PlannedExperts,
    folder: Path,
    record: dict[str, Any],
    kept_draft: Path | None = None,
    chat_template: str | None = None,
    finish: Callable[[Path], None] | None = None,
) -> None:
    """Write the checkpoint, with `record` and the plan in winnow.json. The folder is named only once verified.

    `finish` may add to the draft before that, as a model card.
    """
    source, shards = experts.source, lay_out(experts, refitted_tensors(experts))
    with whole_folder(folder, kept_draft) as draft:
        for path in draft.glob("*.safetensors"):  # an earlier attempt's refit may have divided the tensors otherwise
            if tensor_names(path) != shards.get(path.name, {}).keys():
                path.unlink()
        unlinked = link_refit_shards(experts, shards, draft)
        unwritten = {name: tensors for name, tensors in shards.items() if not (draft / name).exists()}
        companions = sum((source.folder / name).stat().st_size for name in _companions(source))
        check_free_space(folder, shards_size(unwritten) + companions)
        for path in unlinked:
            with whole_file(draft / path.name) as partial:
                shutil.copyfile(path, partial)
        _write_companions(experts, draft, chat_template)
        write_shards(draft, shards, "write")
        _describe(Weights(draft, source.trusts_code), experts, record)
        if finish:
            finish(draft)


def open_unwritten(
    experts: PlannedExperts, folder: Path, record: dict[str, Any], chat_template: str | None = None
) -> Weights:
    """Return the weights that `write_checkpoint` would write. The folder gets all its other files."""
    folder.mkdir(parents=True)
    _write_companions(experts, folder, chat_template)
    weights = UnwrittenWeights(folder, lay_out(experts, refitted_tensors(experts)), experts.source.trusts_code)
    _describe(weights, experts, record)
    return weights


def write_description(folder: Path, original: Path, record: dict[str, Any]) -> None:
    """Write the licence and winnow.json."""
    copy_files(original, licence_files(original, companion_files(original)), folder)
    write_record(folder / RECORD, record | {"left_out": unneeded_files(original)})


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("winnow-moe", "torch", "transformers", "safetensors", "tokenizers")}


def _smaller_config(source: Weights, plan: Plan) -> Config:
    config = with_count(source.config, source.architecture.count_keys, plan.experts)
    if plan.mtp == "drop":
        config = without_mtp(config, default_mtp_key(source.map))
    return with_survivors(config, source.map, _survivors(plan))


def _survivors(plan: Plan) -> Survivors:
    return {layer: layer_plan.keep for layer, layer_plan in (plan.layers | plan.mtp_layers).items()}


def _companions(source: Weights) -> list[str]:
    settings = [name for name in SETTINGS_FILES if (source.folder / name).is_file()]  # the format stays
    return companion_files(source.folder) + settings


def _write_companions(experts: PlannedExperts, folder: Path, chat_template: str | None) -> None:
    source, plan = experts.source, experts.plan
    copy_files(source.folder, _companions(source), folder)
    for name, text in changed_settings_files(source.folder, source.map, _survivors(plan)).items():
        (folder / name).write_text(text, encoding="utf-8")
    write_template(folder, chat_template)
    config = json.dumps(_smaller_config(source, plan), indent=2, ensure_ascii=False)
    (folder / CONFIG).write_text(config + "\n", encoding="utf-8")


def _describe(smaller: Weights, experts: PlannedExperts, record: dict[str, Any]) -> None:
    """Check the smaller model's tensors against its config's class and its plan, and write its description."""
    layout, plan = smaller.layout, experts.plan
    planned = (plan.experts, sorted(plan.layers), sorted(plan.mtp_layers))
    if (layout.experts, layout.moe_layers, layout.mtp_layers) != planned:
        raise WinnowError(f"{smaller.folder} does not have the layers and experts of its plan. Please report this.")
    record = {**record, "parameters": layout.parameters, "size_bytes": layout.size_bytes, "plan": plan.as_json()}
    write_description(smaller.folder, experts.source.folder, record)
