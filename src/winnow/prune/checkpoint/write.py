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
from winnow.model.architecture.layout import Layout
from winnow.model.checkpoint.companions import SETTINGS_FILES, licence_files
from winnow.model.checkpoint.expert_entries import Survivors, changed_settings_files, with_survivors
from winnow.model.checkpoint.headers import CONFIG, companion_files, tensor_names, unneeded_files
from winnow.model.checkpoint.inspection import default_mtp_key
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
    source, plan = experts.source, experts.plan
    shards, companions = lay_out(experts, refitted_tensors(experts)), companion_files(source.folder)
    companions += [name for name in SETTINGS_FILES if (source.folder / name).is_file()]  # the format stays
    with whole_folder(folder, kept_draft) as draft:
        for path in draft.glob("*.safetensors"):  # an earlier attempt's refit may have divided the tensors otherwise
            if tensor_names(path) != shards.get(path.name, {}).keys():
                path.unlink()
        unlinked = link_refit_shards(experts, shards, draft)
        unwritten = {name: tensors for name, tensors in shards.items() if not (draft / name).exists()}
        check_free_space(folder, shards_size(unwritten) + sum((source.folder / n).stat().st_size for n in companions))
        for path in unlinked:
            with whole_file(draft / path.name) as partial:
                shutil.copyfile(path, partial)
        copy_files(source.folder, companions, draft)
        for name, text in changed_settings_files(source.folder, source.map, _survivors(plan)).items():
            (draft / name).write_text(text, encoding="utf-8")
        write_template(draft, chat_template)
        config = json.dumps(_smaller_config(source, plan), indent=2, ensure_ascii=False)
        (draft / CONFIG).write_text(config + "\n", encoding="utf-8")
        write_shards(draft, shards, "write")
        layout = _verified(draft, source, plan)
        record = {**record, "parameters": layout.parameters, "size_bytes": layout.size_bytes, "plan": plan.as_json()}
        write_description(draft, source.folder, record)
        if finish:
            finish(draft)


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


def _verified(folder: Path, source: Weights, plan: Plan) -> Layout:
    """Return the written checkpoint's layout, having checked its index and tensors against its config's class."""
    layout = Weights(folder, source.architecture.code_folder is not None).layout
    planned = (plan.experts, sorted(plan.layers), sorted(plan.mtp_layers))
    if (layout.experts, layout.moe_layers, layout.mtp_layers) != planned:
        raise WinnowError(f"{folder} does not have the layers and experts of its plan. Please report this.")
    return layout
