"""Stream a Hub dataset's rows through `datasets`: all of a small one, and a pool from the shards of a large one."""

import io
import json
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
from huggingface_hub import HfFileSystem

from winnow.data.files.compression import OTHER_RATIO, check_expansion
from winnow.data.rows.values import MOST_CHARACTERS, parse_json
from winnow.data.sources.spec import SourceSpec
from winnow.errors import WinnowError, first_line

_PLACES = 32  # in a split, that a pool is drawn from
_LEAST_ROW_GROUPS = 2
# A pool holds several times what is asked for, to leave a choice and held-out rows.
_ROWS_PER_SEQUENCE = 4
_CHARACTERS_PER_TOKEN = 32
_READ_BYTES = 2**20
_MOST_LINE_BYTES = 4 * MOST_CHARACTERS + 2

Run = Generator[str, None, None]  # lines from one place, which are read only on demand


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
        if builder.name == "csv":  # or pandas would read 007 as a number, and NA as missing
            names: dict[str, Any] = next(iter(builder.as_streaming_dataset(split)), {})
            as_text = datasets.Features(dict.fromkeys(names, datasets.Value("string")))
            builder = datasets.load_dataset_builder(
                spec.repository, spec.subset, revision=commit, features=as_text, keep_default_na=False
            )
        return cls(builder, split)

    @property
    def files(self) -> list[str]:
        return self.builder.config.data_files[self.split]

    def size_up_to(self, most_bytes: float) -> int | None:
        """Return the size of the split's files, or None as soon as it is known to exceed `most_bytes`."""
        total = 0
        for file in self.files:
            if (total := total + HfFileSystem().size(file)) > most_bytes:
                return None
        return total

    def all_lines(self) -> Iterator[str]:
        stored_bytes, expanded = sum(map(HfFileSystem().size, self.files)), 0
        for row in _rows(self._stream()):
            line = json.dumps(row, default=str)
            expanded += len(line)
            check_expansion(f"The split '{self.split}'", expanded, stored_bytes, OTHER_RATIO, "Choose another source")
            yield _checked(line)

    def pool(self, seed: int, most_bytes: float) -> dict[int, list[Run]]:
        """Return, by shard, the runs of lines that a large split is sampled from.

        The seed chooses the shards, and the rows of Parquet or places in JSON Lines. Other formats give their start.
        """
        stream, random = self._stream(), np.random.RandomState(seed)
        shards, places = random.permutation(stream.num_shards).tolist(), _PLACES

        def groups_of(shard: int) -> Any:
            return stream.shard(stream.num_shards, shard).reshard()

        def runs(shard: int, count: int) -> list[Run]:
            if all(file.endswith(".jsonl") for file in self.files):
                return [_from_a_place(self.files[shard], part, count, random.random()) for part in range(count)]
            groups = groups_of(shard)
            chosen = sorted(random.permutation(groups.num_shards)[:count].tolist())
            rows = (_rows(groups.shard(groups.num_shards, group)) for group in chosen)
            return [_lines(group_rows, random if self.builder.name == "parquet" else None) for group_rows in rows]

        if self.builder.name == "parquet":  # whose row groups come whole
            group_bytes = HfFileSystem().size(self.files[shards[0]]) / groups_of(shards[0]).num_shards
            places = int(np.clip(most_bytes // group_bytes, _LEAST_ROW_GROUPS, _PLACES))
        return {shard: runs(shard, max(1, places // len(shards))) for shard in sorted(shards[:places])}

    def _stream(self) -> Any:
        return self.builder.as_streaming_dataset(self.split)


def pooled_lines(pool: dict[int, list[Run]], sequences: int, seq_len: int) -> Iterator[str]:
    """Yield an equal share from each of the pool's runs."""
    runs = [run for shard_runs in pool.values() for run in shard_runs]
    share = (sequences + _PLACES) / len(runs)
    for run in runs:
        rows, characters = _ROWS_PER_SEQUENCE * share, _CHARACTERS_PER_TOKEN * share * seq_len
        with closing(run):
            while (rows > 0 or characters > 0) and (line := next(run, "")):
                yield line
                rows, characters = rows - 1, characters - len(line)


def _lines(rows: Generator[dict[str, Any], None, None], shuffling: np.random.RandomState | None) -> Run:
    with closing(rows):
        if shuffling:
            buffered = list(rows)
            yield from (_line(buffered[place]) for place in shuffling.permutation(len(buffered)))
        else:
            yield from map(_line, rows)


def _from_a_place(path: str, part: int, parts: int, share: float) -> Run:
    """Yield the lines that begin in one of a file's equal parts, from `share` of the way in, wrapping round."""
    with _downloading(), HfFileSystem().open(path, cache_type="none") as remote:
        file = io.BufferedReader(remote, _READ_BYTES)
        low, middle, high = (int(remote.size * (part + offset) / parts) for offset in (0, share, 1))
        for start, end in ((middle, high), (low, middle)):
            file.seek(max(0, start - 1))
            if start:
                _next_line(file)
            while file.tell() < end:
                yield _checked(_next_line(file).decode("utf-8-sig", "replace").strip())


def _next_line(file: io.BufferedReader) -> bytes:
    """Return the next line, or nothing if it is too long to hold a row."""
    line = piece = file.readline(_MOST_LINE_BYTES)
    while len(piece) == _MOST_LINE_BYTES and not piece.endswith(b"\n"):
        line, piece = b"", file.readline(_MOST_LINE_BYTES)
    return line


def _rows(stream: Any) -> Generator[dict[str, Any], None, None]:
    with _downloading():
        yield from stream


@contextmanager
def _downloading() -> Iterator[None]:
    try:
        yield
    except OSError as error:  # or the writer would take it for a fault of the disk
        raise RuntimeError(first_line(error)) from error


def _line(row: dict[str, Any]) -> str:
    return _checked(json.dumps(row, default=str))


def _checked(line: str) -> str:
    """Return the line, or an empty row if it is broken or past a limit, since the user can't mend it."""
    with suppress(ValueError):
        if len(line) <= MOST_CHARACTERS and isinstance(parse_json(line), dict):
            return line + "\n"
    return "{}\n"
