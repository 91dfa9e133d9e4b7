"""Stream a Hub dataset's rows through `datasets`: all of a small one, and a pool from the shards of a large one."""

import json
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
from huggingface_hub import HfFileSystem

from winnow.data.spec import SourceSpec
from winnow.data.values import MOST_CHARACTERS
from winnow.errors import WinnowError, first_line

_SHARDS = 32  # that a pool is drawn from
# A pool holds several times what is asked for, to leave a choice and held-out rows.
_ROWS_PER_SEQUENCE = 4
_CHARACTERS_PER_TOKEN = 32


@dataclass(frozen=True)
class HubSplit:
    builder: Any
    split: str

    @classmethod
    def find(cls, spec: SourceSpec, commit: str) -> "HubSplit":
        try:
            builder = datasets.load_dataset_builder(spec.repository, spec.subset, revision=commit)
        except ValueError:
            subsets = datasets.get_dataset_config_names(spec.repository, revision=commit)
            if spec.subset in subsets or (len(subsets) == 1 and not spec.subset):
                raise
            fault = f"has no subset '{spec.subset}'" if spec.subset else "has several subsets"
            raise WinnowError(f"{spec.name} {fault}. Name one in square brackets: {', '.join(subsets)}.") from None
        splits = list(map(str, builder.config.data_files))
        split = spec.split or (splits[0] if len(splits) == 1 else "train")
        if split not in splits:
            raise WinnowError(f"{spec.label} has no split '{split}'. Name one in round brackets: {', '.join(splits)}.")
        return cls(builder, split)

    def is_larger_than(self, most_bytes: float) -> bool:
        files, total = HfFileSystem(), 0
        return any(
            (total := total + files.size(file)) > most_bytes for file in self.builder.config.data_files[self.split]
        )

    @property
    def shards(self) -> int:
        return len(self.builder.config.data_files[self.split])

    @property
    def pooled_shards(self) -> int:
        return min(self.shards, _SHARDS)

    def all_lines(self) -> Iterator[str]:
        return map(_line, _rows(self._stream()))

    def pooled_lines(self, sequences: int, seq_len: int, seed: int) -> Iterator[str]:
        """Runs of rows from seeded shards: from seeded row groups of Parquet, and else from each shard's start."""
        stream, random = self._stream(), np.random.RandomState(seed)
        shards = random.permutation(stream.num_shards)[:_SHARDS].tolist()
        for shard in sorted(shards):
            groups = stream.shard(stream.num_shards, shard).reshard()
            chosen = sorted(random.permutation(groups.num_shards)[: _SHARDS // len(shards)].tolist())
            share = (sequences + _SHARDS) / (len(shards) * len(chosen))
            for group in chosen:
                yield from _first_lines(groups.shard(groups.num_shards, group), share, seq_len)

    def _stream(self) -> Any:
        return self.builder.as_streaming_dataset(self.split)


def _first_lines(stream: Any, sequences: float, seq_len: int) -> Iterator[str]:
    rows, characters = _ROWS_PER_SEQUENCE * sequences, _CHARACTERS_PER_TOKEN * sequences * seq_len
    with closing(_rows(stream)) as iterator:
        for line in map(_line, iterator):
            yield line
            rows, characters = rows - 1, characters - len(line)
            if rows <= 0 and characters <= 0:
                return


def _rows(stream: Any) -> Generator[dict[str, Any], None, None]:
    try:
        yield from stream
    except OSError as error:  # or the writer would take it for a fault of the disk
        raise RuntimeError(first_line(error)) from error


def _line(row: dict[str, Any]) -> str:
    """An oversized row becomes an empty one, since the user can't mend it."""
    line = json.dumps(row, default=str)
    return (line if len(line) <= MOST_CHARACTERS else "{}") + "\n"
