"""Choose a run's GGUF files for one repository, and write its card, from what the run has stored."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import yaml

from winnow.quantise.containers.base import Record, Serving
from winnow.quantise.formats import GGUF
from winnow.report.findings import shown
from winnow.report.public_names import public_settings
from winnow.report.statistics import Score
from winnow.report.tables import Row, markdown_table, markdown_text

IMPORTANCE_FILE = "imatrix.gguf"

_SAME_SIZE = 1.02  # files that differ by less are rivals
_SHOWN_FIGURES = {"answer_kl": "Answer KL", "off_calibration_kl": "On other text"}


def worth_publishing(rows: Sequence[Row]) -> list[Row]:
    """Return the smaller models of a summary, but for those that one of about their size or less does better than."""
    made = [row for row in rows if row.get("checkpoint")]

    def is_beaten(row: Row) -> bool:
        rivals = (other for other in made if other["size_gb"] <= _SAME_SIZE * row["size_gb"])
        return any(_divergence(other) < _divergence(row) for other in rivals) and not row.get("recommended")

    return sorted((row for row in made if not is_beaten(row)), key=lambda row: row["size_gb"])


def repository_card(
    name: str,
    metadata: dict[str, Any],
    run: Row,
    files: Mapping[str, tuple[str, Record]],
    context: int,
    context_bytes: int | None,
    modelfiles: Sequence[str],
) -> str:
    """Return the card. `files` has each published checkpoint's file and record, and `run` is the run's record."""
    rows = run["rows"]
    original, record = rows[0], next(iter(files.values()))[1]
    scores = [column.removesuffix("_verdict") for column in original if column.endswith("_verdict")]

    def described(row: Row) -> Row:
        is_ours = row.get("checkpoint") in files
        title = (
            files[row["checkpoint"]][0] if is_ours else "The original" if row is original else _rival(row["model"], run)
        )
        memory = row["size_gb"] + context_bytes / 1e9 if is_ours and context_bytes else None
        cells = {"File": title, "Experts": row["experts"] and f"{row['experts']} of {original['experts']}"}
        cells |= {"GB": row["size_gb"], f"GB with {context:,} tokens": memory}
        cells |= {title: None if row is original else _figure(row, column) for column, title in _SHOWN_FIGURES.items()}
        return cells | {column: _figure(row, column) for column in scores} | {"Notes": row.get("notes")}

    shown_rows = [row for row in rows if row.get("checkpoint") in files or row["method"] in ("baseline", "compare")]
    legend = "Nothing was measured."
    if any(_figure(row, column) for row in rows[1:] for column in ("answer_kl", *scores)):
        legend = (
            "GGUF files were measured through llama-server, and brackets hold 95% intervals. Answer KL is the "
            "divergence from the original in nats per token, on held-out text, so lower is better."
        )
    environment = jinja2.Environment(loader=jinja2.PackageLoader("winnow.report", "."), keep_trailing_newline=True)
    environment.filters["text"] = markdown_text
    published = [other | {"quantisation": other["quantisation"] | {"file": file}} for file, other in files.values()]
    return environment.get_template("repository.md.jinja").render(
        metadata=yaml.safe_dump(metadata, allow_unicode=True),
        name=name,
        original_name=public_settings(record).get("model", "a model"),
        dataset=next(filter(None, (public_settings(other).get("dataset") for _, other in files.values())), None),
        table=markdown_table(list(map(described, shown_rows))),
        legend=legend,
        is_text_only=record["quantisation"].get("lacks_towers"),
        prompt_format=record["quantisation"].get("prompt_format"),
        commands=[
            GGUF.serving_commands(Path(), other, None, Serving(context=context))["llama.cpp"] for other in published
        ],
        modelfiles=modelfiles,
        importance_file=IMPORTANCE_FILE if "importance" in run else None,
    )


def _divergence(row: Row) -> float:
    return next((row[name] for name in ("answer_kl", "kl") if isinstance(row.get(name), float)), float("inf"))


def _figure(row: Row, column: str) -> str | None:
    if not isinstance(row.get(column), float):
        return None
    return shown(Score(row[column], row.get(f"{column}_low"), row.get(f"{column}_high")))


def _rival(name: str, run: Row) -> str:
    """Return the name of a model in `compare`, without its folders if it is local."""
    return f"For comparison: {name if name in run['on_hub'] else Path(name).name}"
