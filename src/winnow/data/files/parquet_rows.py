"""Read Parquet, a batch of rows at a time."""

from collections.abc import Container
from functools import cached_property
from pathlib import Path
from typing import Any

from pyarrow import ArrowException
from pyarrow.parquet import ParquetFile

from winnow.data.files.base import Numbered, RowStore
from winnow.data.files.compression import OTHER_RATIO, check_expansion
from winnow.data.files.parquet_sizes import BATCH_BYTES, repeated_bytes, stated_bytes
from winnow.data.rows.values import MOST_CHARACTERS, MOST_COLUMNS, TOO_LONG, TOO_WIDE
from winnow.errors import WinnowError, first_line

_MOST_BATCH_ROWS = 256
_MOST_ROW_BYTES = 4 * MOST_CHARACTERS  # UTF-8 has at most four for each
_REMEDY = "If it is real data, save it as JSON Lines"


class ParquetRows(RowStore):
    unit = "row"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.path = path

    def scan(self, wanted: Container[int] | None = None) -> Numbered:
        numbers = range(1, 1)
        try:
            with self._open() as file:
                for group, batch_rows in enumerate(self._batch_rows):
                    for batch in file.iter_batches(batch_rows, [group]):
                        numbers = range(numbers.stop, numbers.stop + len(batch))
                        if wanted is None or any(number in wanted for number in numbers):
                            for number, row in zip(numbers, _rows(batch), strict=True):
                                self.check_length(number, row)
                                yield number, row
        except (ArrowException, OSError, ValueError, OverflowError) as error:  # the last two from values, as dates
            raise WinnowError(f"{self.path} can't be read as Parquet ({first_line(error)}). Save it again.") from error

    def _open(self, **options: Any) -> ParquetFile:
        return ParquetFile(self.path, buffer_size=2**20, **options)  # without a buffer it reads whole row groups

    @cached_property
    def _batch_rows(self) -> list[int]:
        """Return how many rows of each row group to decode at once, and refuse a file that is past a limit."""
        stored_bytes, batch_rows, first_row = self.path.stat().st_size, [], 1
        with self._open() as decoded:
            footer, columns = decoded.metadata, range(decoded.metadata.num_columns)
            if len(columns) > MOST_COLUMNS:
                raise self.fault(1, TOO_WIDE)
            self.check_names(1, decoded.schema_arrow.names)
            stated = [stated_bytes(footer.row_group(group), footer.schema) for group in range(footer.num_row_groups)]
            expanded = sum(stated)
            check_expansion(self.path, expanded, stored_bytes, OTHER_RATIO, _REMEDY)
            with self._open(metadata=footer, read_dictionary=columns, arrow_extensions_enabled=False) as indexed:
                for group, group_bytes in enumerate(stated):
                    rows = footer.row_group(group).num_rows
                    row_bytes = group_bytes // max(1, rows)
                    for column in columns if rows else ():
                        number, longest = first_row, 0
                        for sizes in repeated_bytes(indexed, decoded, group, column):
                            expanded, longest = expanded + int(sizes.sum()), max(longest, int(sizes.max()))
                            check_expansion(self.path, expanded, stored_bytes, OTHER_RATIO, _REMEDY)
                            if longest > _MOST_ROW_BYTES:
                                raise self.fault(number + int(sizes.argmax()), TOO_LONG)
                            number += len(sizes)
                        row_bytes += longest
                    batch_rows.append(min(_MOST_BATCH_ROWS, 1 + BATCH_BYTES // (1 + row_bytes)))
                    first_row += rows
        return batch_rows


def _rows(batch: Any) -> list[dict[str, Any]]:
    if "arrow.json" not in str(batch.schema.types):
        return batch.to_pylist()
    from datasets import Features  # slow to import. It stores values of mixed types as JSON

    columns = Features.from_arrow_schema(batch.schema).decode_batch(batch.to_pydict())
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
