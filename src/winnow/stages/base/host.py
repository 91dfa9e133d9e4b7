"""Define where a run's jobs work. Nothing here decides a result."""

from dataclasses import dataclass, field
from pathlib import Path

from winnow.stages.base.resources import Hardware
from winnow.store.renames import Renames


@dataclass(frozen=True, eq=False)
class Host:
    """A host holds the results folder, the submitting host's hardware and the machine settings."""

    results: Path
    renames: Renames
    hardware: Hardware
    shares_devices: bool  # Winnow chooses which accelerator a job gets

    # The config keys of these names
    device: str | None
    gpus_per_job: int | None
    shards: int | None
    batch_tokens: int | None
    max_memory_gb: float | None
    max_host_memory_gb: float | None
    compile: bool | None
    save_seconds: float
    server_requests: int
    server_timeout: float
    allow_unsandboxed: bool
    gguf_converter: str | None

    outdated: set[Path] = field(default_factory=set)  # in a dry run, the outputs that a real run would clear away
