"""Measure what a Parquet column expands to, without expanding it.

The footer's sizes count a value once if it is stored in a dictionary, or as a prefix of the next.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

BATCH_BYTES = 2**25  # decoded at once, unless one row has more
_VALUE_BYTES = 16  # in memory, of a value that a run may store in less than a bit
_MEASURED_ROWS = 1024  # at once, as indices into a dictionary


def stated_bytes(group: Any, schema: Any) -> int:
    """Return the least that a row group expands to, by the footer."""
    chunks = [group.column(column) for column in range(group.num_columns)]
    return sum(
        chunk.total_uncompressed_size + chunk.num_values * max(_VALUE_BYTES, schema.column(column).length)
        for column, chunk in enumerate(chunks)
    )


def repeated_bytes(indexed: Any, decoded: Any, group: int, column: int) -> Iterator[np.ndarray]:
    """Yield each row's bytes in a column of a row group, as far as the column stores repeated text only once.

    `indexed` is the file opened with `read_dictionary`, and `decoded` the file opened without.
    """
    chunk = decoded.metadata.row_group(group).column(column)
    if chunk.physical_type != "BYTE_ARRAY":
        return
    is_indexed = any("DICTIONARY" in encoding for encoding in chunk.encodings)
    if is_indexed and not any("DELTA" in encoding for encoding in chunk.encodings):  # which Arrow can't read as indices
        entries = None
        for batch in indexed.reader.iter_batches(_MEASURED_ROWS, [group], [column], use_threads=False):
            sizes, leaf = _row_bytes(batch.column(0))
            yield sizes
            # Once its dictionary is full, a writer stores values plainly, and the reader would add them all to it.
            before, entries = entries, len(getattr(leaf, "dictionary", ()))
            if before is not None and entries > before:
                return
    elif is_indexed or "DELTA_BYTE_ARRAY" in chunk.encodings:
        rows = max(1, 8 * BATCH_BYTES // max(1, chunk.total_uncompressed_size))  # no value is longer than that size
        for batch in decoded.reader.iter_batches(min(rows, _MEASURED_ROWS), [group], [column], use_threads=False):
            yield _row_bytes(batch.column(0))[0]


def _row_bytes(array: Any) -> tuple[np.ndarray, Any]:
    """Return the bytes of each entry of an array that has one leaf column, and that leaf."""
    if isinstance(array, pa.ExtensionArray):
        return _row_bytes(array.storage)
    if isinstance(array, pa.StructArray):
        return _row_bytes(array.field(0))
    if isinstance(array, pa.DictionaryArray):
        return pc.take(_row_bytes(array.dictionary)[0], array.indices).fill_null(0).to_numpy(), array
    if isinstance(array, pa.MapArray):
        array = pa.ListArray.from_arrays(array.offsets, array.values)
    if pa.types.is_nested(array.type):
        sizes, leaf = _row_bytes(array.flatten())
        ends = np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy())
        return np.diff(np.cumsum(np.append(0, sizes))[np.append(0, ends)]), leaf
    return pc.binary_length(array.cast(pa.large_binary())).fill_null(0).to_numpy(), array
