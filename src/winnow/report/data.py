"""Write `data.csv` and `data.md`: what was drawn from each source, and what the model reads of it."""

import textwrap
from pathlib import Path
from typing import Any

from winnow.report.files import SampleFiles
from winnow.report.tables import Row, markdown_table, markdown_text, write_csv
from winnow.store.files import read_tensor_record, write_text


def write_data_tables(results: Path, samples: list[SampleFiles]) -> list[str]:
    """Write both tables, and return the warnings about the data."""
    records, warnings = _records(samples), data_warnings(samples)
    rows = [_row(sample, record) for sample, record in records.items()]
    write_csv(results / "data.csv", rows)
    parts = ["# Data", markdown_table(rows), *(f"Warning: {markdown_text(warning)}" for warning in warnings)]
    for sample in (sample for sample in samples if sample.is_calibration):
        parts.append(f"## {markdown_text(sample.label)}")
        for number, text in enumerate(records[sample]["examples"], 1):
            # Indented, since no text can break out of that.
            parts += [f"Sequence {number}:", textwrap.indent(text, "    ", lambda _: True)]
    write_text(results / "data.md", "\n\n".join(parts) + "\n")
    return warnings


def data_warnings(samples: list[SampleFiles]) -> list[str]:
    """Return each source's warnings, with the number of rows that each concerns."""
    counts: dict[str, list[str]] = {}
    for sample, record in _records(samples).items():
        rows = record.get("warned_rows", {})  # older token files have no counts
        for text in (*sample.left_out, *record["warnings"]):
            counted = [f"{sample.use}: {rows[text]:,} of {len(record['rows']):,} rows"] if text in rows else []
            counts.setdefault(f"{sample.label}: {text}", []).extend(counted)
    return [f"{warning} ({'; '.join(uses)})." if uses else f"{warning}." for warning, uses in counts.items()]


def _records(samples: list[SampleFiles]) -> dict[SampleFiles, dict[str, Any]]:
    return {sample: read_tensor_record(sample.tokens) for sample in samples if sample.tokens.exists()}


def _row(sample: SampleFiles, record: dict[str, Any]) -> Row:
    skipped = record["skipped"]
    return {
        "source": sample.label,
        "use": sample.use,
        "rows_available": record["rows_available"],
        "rows_used": len(record["rows"]),
        "rows_skipped": sum(skipped.values()),
        **{name: record[name] for name in ("sequences", "tokens", "padding_tokens", "long_rows", "cut_tokens")},
        "skip_reasons": "; ".join(f"{reason}: {count}" for reason, count in skipped.items()),
    }
