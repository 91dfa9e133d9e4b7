"""Give the submitting process's run to the jobs, which resolve nothing and read no config file.

The run lies in a file that is named by its content. A variable of the environment holds that name, and a token of this
start, by which a job that was queued by an earlier one knows that it has been replaced. It also holds
`server_command`, whose secrets no file may have.
"""

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from winnow.errors import WinnowError
from winnow.evaluate.servers.secrets import with_public_command
from winnow.run.config.settings import Settings, load_settings
from winnow.run.resolve.run import Run
from winnow.store.files import fingerprint, read_record, write_record


def hand_over(run: Run, config: Mapping[str, Any]) -> str:
    """Store the run, and return the variable that jobs must inherit. The results folder must be locked."""
    record = run.model_dump(mode="json") | {"config": json.loads(json.dumps(with_public_command(config), default=str))}
    name, start = fingerprint(record), uuid.uuid4().hex
    write_record(_folder(config) / f"{name}.json", record)
    write_record(_folder(config) / "latest.json", {"start": start})
    command = os.fsencode(load_settings(config).server_command or "").hex()  # no scheduler's quoting can change that
    os.environ[_variable(config)] = f"{name}-{start}-{command}"
    return _variable(config)


def received(config: Mapping[str, Any], if_latest: bool = False) -> tuple[Settings, Run]:
    """Return the settings and the run that this job was submitted with."""
    name, start, command = os.environ.get(_variable(config), "--").split("-")
    if not name:
        raise WinnowError(f"This job has no {_variable(config)}. Keep `results` as it is while a run goes on.")
    if if_latest and read_record(_folder(config) / "latest.json")["start"] != start:
        raise WinnowError("A later run has taken over the results folder, so this job does nothing.")
    record = read_record(_folder(config) / f"{name}.json")
    secret = {"server_command": os.fsdecode(bytes.fromhex(command))} if command else {}
    return load_settings(record.pop("config") | secret), Run(**record)


def _folder(config: Mapping[str, Any]) -> Path:
    return Path(str(config.get("results") or Settings.model_fields["results"].default)).expanduser() / "runs"


def _variable(config: Mapping[str, Any]) -> str:
    """Return a name for each results folder, since a workflow may use Winnow as several modules."""
    return f"WINNOW_RUN_{fingerprint(_folder(config))}"
