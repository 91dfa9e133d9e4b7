"""Read Parquet, a batch of rows at a time."""

from collections.abc import Container
from pathlib import Path
from typing import Any

from pyarrow import ArrowException
from pyarrow.parquet import ParquetFile

from winnow.data.files.base import Numbered, RowStore
from winnow.errors import WinnowError, first_line


class ParquetRows(RowStore):
    unit = "row"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.path = path

    def scan(self, wanted: Container[int] | None = None) -> Numbered:
        numbers = range(1, 1)
        try:
            with ParquetFile(self.path, buffer_size=2**20) as file:  # without a buffer it reads whole row groups
                for batch in file.iter_batches(256):
                    numbers = range(numbers.stop, numbers.stop + len(batch))
                    if wanted is None or any(number in wanted for number in numbers):
                        for number, row in zip(numbers, _rows(batch), strict=True):
                            self.check_length(number, row)
                            yield number, row
        except (ArrowException, OSError) as error:
            raise WinnowError(f"{self.path} can't be read as Parquet ({first_line(error)}). Save it again.") from error


def _rows(batch: Any) -> list[dict[str, Any]]:
    if "arrow.json" not in str(batch.schema.types):
        return batch.to_pylist()
    from datasets import Features  # slow to import. It stores values of mixed types as JSON

    columns = Features.from_arrow_schema(batch.schema).decode_batch(batch.to_pydict())
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
