"""Put each checkpoint's measurements into its model card."""

from pathlib import Path

from winnow.evaluate.servers.modelfile import set_context
from winnow.quantise.containers.base import USUAL_CONTEXT
from winnow.report import findings
from winnow.report.card import update_card
from winnow.report.contamination import MARK, exposed_columns
from winnow.report.files import RunFiles
from winnow.report.model_results import HARNESS_MEAN, ModelResult
from winnow.report.tables import Row, markdown_table
from winnow.store.contents import Contents
from winnow.store.files import read_record, write_record

_LEGEND = (
    "Brackets hold 95% intervals, and changes are paired on the same tasks. Answer KL is the divergence from the "
    "original in nats per token, on the held-out tokens that the model would itself generate."
)


def update_cards(files: RunFiles, model_results: list[ModelResult]) -> None:
    for result in model_results:
        if not result.checkpoint:
            continue
        folder = files.results / result.checkpoint
        found = [*_fidelity_rows(files, result), *_score_rows(files, model_results[0], result)]
        rows = _with_earlier(files.results, folder, found)
        shown = [{name: cell for name, cell in row.items() if name not in ("evidence", "key")} for row in rows]
        legend = " ".join(filter(None, (_LEGEND, result.subject.stored_as.note)))
        update_card(folder, f"{markdown_table(shown)}\n\n{legend}" if rows else None, result.card_commands)
        set_context(folder, files.serving.context or USUAL_CONTEXT)


def _with_earlier(results: Path, checkpoint: Path, found: list[Row]) -> list[Row]:
    """Return the rows of all runs on these bytes. A later one replaces an earlier unless it rests on less evidence."""
    path, contents = results / "runs" / f"{checkpoint.name}.measured.json", Contents(results)
    earlier = read_record(path) if path.exists() else {"rows": []}
    is_same = contents.are_measured(checkpoint, earlier.get("content"))
    rows = {row["key"]: row for row in earlier["rows"] if is_same}
    for row in found:
        if row["evidence"] >= rows.get(row["key"], row)["evidence"]:
            rows[row["key"]] = row
    write_record(path, {"rows": list(rows.values()), "content": contents.of(checkpoint)})
    return list(rows.values())


def _row(measure: str, original: str | None, value: str | None, change: str | None, on: str, *evidence: int) -> Row:
    cells = {"Measure": measure, "Original": original, "This model": value, "Change": change, "Measured on": on}
    return cells | {"key": measure, "evidence": list(evidence)}


def _fidelity_rows(files: RunFiles, result: ModelResult) -> list[Row]:
    samples, rows = {sample.label: sample for sample in files.heldout}, []
    for label, divergence in result.by_source.items():
        name, cells = files.heldout_names[label], divergence.cells()
        tokens, calls = cells["answer_tokens"], cells["tool_calls_compared"]
        if divergence.answer_kl:
            use = ", not calibrated on" if samples[label].is_off_calibration else ""
            on = f"{tokens:,} tokens of {cells['answer_rows']:,} rows{use}"
            rows.append(
                _row(f"Answer KL, {name}", "0", findings.shown(divergence.answer_kl), None, on, tokens)
                | {"key": f"kl {label}"}
            )
        if divergence.tool_calls:
            share = findings.shown(divergence.tool_calls)
            rows.append(
                _row(f"Tool calls reproduced, {name}", "1", share, None, f"{calls:,} calls", calls)
                | {"key": f"calls {label}"}
            )
    return rows


def _score_rows(files: RunFiles, original: ModelResult, result: ModelResult) -> list[Row]:
    rows = []
    for column, score in result.measured.items():
        change, tasks = result.changes.get(column), sum(map(len, score.outcomes))
        is_partial, is_code = column in result.partial, column not in (*result.metrics, HARNESS_MEAN)
        how = findings.described(result.settings) if is_code else result.metrics.get(column)
        mark = MARK if column in exposed_columns(files, result) else ""
        on = ", ".join(filter(None, [f"{tasks:,} tasks" if tasks else "", "partial" if is_partial else "", how, mark]))
        before, difference = (
            findings.shown(original.measured.get(column)),
            findings.shown_change(change) if change else None,
        )
        rows.append(
            _row(column, before, findings.shown(score), difference, on, not is_partial, tasks, change is not None)
        )
    return rows
