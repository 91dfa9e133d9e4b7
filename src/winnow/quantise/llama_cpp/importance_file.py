"""Write an importance matrix in the GGUF form of `llama-imatrix`. This module imports no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from winnow.store.files import whole_file

# For one of the model's tensors, with M matrices of N inputs: the sums of squared inputs [M, N], and their counts [M].
Entry = tuple[np.ndarray, np.ndarray]


class _Checked(np.ndarray):
    """An array whose `tofile` raises on a full disk. numpy's loses its last bytes there without a word."""

    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        file.write(self.tobytes())


def write_importance_file(path: Path, entries: Mapping[str, Entry], sequences: int, length: int) -> None:
    """Write the entries, by their tensors' names. `llama-quantize` weighs all inputs alike where a count is 0."""
    with whole_file(path) as partial:
        writer = gguf.GGUFWriter(partial, "imatrix")
        writer.add_type("imatrix")
        writer.add_array("imatrix.datasets", ["Winnow's calibration data"])
        writer.add_uint32("imatrix.chunk_count", sequences)
        writer.add_uint32("imatrix.chunk_size", length)
        for name, (sums, counts) in sorted(entries.items()):
            writer.add_tensor(f"{name}.in_sum2", np.ascontiguousarray(sums, np.float32).view(_Checked))
            writer.add_tensor(f"{name}.counts", np.ascontiguousarray(counts[:, None], np.float32).view(_Checked))
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
