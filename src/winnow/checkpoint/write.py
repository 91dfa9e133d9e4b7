"""Write a plan's checkpoint, one shard in memory at a time. The model is never built."""

import errno
import json
import shutil
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from winnow.checkpoint.apply import PlannedExperts
from winnow.checkpoint.card import model_card
from winnow.checkpoint.plan import Plan
from winnow.checkpoint.verify import verify_checkpoint
from winnow.errors import WinnowError
from winnow.models.families import Role
from winnow.models.headers import CONFIG, INDEX, SINGLE_FILE, companion_files
from winnow.models.layout import layer_of
from winnow.models.weights import Weights
from winnow.progress import progress
from winnow.storage import whole_folder, write_record
from winnow.tensor_files import save_safetensors

RECORD = "winnow.json"

# By shard, then by tensor name: how to make that tensor.
Shards = dict[str, dict[str, Callable[[], Tensor]]]


def write_checkpoint(experts: PlannedExperts, folder: Path, record: dict[str, Any]) -> None:
    """`record` goes into winnow.json beside the plan. The folder gets its name only once it is verified."""
    source, plan = experts.source, experts.plan
    try:
        with whole_folder(folder) as draft:
            for name in companion_files(source.folder):
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source.folder / name, draft / name)
            _write_json(draft / CONFIG, _smaller_config(source, plan))
            _write_shards(source, _lay_out(experts), draft)
            layout = verify_checkpoint(draft, source, plan)
            sizes = {"parameters": layout.parameters, "size_bytes": layout.size_bytes}
            record = {**record, **sizes, "plan": plan.as_json()}
            (draft / "README.md").write_text(model_card(source, record), encoding="utf-8")
            write_record(draft / RECORD, record)
    except (OSError, SafetensorError) as error:
        full = getattr(error, "errno", None) == errno.ENOSPC or "No space left" in str(error)
        remedy = "Free some disk space" if full else "Check the folder's permissions"
        raise WinnowError(f"{folder} can't be written ({error}). {remedy}, or set `results`.") from error


def _smaller_config(source: Weights, plan: Plan) -> dict[str, Any]:
    family = source.layout.family
    changes = dict.fromkeys(family.count_keys, plan.experts)
    config = {key: changes.get(key, value) for key, value in source.config.items()}
    if plan.mtp == "drop" and family.mtp_keys:
        # Left out, the field would default to one layer.
        config |= dict.fromkeys([key for key in family.mtp_keys if key in config] or family.mtp_keys[:1], 0)
    return config


def _lay_out(experts: PlannedExperts) -> Shards:
    """Every tensor stays in the shard that it came from."""
    source, plan, shards = experts.source, experts.plan, Shards()
    layout, computed = source.layout, lru_cache(1)(experts.layer)

    def add(name: str, origin: str, make: Callable[[], Tensor]) -> None:
        shards.setdefault(source.headers[origin].shard, {})[name] = make

    def copy(name: str) -> Tensor:
        return source.read([name])[name]

    def fused(layer: int, role: Role) -> Tensor:
        return computed(layer)[role]

    def separate(layer: int, role: Role, expert: int, part: int) -> Tensor:
        return fused(layer, role)[expert].chunk(len(layout.stored_names[role]))[part].clone()

    def sliced(name: str, keep: list[int]) -> Tensor:
        return copy(name)[keep]

    planned = plan.layers | plan.mtp_layers
    cut = {name for layer in planned for name in layout.all_names(layer)}
    for name in source.headers:
        is_mtp = (layer_of(name) or 0) >= source.config["num_hidden_layers"]
        if name not in cut and not (is_mtp and plan.mtp == "drop"):
            add(name, name, partial(copy, name))
    for layer, layer_plan in planned.items():
        changed = experts.changes_values(layer)
        for role in layout.stored_names:
            if layout.is_fused(role):
                (name,) = layout.names(layer, role)
                add(name, name, partial(fused, layer, role) if changed else partial(sliced, name, layer_plan.keep))
                continue
            for new, old in enumerate(layer_plan.keep):
                names = zip(layout.names(layer, role, new), layout.names(layer, role, old), strict=True)
                for part, (name, origin) in enumerate(names):
                    add(name, origin, partial(separate, layer, role, new, part) if changed else partial(copy, origin))
    return shards


def _write_shards(source: Weights, shards: Shards, folder: Path) -> None:
    totals = {"total_size": 0, "total_parameters": 0}
    with progress("write", len(shards)) as bar:
        for shard, makers in sorted(shards.items()):
            with safe_open(source.folder / shard, "pt") as file:
                metadata = {"format": (file.metadata() or {}).get("format", "pt")}
            tensors = {name: make() for name, make in makers.items()}
            save_safetensors(folder / shard, tensors, metadata)
            totals["total_size"] += sum(tensor.nbytes for tensor in tensors.values())
            totals["total_parameters"] += sum(tensor.numel() for tensor in tensors.values())
            del tensors
            bar.update()
    if list(shards) != [SINGLE_FILE]:
        weight_map = dict(sorted((name, shard) for shard, makers in shards.items() for name in makers))
        _write_json(folder / INDEX, {"metadata": totals, "weight_map": weight_map})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
