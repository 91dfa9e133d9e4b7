"""Refuse a model that comes with an adapter, such as a LoRA, since Winnow reads only the base weights."""

from pathlib import Path

from winnow.errors import WinnowError

ADAPTER_CONFIG = "adapter_config.json"
MERGE_REMEDY = (
    "Merge it first, with PEFT's `AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload()`, save that "
    "model and its tokenizer in a new folder, and give that folder"
)

_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")


def adapter_files(folder: Path) -> list[str]:
    return [name for name in _FILES if (folder / name).is_file()]


def refuse_adapter(folder: Path, setting: str) -> None:
    """Raise if the folder holds an adapter, beside weights or alone. `setting` is such as model=NAME."""
    if found := adapter_files(folder):
        raise WinnowError(
            f"{setting} holds a LoRA or other adapter ({', '.join(found)}), which Winnow does not apply. "
            f"{MERGE_REMEDY}. If the weights already include it, give a folder without the adapter's files."
        )
