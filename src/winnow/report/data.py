"""`data.csv` and `data.md`: what was drawn from each source, and what the model reads of it."""

import textwrap
from typing import Any

from winnow.pipeline.artifacts import Artifacts
from winnow.report.tables import Row, markdown_table, markdown_text, write_csv
from winnow.storage import read_tensor_record, write_text


def write_data_tables(artifacts: Artifacts) -> list[str]:
    """Returns the warnings."""
    artifacts.forget("described")
    records, warnings = _records(artifacts), data_warnings(artifacts)
    rows = [_row(artifacts, key, record) for key, record in records.items()]
    write_csv(artifacts.results / "data.csv", rows)
    parts = ["# Data", markdown_table(rows), *(f"Warning: {markdown_text(warning)}" for warning in warnings)]
    for key, source in artifacts.tokens.items():
        parts.append(f"## {markdown_text(source.spec.label)}")
        for number, text in enumerate(records[key]["examples"], 1):
            # Indented, since no text can break out of that.
            parts += [f"Sequence {number}:", textwrap.indent(text, "    ", lambda _: True)]
    write_text(artifacts.results / "data.md", "\n\n".join(parts) + "\n")
    return warnings


def data_warnings(artifacts: Artifacts) -> list[str]:
    records = _records(artifacts).items()
    warnings = (f"{artifacts.sampled[key].spec.label}: {text}." for key, own in records for text in own["warnings"])
    return list(dict.fromkeys(warnings))


def _records(artifacts: Artifacts) -> dict[str, dict[str, Any]]:
    paths = {key: artifacts.sample_path(key) for key in artifacts.sampled}
    return {key: read_tensor_record(path) for key, path in paths.items() if path.exists()}


def _row(artifacts: Artifacts, key: str, record: dict[str, Any]) -> Row:
    skipped = record["skipped"]
    return {
        "source": artifacts.sampled[key].spec.label,
        "use": "calibration" if key in artifacts.tokens else "held out",
        "rows_available": record["rows_available"],
        "rows_used": len(record["rows"]),
        "rows_skipped": sum(skipped.values()),
        **{name: record[name] for name in ("sequences", "tokens", "padding_tokens", "long_rows", "cut_tokens")},
        "skip_reasons": "; ".join(f"{reason}: {count}" for reason, count in skipped.items()),
    }
