"""Make one repository of a run's GGUF files."""

import shutil
from pathlib import Path

from winnow.cli.export_checkpoint import check_checkpoint, copy_gguf, destination, export, public_record
from winnow.errors import WinnowError
from winnow.evaluate.servers.modelfile import MODELFILE
from winnow.model.checkpoint.headers import companion_files
from winnow.quantise.containers.base import USUAL_CONTEXT
from winnow.quantise.formats import GGUF, container_of
from winnow.quantise.llama_cpp.loading import file_context_bytes
from winnow.report.card import card_metadata
from winnow.report.history import latest_run
from winnow.report.public_names import hub_name, public_settings
from winnow.report.repository import repository_card, worth_publishing
from winnow.store.checksums import CARD, RECORD
from winnow.store.contents import Contents
from winnow.store.files import check_free_space, copy_files, read_record, whole_folder, write_record, write_text

_WHOLE_LADDER = {"method": "none", "fit_gb": None, "format": "GGUF"}  # the settings that name a run's repository


def export_run(results: Path, folder: Path) -> tuple[Path, Path]:
    """Make one repository of the latest run's GGUF files, or else of its best model. Return it, and a checkpoint."""
    if not (run := latest_run(results)) or not (rows := worth_publishing(run["rows"])):
        raise WinnowError(f"{results} has no finished run with a smaller model. Finish it, or name a checkpoint.")
    for row in rows:
        check_checkpoint(results / row["checkpoint"])
        if not Contents(results).are_measured(
            results / row["checkpoint"], run.get("contents", {}).get(row["checkpoint"])
        ):
            raise WinnowError(f"{results / row['checkpoint']} was written again since it was measured. Repeat its run.")
    records = {row["checkpoint"]: read_record(results / row["checkpoint"] / RECORD) for row in rows}
    if not (records := {name: record for name, record in records.items() if container_of(record) is GGUF}):
        best = results / max(rows, key=lambda row: (row["recommended"], row["size_gb"]))["checkpoint"]
        return export(best, folder), best
    first, record = results / min(records), records[min(records)]
    copy = destination(first, folder, hub_name({"settings": public_settings(record) | _WHOLE_LADDER}))
    context, files, modelfiles = run["settings"].get("context") or USUAL_CONTEXT, {}, []
    with whole_folder(copy) as draft:
        check_free_space(copy, sum(record["size_bytes"] for record in records.values()))
        copy_files(first, set(companion_files(first)) - {CARD}, draft)
        for name, record in records.items():
            source = results / name / record["quantisation"]["file"]
            if (draft / f"{source.stem}.{RECORD}").exists():
                raise WinnowError(f"Two of the run's files are called {source.name}. Export each checkpoint alone.")
            files[name] = copy_gguf(source, draft), record
            write_record(draft / f"{source.stem}.{RECORD}", public_record(record))
            if files[name][0] == source.name and source.with_name(MODELFILE).exists():
                modelfiles.append(f"{source.stem}.{MODELFILE}")
                shutil.copyfile(source.with_name(MODELFILE), draft / modelfiles[-1])
        buffers = file_context_bytes(source, context) if shutil.which("llama-fit-params") else None
        card = repository_card(copy.name, card_metadata(first), run["rows"], files, context, buffers, modelfiles)
        write_text(draft / CARD, card)
    return copy, first
