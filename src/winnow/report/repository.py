"""Choose a run's GGUF files for one repository, and write its card, from what the run has stored."""

from collections.abc import Collection, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import yaml

from winnow.quantise.containers.base import Record, Serving
from winnow.quantise.formats import GGUF
from winnow.report.findings import PLAIN_LEGEND, shown
from winnow.report.public_names import public_settings
from winnow.report.statistics import Score
from winnow.report.tables import Row, markdown_table, markdown_text

IMPORTANCE_FILE = "imatrix.gguf"

_SAME_SIZE = 1.02  # files that differ by less are rivals
_OWN_TEXT, _OTHER_TEXT = ("answer_kl", "kl"), "off_calibration_kl"
_SHOWN_FIGURES = {"answer_kl": "Answer KL", _OTHER_TEXT: "On other text"}


class Published(NamedTuple):
    file: str  # the one to load, where it is split
    record: Record
    serving: Serving


def worth_publishing(rows: Sequence[Row], best: Collection[str]) -> list[Row]:
    """Return the rows of the `best` checkpoints, and those that none of about their size or less beats throughout."""
    made = [row for row in rows if row.get("checkpoint")]

    def is_beaten(row: Row) -> bool:
        rivals = (other for other in made if other["size_gb"] <= _SAME_SIZE * row["size_gb"])
        closer = (other for other in rivals if _divergence(other, *_OWN_TEXT) < _divergence(row, *_OWN_TEXT))
        return any(_divergence(other, _OTHER_TEXT) <= _divergence(row, _OTHER_TEXT) for other in closer)

    return sorted((row for row in made if row["checkpoint"] in best or not is_beaten(row)), key=itemgetter("size_gb"))


def repository_card(
    name: str,
    metadata: dict[str, Any],
    run: Row,
    files: Mapping[str, Published],
    context: int,
    context_bytes: int | None,
    modelfiles: Sequence[str],
) -> str:
    """Return the card. `files` is by checkpoint, and `run` is the run's record."""
    rows = run["rows"]
    original, record = rows[0], next(iter(files.values())).record
    scores = [column.removesuffix("_verdict") for column in original if column.endswith("_verdict")]

    def title(row: Row) -> str:
        if row.get("checkpoint") in files:
            return files[row["checkpoint"]].file
        return "The original" if row is original else _rival(row["model"], run)

    def described(row: Row) -> Row:
        is_ours = row.get("checkpoint") in files
        memory = row["size_gb"] + context_bytes / 1e9 if is_ours and context_bytes else None
        cells = {"File": title(row), "Experts": row["experts"] and f"{row['experts']} of {original['experts']}"}
        cells |= {"GB": row["size_gb"], f"GB with {context:,} tokens": memory}
        cells |= {name: None if row is original else _figure(row, column) for column, name in _SHOWN_FIGURES.items()}
        return cells | {column: _figure(row, column) for column in scores} | {"Notes": row.get("notes")}

    shown_rows = [row for row in rows if row.get("checkpoint") in files or row["method"] in ("baseline", "compare")]
    plain = [
        {"File": title(row), "Text": source} | figures
        for row, by_source in zip(rows, run["plain_text"], strict=True)
        for source, figures in by_source.items()
        if row in shown_rows
    ]
    legend = "Nothing was measured."
    if any(_figure(row, column) for row in rows[1:] for column in ("answer_kl", *scores)):
        legend = (
            "GGUF files were measured through llama-server, and brackets hold 95% intervals. Answer KL is the "
            "divergence from the original in nats per token, on held-out text, so lower is better."
        )
    environment = jinja2.Environment(loader=jinja2.PackageLoader("winnow.report", "."), keep_trailing_newline=True)
    environment.filters["text"] = markdown_text
    return environment.get_template("repository.md.jinja").render(
        metadata=yaml.safe_dump(metadata, allow_unicode=True),
        name=name,
        original_name=public_settings(record).get("model", "a model"),
        dataset=next(filter(None, (public_settings(other.record).get("dataset") for other in files.values())), None),
        has_added_text=any(other.record["settings"].get("add_general_text") for other in files.values()),
        table=markdown_table(list(map(described, shown_rows))),
        legend=legend,
        plain_table=markdown_table(plain) if plain else None,
        plain_legend=PLAIN_LEGEND,
        is_text_only=record["quantisation"].get("lacks_towers"),
        prompt_format=record["quantisation"].get("prompt_format"),
        commands=list(map(_command, files.values())),
        modelfiles=modelfiles,
        importance_file=IMPORTANCE_FILE if "importance" in run else None,
    )


def _command(published: Published) -> str:
    record = published.record | {"quantisation": published.record["quantisation"] | {"file": published.file}}
    return GGUF.serving_commands(Path(), record, None, published.serving)["llama.cpp"]


def _divergence(row: Row, *columns: str) -> float:
    return next((row[name] for name in columns if isinstance(row.get(name), float)), float("inf"))


def _figure(row: Row, column: str) -> str | None:
    if not isinstance(row.get(column), float):
        return None
    return shown(Score(row[column], row.get(f"{column}_low"), row.get(f"{column}_high")))


def _rival(name: str, run: Row) -> str:
    """Return the name of a model in `compare`, without its folders if it is local."""
    return f"For comparison: {name if name in run['on_hub'] else Path(name).name}"
