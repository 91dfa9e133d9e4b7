"""Decide which chat template a model gets, and put what Winnow changes of its prompts into its digests."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from winnow.data.chat.template_files import TEMPLATE_PATTERNS, has_template, overlooked_template, read_template
from winnow.errors import WinnowError
from winnow.model import hub
from winnow.model.checkpoint.headers import read_json
from winnow.model.resolved import Model
from winnow.store.files import fingerprint
from winnow.store.pins import Pins

AnyModel = TypeVar("AnyModel", bound=Model)

_IS_BASE = "has no chat template, so it is treated as a base model"
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_ENCODERS = "encoding/encoding*.py"  # DeepSeek's chat models build their prompts with such a script


class TemplateChoice(NamedTuple):
    """The fields of `Model` that describe its template."""

    chat_template: str | None = None
    chat_template_name: str | None = None
    lacks_template: bool = False
    appends_tokens: bool = False  # to every text, which Winnow leaves out of prompts

    def applied_to(self, model: AnyModel) -> AnyModel:
        changes: dict[str, Any] = self._asdict()
        if changes.pop("appends_tokens"):
            changes["generation"] = fingerprint(model.generation, "appends no tokens")
        if self.chat_template is not None:
            changes |= {
                key: fingerprint(getattr(model, key), self.chat_template) for key in ("tokenizer", "companions")
            }
        return model.model_copy(update=changes)


def choose_template(setting: str | None, name: str, commit: str | None, pins: Pins) -> TemplateChoice:
    """Return the original's template. `setting` is the value of `chat_template`."""
    return _chosen(setting, name, commit, pins)._replace(appends_tokens=_appends_tokens(name, commit, pins))


def _chosen(setting: str | None, name: str, commit: str | None, pins: Pins) -> TemplateChoice:
    if setting and setting.strip().lower() == "none":
        return TemplateChoice("", "none")
    if setting:
        try:
            return TemplateChoice(read_template(Path(setting).expanduser()), Path(setting).name)
        except WinnowError as error:
            raise WinnowError(f"chat_template={setting}: {error}") from error
    choice, encoder = _shipped(name, commit, pins)
    if choice.lacks_template and encoder and "base" not in Path(name).name.lower():
        raise WinnowError(
            f"model={name} has no chat template, and builds its prompts with {encoder}, which Winnow does not run. "
            "Set chat_template to a Jinja file with its format, or to `none` to treat it as a base model."
        )
    return choice


def shipped_template(name: str, commit: str | None, pins: Pins) -> TemplateChoice:
    """Return the template that comes with a model."""
    return _shipped(name, commit, pins)[0]._replace(appends_tokens=_appends_tokens(name, commit, pins))


def template_notices(original: Model, compared: list[Model]) -> list[str]:
    """Return a notice for each model without a template, since nothing tells a chat model from a base model."""
    notices = [
        f"compare={model.name} {_IS_BASE}: it continues each task." for model in compared if model.lacks_template
    ]
    return [base_model_notice(original.name), *notices] if original.lacks_template else notices


def base_model_notice(name: str) -> str:
    return (
        f"model={name} {_IS_BASE}: conversations go in as plain text, and it continues each task. If it is a chat "
        "model, set chat_template to a file with its template. chat_template=none confirms a base model."
    )


def _shipped(name: str, commit: str | None, pins: Pins) -> tuple[TemplateChoice, str | None]:
    """Return the template in the model's files, and the name of any script that stands in for one."""
    found = from_files("chat template", [*TEMPLATE_PATTERNS, _ENCODERS], _look, name, commit, pins)
    return TemplateChoice(found["overlooked"], None, not found["has_template"]), found["encoder"]


def _look(folder: Path) -> dict[str, Any]:
    encoder = next((path.relative_to(folder).as_posix() for path in sorted(folder.glob(_ENCODERS))), None)
    return {"has_template": has_template(folder), "overlooked": overlooked_template(folder), "encoder": encoder}


def _appends_tokens(name: str, commit: str | None, pins: Pins) -> bool:
    """Return whether the tokenizer's files put a token after every text. transformers would take seconds to tell."""

    def look(folder: Path) -> dict[str, Any]:
        config, fast = (read_json(folder / file) if (folder / file).is_file() else {} for file in _TOKENIZER_FILES)
        processor = fast.get("post_processor") or {}
        steps = processor.get("processors", [processor])
        ends = [step["single"][-1] for step in steps if step.get("single")]
        appends = any("SpecialToken" in end for end in ends) or any("sep" in step for step in steps)
        return {"appends": bool(appends or config.get("add_eos_token"))}

    return from_files("appended tokens", list(_TOKENIZER_FILES), look, name, commit, pins)["appends"]


def from_files(
    subject: str, patterns: list[str], look: Callable[[Path], dict[str, Any]], name: str, commit: str | None, pins: Pins
) -> dict[str, Any]:
    """Return what `look` finds in the model's folder. For a Hub model, that is pinned once its files are all there."""
    if not commit:
        return look(Path(name).expanduser())
    if not (found := pins.get(key := f"{subject} {name}@{commit}")):
        is_complete = hub.fetch_small_files(name, commit, patterns)
        found = look(hub.model_folder(name, commit))
        if is_complete:
            pins.set(key, found)
    return found
