"""Remove the secrets of `server_command` from the files in which earlier releases stored it whole."""

import json
import os
from pathlib import Path

import markupsafe

from winnow.evaluate.servers.secrets import masked, public_command
from winnow.progress import tell
from winnow.store import checksums
from winnow.store.files import read_record, whole_file

_RECORDS = ("answers/*.jsonl", "grades/*.json", "lm-eval/*.json", "shards/*", "progress/*/*.json", "damaged/*.json*")
_RUNS = (f"runs/{'[0-9a-f]' * 12}.json", "runs/*.summary.json")
_LOGS = ("logs/*/*.log", "logs/*/*.attempts", "logs/failures/*")
_TABLES = ("provenance.csv", "runs.csv", "report.html")


def remove_stored_secrets(results: Path) -> None:
    """Replace each stored command by its public form. The results folder must be locked."""
    runs = [path for pattern in _RUNS for path in results.glob(pattern)]
    stored = (record.get("config") or record.get("settings") or {} for record in map(read_record, runs))
    commands = {str(settings.get("server_command") or "").strip() for settings in stored}
    if not (commands := {command for command in commands if public_command(command) != command}):
        return
    # The runs come last, since they are how an interrupted pass is taken up again.
    for path in (path for pattern in (*_RECORDS, *_LOGS, *_TABLES, *_RUNS) for path in list(results.glob(pattern))):
        before = text = os.fsdecode(path.read_bytes())
        for command in sorted(commands, key=len, reverse=True):
            text = masked(text, command) if path.is_relative_to(results / "logs") else _replaced(text, command, path)
        if text != before:
            seal = checksums.checksum_path(results, path)
            if seal.exists() and not checksums.damage(results, path):
                seal.unlink()  # a file without checksums gets them
            with whole_file(path) as partial:
                partial.write_bytes(os.fsencode(text))
    tell(
        f"Notice: an earlier release stored server_command whole in {results}, and its values are now hidden. If one "
        "was a key, delete .snakemake/log too, and replace the key if you have shared those files."
    )


def _replaced(text: str, command: str, path: Path) -> str:
    """Replace the command as the file's format spells it, and as a shell's quotes do within that."""
    escape = {
        ".csv": lambda value: value.replace('"', '""'),
        ".html": lambda value: str(markupsafe.escape(value)),
    }.get(path.suffix, lambda value: json.dumps(value)[1:-1])
    for quote in (str, lambda value: value.replace("'", "'\"'\"'")):
        text = text.replace(escape(quote(command)), escape(quote(public_command(command))))
    return text
