"""Make one repository of a run's GGUF files."""

import shutil
from pathlib import Path

from winnow.errors import WinnowError
from winnow.model.checkpoint.headers import companion_files
from winnow.quantise.containers.base import USUAL_CONTEXT, Serving
from winnow.quantise.formats import FORMATS, GGUF
from winnow.quantise.llama_cpp.loading import file_context_bytes
from winnow.report.card import card_metadata
from winnow.report.files import ENDING
from winnow.report.history import latest_run
from winnow.report.public_names import hub_name, public_settings
from winnow.report.repository import IMPORTANCE_FILE, Published, repository_card, worth_publishing
from winnow.report.tables import Row
from winnow.run.export.checkpoint import check_checkpoint, copy_gguf, destination, export, public_record
from winnow.store.checksums import CARD, MODELFILE, RECORD
from winnow.store.contents import Contents
from winnow.store.files import check_free_space, copy_files, read_record, whole_folder, write_record, write_text

_WHOLE_LADDER = {"method": "none", "fit_gb": None, "format": "GGUF"}  # the settings that name a run's repository


def export_run(results: Path, folder: Path) -> tuple[Path, Path]:
    """Make one repository of the latest run's GGUF files, or else of its best model. Return it, and a checkpoint."""
    if not (run := latest_run(results)) or not (made := [row for row in run["rows"] if row.get("checkpoint")]):
        raise WinnowError(f"{results} has no finished run with a smaller model. Finish it, or name a checkpoint.")
    best = read_record(results / ENDING)["checkpoints"]
    if not (rows := worth_publishing([row for row in made if FORMATS[row["format"]].container is GGUF], best)):
        _tell_left_out(made, best[-1:])
        return export(results / best[-1], folder), results / best[-1]
    _tell_left_out(made, [row["checkpoint"] for row in rows])
    for row in rows:
        check_checkpoint(results / row["checkpoint"])
        if not Contents(results).are_measured(
            results / row["checkpoint"], run.get("contents", {}).get(row["checkpoint"])
        ):
            raise WinnowError(f"{results / row['checkpoint']} was written again since it was measured. Repeat its run.")
    if "importance" in run and not (results / run["importance"]).is_file():
        raise WinnowError(f"{results / run['importance']} is gone. Repeat its run, which makes it again.")
    records = {row["checkpoint"]: read_record(results / row["checkpoint"] / RECORD) for row in rows}
    first, record = results / min(records), records[min(records)]
    copy = destination(first, folder, hub_name({"settings": public_settings(record) | _WHOLE_LADDER}))
    serving, files, modelfiles = Serving(**run["serving"]), {}, []
    context = serving.context or USUAL_CONTEXT
    with whole_folder(copy) as draft:
        check_free_space(copy, sum(record["size_bytes"] for record in records.values()))
        projector = [record["quantisation"]["mmproj"]] if "mmproj" in record["quantisation"] else []
        copy_files(first, {*companion_files(first), *projector} - {CARD}, draft)
        for name, record in records.items():
            source = results / name / record["quantisation"]["file"]
            if (draft / f"{source.stem}.{RECORD}").exists():
                raise WinnowError(f"Two of the run's files are called {source.name}. Export each checkpoint alone.")
            files[name] = Published(copy_gguf(source, draft), record, GGUF.placed(serving, source.parent, record))
            write_record(draft / f"{source.stem}.{RECORD}", public_record(record))
            if files[name].file == source.name and source.with_name(MODELFILE).exists():
                modelfiles.append(f"{source.stem}.{MODELFILE}")
                shutil.copyfile(source.with_name(MODELFILE), draft / modelfiles[-1])
        if "importance" in run:
            shutil.copyfile(results / run["importance"], draft / IMPORTANCE_FILE)
        buffers = file_context_bytes(source, context) if shutil.which("llama-fit-params") else None
        card = repository_card(copy.name, card_metadata(first), run, files, context, buffers, modelfiles)
        write_text(draft / CARD, card)
    return copy, first


def _tell_left_out(made: list[Row], published: list[str]) -> None:
    for name in (row["checkpoint"] for row in made if row["checkpoint"] not in published):
        print(f"Left out: {name}. Export it by itself if you want it.")
