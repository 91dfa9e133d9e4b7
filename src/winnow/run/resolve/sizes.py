"""Predict the size of a model's weights in each format, from its headers alone.

That takes transformers' classes, so another process does it, once for each format.
"""

import json
from importlib.metadata import version
from pathlib import Path

from winnow.errors import naming_model
from winnow.model import hub
from winnow.model.architecture.feasibility import workable_counts
from winnow.model.resolved import Original
from winnow.quantise.containers.base import FormatSizes, Sizing
from winnow.quantise.formats import FORMATS, GGUF
from winnow.run.config.settings import Settings
from winnow.run.resolve.layouts import answer_request, in_torch_process
from winnow.store.files import fingerprint
from winnow.store.pins import Pins

_VERSION = 5  # raise it when the same model would get other sizes


def predict_sizes(model: Original, names: list[str], settings: Settings, pins: Pins) -> dict[str, FormatSizes]:
    counts, keeps_mtp = [*workable_counts(model.layout), model.layout.experts], settings.mtp != "drop"
    rounding = {"quantiser": settings.quantiser, "tensor_types": list(settings.tensor_types.items())}
    given = {"model": model, "counts": counts, "keeps_mtp": keeps_mtp, "gguf_converter": settings.gguf_converter}
    sizing = Sizing.model_validate(given | rounding)
    key = fingerprint((model.identity, model.companions, keeps_mtp, rounding, version("transformers"), _VERSION))
    found, missing = dict[str, FormatSizes](), []
    for format in (FORMATS[name] for name in names):
        if not format.container.quantises:  # the layout says it all
            found |= format.container.predict([format], sizing)
        elif pinned := pins.get(f"sizes {format.name} {key}"):
            found[format.name] = FormatSizes(**pinned)
        else:
            format.container.check_tools(settings.gguf_converter)  # here, or it would pass for the model's fault
            missing.append(format.name)
    if missing:
        answer = in_torch_process(_predict, [model.name, sizing.model_dump_json(), missing])
        for name, sizes in json.loads(answer).items():
            found[name] = FormatSizes(**sizes)
            if not (found[name].fault or found[name].projector_fault):  # a later converter may know the model
                pins.set(f"sizes {name} {key}", sizes)
    return {name: found[name] for name in names}


def _predict(model_name: str, request: str, names: list[str]) -> str:
    sizing, formats = Sizing.model_validate_json(request), [FORMATS[name] for name in names]
    model, stored, found = sizing.model, sizing.stored, dict[str, FormatSizes]()
    for container in dict.fromkeys(format.container for format in formats):
        if container is GGUF:  # this check starts a server, which lies above the containers
            from winnow.evaluate.servers.gguf_check import check_without_weights

            if model.commit:
                hub.fetch_companions(model.name, model.commit)
            with naming_model(model_name):
                check_without_weights(
                    stored,
                    model.folder(),
                    Path(model_name).name,
                    sizing.gguf_converter,
                    sizing.keeps_mtp,
                    model.chat_template,
                )
        found |= container.predict([format for format in formats if format.container is container], sizing)
    return json.dumps({name: sizes.model_dump() for name, sizes in found.items()})


if __name__ == "__main__":
    answer_request(_predict)
