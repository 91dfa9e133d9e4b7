"""Open what releases 0.2.0 and 0.6.0 stored. No other module knows of an earlier release.

Both wrote format version 1, so their files are read as they are. What differs is what they left unrecorded, and the
keys of a few stages. A new format version would be converted in `migrate_folder`.
"""

from pathlib import Path

from winnow.run.migration.cards import migrate_export, renew_card
from winnow.run.migration.keys import with_stored_keys
from winnow.run.migration.records import (
    earlier_runs,
    record_contents,
    record_earlier_runs,
    record_one_verdict,
    record_scoring_dtype,
)
from winnow.run.migration.secrets import remove_stored_secrets
from winnow.run.migration.tokens import redraw_notices, replace_changed_samples

__all__ = [
    "earlier_runs",
    "migrate_export",
    "migrate_folder",
    "record_scoring_dtype",
    "redraw_notices",
    "renew_card",
    "replace_changed_samples",
    "with_stored_keys",
]


def migrate_folder(results: Path) -> None:
    """Do all that needs no run's settings. The results folder must be locked."""
    remove_stored_secrets(results)
    record_earlier_runs(results)
    record_one_verdict(results)
    record_contents(results)
