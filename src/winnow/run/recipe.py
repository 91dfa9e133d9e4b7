"""Say in `winnow.json` what a checkpoint was made from."""

from collections.abc import Sequence
from typing import Any

from winnow.data.files.paths import data_format
from winnow.model.resolved import Model
from winnow.report.public_names import public_names
from winnow.run.config.settings import Settings
from winnow.stages.sample import SampleCalibration

_CALIBRATION_SETTINGS = ("dtype", "batch_size", "seq_len", "packing", "seed", "probe_tokens")
_VERSION_NAMES = {"local": "sha256", "hub": "revision", "stdlib": "python", "general": "rows", "generated": "requests"}


def recipe(settings: Settings, model: Model, samples: Sequence[SampleCalibration]) -> dict[str, Any]:
    """Return the model, the data, and the settings that decided the tokens and their statistics, and no others."""
    sources = [sample.source for sample in samples]
    used: dict[str, Any] = {"model": model.name}
    used |= {"revision": model.commit} if model.commit else {}
    used |= {"chat_template": model.chat_template_name} if model.chat_template_name else {}
    if sources:
        has_text = any(data_format(file) == "text" for source in sources for file in source.files)
        limits = [source.max_download_gb for source in sources if source.kind == "hub"]
        used["dataset"] = ",".join(str(source.spec) for source in sources if not source.is_added)
        used["decontaminate"] = sorted({name for source in sources for name in source.decontaminate})
        used |= {"columns": settings.columns} if settings.columns else {}
        used |= {"text_rows": settings.text_rows} if has_text else {}
        used |= {"max_download_gb": max(limits)} if limits else {}
        used |= {name: getattr(settings, name) for name in _CALIBRATION_SETTINGS}
    names = public_names({source.spec.label: source.kind == "local" for source in sources})
    return {
        "settings": used,
        "data": [
            {"source": names[source.spec.label], _VERSION_NAMES[source.kind]: source.sha256 or source.content}
            for source in sources
        ],
        "token_files": [sample.path.relative_to(sample.host.results).as_posix() for sample in samples],
    }
