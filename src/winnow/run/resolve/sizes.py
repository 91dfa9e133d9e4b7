"""Predict the size of a model's weights in each format, from its headers alone.

That takes transformers' classes, so another process does it, once for each format.
"""

import json
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from winnow.errors import WinnowError, naming_model
from winnow.model import hub
from winnow.model.architecture.feasibility import workable_counts
from winnow.model.resolved import Original
from winnow.quantise.llama_cpp.catalog import TYPES
from winnow.quantise.llama_cpp.tools import find_converter, find_program
from winnow.run.config.settings import Settings
from winnow.run.config.values import SOURCE_FORMAT
from winnow.run.resolve.layouts import answer_request, in_torch_process, tensor_map
from winnow.store.files import fingerprint
from winnow.store.pins import Pins

if TYPE_CHECKING:
    from winnow.model.checkpoint.tensor_map import TensorMap

_VERSION = 2  # raise it when the same model would get other sizes


class FormatSizes(BaseModel):
    """What a format gives for one model, or why the model can't take it."""

    size_bytes: dict[int, int] = {}  # by the experts in each layer
    runtimes: list[str] = []
    fault: str | None = None


def predict_sizes(model: Original, formats: list[str], settings: Settings, pins: Pins) -> dict[str, FormatSizes]:
    layout, keeps_mtp = model.layout, settings.mtp != "drop"
    counts = [*workable_counts(layout), layout.experts]
    facts = (model.identity, keeps_mtp, version("transformers"), _VERSION)
    keys = {name: f"sizes {name} {fingerprint(facts)}" for name in formats if name != SOURCE_FORMAT}
    found = {name: pins.get(key) for name, key in keys.items()}
    if missing := [name for name, sizes in found.items() if not sizes]:
        if not set(missing).isdisjoint(TYPES):  # here, so that a missing tool is not taken for the model's fault
            find_program("llama-quantize")
            find_program("llama-server")
            find_converter(settings.gguf_converter)
        request = [
            model.name,
            model.commit,
            model.trust_remote_code,
            missing,
            counts,
            keeps_mtp,
            settings.gguf_converter,
            model.chat_template,
        ]
        found |= json.loads(in_torch_process(_predict, request))
        for name in missing:
            if not found[name].get("fault"):  # a later converter may know the model
                pins.set(keys[name], found[name])
    removed = {count: layout.size_bytes - (layout.experts - count) * layout.expert_bytes for count in counts}
    found[SOURCE_FORMAT] = {"size_bytes": removed, "runtimes": ["vllm"] * layout.in_vllm + ["transformers"]}
    predicted = {name: FormatSizes(**found[name]) for name in formats}
    template_bytes = len((model.chat_template or "").encode())  # a GGUF file holds it
    for sizes in (predicted[name] for name in formats if name in TYPES):
        sizes.size_bytes = {count: size + template_bytes for count, size in sizes.size_bytes.items()}
    return predicted


def _predict(
    name: str,
    commit: str | None,
    trust_remote_code: bool,
    formats: list[str],
    counts: list[int],
    keeps_mtp: bool,
    gguf_converter: str | None,
    chat_template: str | None,
) -> str:
    stored = tensor_map(name, commit, trust_remote_code)
    found = {item: _compressed_sizes(name, stored, item, counts, keeps_mtp) for item in formats if item not in TYPES}
    if types := [item for item in formats if item in TYPES]:
        from winnow.evaluate.inference.gguf_check import check_without_weights
        from winnow.quantise.llama_cpp.sizes import predicted_sizes

        if commit:
            hub.fetch_companions(name, commit)
        folder = hub.model_folder(name, commit) if commit else Path(name).expanduser()
        with naming_model(name):
            check_without_weights(stored, folder, Path(name).name, gguf_converter, keeps_mtp, chat_template)
            smaller = predicted_sizes(stored, counts, types, gguf_converter, folder, keeps_mtp)
            whole = smaller if keeps_mtp else predicted_sizes(stored, counts[-1:], types, gguf_converter, folder)
        found |= {item: {"size_bytes": smaller[item] | whole[item], "runtimes": ["llama.cpp"]} for item in types}
    return json.dumps(found)


def _compressed_sizes(
    name: str, stored: "TensorMap", format: str, counts: list[int], keeps_mtp: bool
) -> dict[str, Any]:
    from winnow.quantise.size import predicted_bytes
    from winnow.quantise.targets import Targets

    try:
        with naming_model(name):
            sizes = {
                count: predicted_bytes(stored, count, format, keeps_mtp or count == counts[-1]) for count in counts
            }
            return {"size_bytes": sizes, "runtimes": Targets(stored, format).runtimes}
    except WinnowError as error:
        return {"fault": str(error)}


if __name__ == "__main__":
    answer_request(_predict)
