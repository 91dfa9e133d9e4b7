"""Give an earlier release's checkpoint what one of today's has for publication."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from winnow.model.checkpoint.companions import linked_licence
from winnow.model.checkpoint.headers import companion_files
from winnow.report.card import card_metadata, card_text
from winnow.report.public_names import public_settings
from winnow.store.checksums import CARD, RECORD
from winnow.store.files import copy_files, read_record, write_text

# The card of 0.2.0, as long as its publisher has changed nothing but the metadata.
_FIRST_CARD = re.compile(
    r"---\n.*?\n---\n\n# A smaller Mixture-of-Experts model\n\nWinnow made [^\n]*? per layer where that has "
    r"(?P<experts>\d+), and [\d,]+ parameters where that has (?P<parameters>[\d,]+)\.[^\n]*licence applies\.\n\n"
    r"Expect it [^\n]* for every layer\.\n\n## Recipe\n\n(?:    [^\n]*\n)+",
    re.DOTALL,
)


def renew_card(checkpoint: Path) -> None:
    """Replace a card of 0.2.0, which names local paths and has no place for measurements."""
    card = checkpoint / CARD
    if card.is_file() and (first := _FIRST_CARD.fullmatch(card.read_text(encoding="utf-8", errors="replace"))):
        sizes = {name: int(count.replace(",", "")) for name, count in first.groupdict().items()} | {"size_bytes": 0}
        write_text(card, card_text(card_metadata(checkpoint), sizes, read_record(checkpoint / RECORD), None))


def migrate_export(draft: Path, record: dict[str, Any]) -> None:
    """Mend the copy of a checkpoint: 0.6.0's card may name private settings, and its GGUF folder had no licence."""
    renew_card(draft)
    if not (card := draft / CARD).exists():
        return
    settings = record["settings"]
    starts = tuple(f'      "{name}": '.encode() for name in settings.keys() - public_settings(record).keys())
    card.write_bytes(b"".join(line for line in card.read_bytes().splitlines(True) if not line.startswith(starts)))
    if (licence := linked_licence(draft)) and not (draft / licence).exists():
        original = Path(settings["model"]).expanduser()
        if revision := settings.get("revision"):
            cached = try_to_load_from_cache(settings["model"], CARD, revision=revision)
            original = Path(cached).parent if isinstance(cached, str) else original
        if linked_licence(original) == licence and licence in companion_files(original):
            copy_files(original, [licence], draft)
