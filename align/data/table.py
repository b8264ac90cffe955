"""A read-only sequence of rows, stored by column in a memory-mapped Arrow file.

Every value is returned with the type that it was stored with. Arrow's own inference would turn
[1, 2.5] into floats, give every nested dict the keys of all the others, and reject mixed columns.
"""

import pickle
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import accumulate, batched, chain, pairwise, repeat
from types import NoneType
from typing import Any, NamedTuple, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy import pyarrow

from align.data.arrow_file import ArrowFile
from align.utils.progress import track_progress

Row = dict[str, Any]

BATCH_ROW_COUNT = 1024
ARROW_TYPES = {str: "large_string", int: "int64", float: "float64", bool: "bool", NoneType: "null"}
PICKLED_MODULES = ("datetime", "decimal")


class RowBatch(NamedTuple):
    names: list[str]
    row_keys: list[tuple[str, ...]]  # the keys that each row was stored with
    memory_columns: dict[int, list[Any]]  # by index into `names`; the others are in `file`
    file: ArrowFile | None = None
    batch_index: int = 0

    def read_columns(self, names: Sequence[str], offsets: list[int]) -> list[list[Any]]:
        """Return the values of the rows at `offsets`, with None for a column that is absent."""
        record_batch = self.file.read_batch(self.batch_index) if self.file else None
        indices = {name: index for index, name in enumerate(self.names)}
        start = min(offsets)
        length = max(offsets) + 1 - start

        def read_column(index: int | None) -> list[Any]:
            if index is None:
                return [None] * len(offsets)
            if record_batch is None or index in self.memory_columns:
                return [self.memory_columns[index][offset] for offset in offsets]
            array = record_batch.column(str(index))
            span = array.slice(start, length).to_pylist()
            values = [span[offset - start] for offset in offsets]
            is_pickled = array.type == pyarrow.large_binary()
            return list(map(pickle.loads, values)) if is_pickled else values

        return [read_column(indices.get(name)) for name in names]

    def rename_columns(self, renames: Mapping[str, str]) -> Self:
        new_keys = {keys: tuple(renames.get(k, k) for k in keys) for keys in set(self.row_keys)}
        return self._replace(
            names=[renames.get(name, name) for name in self.names],
            row_keys=[new_keys[keys] for keys in self.row_keys],
        )


class RowTable(Sequence[Row]):
    """Every row has every column, with None for a key that it was stored without."""

    def __init__(
        self,
        batches: list[RowBatch],
        indices_N: NDArray | None = None,
        column_names: Sequence[str] | None = None,
    ) -> None:
        """By default, the table has all rows of `batches`, and the columns that its rows have."""
        self._batches = batches
        self._starts = [0, *accumulate(len(batch.row_keys) for batch in batches)]
        self._indices_N = np.arange(self._starts[-1]) if indices_N is None else indices_N
        if column_names is None:
            keys = (b.row_keys[offset] for b, offsets in self._group_rows() for offset in offsets)
            column_names = list(dict.fromkeys(chain.from_iterable(dict.fromkeys(keys))))
        self.column_names = list(column_names)

    @classmethod
    def concatenate(cls, tables: Iterable[RowTable]) -> Self:
        """The result has only the columns that one of its rows was stored with."""
        batches: list[RowBatch] = []
        indices = [np.arange(0)]
        start = 0
        for table in tables:
            batches += table._batches
            indices.append(table._indices_N + start)
            start += table._starts[-1]
        return cls(batches, np.concatenate(indices))

    def select_rows(self, selection_N: ArrayLike) -> RowTable:
        """`selection_N` is an array of indices or a boolean mask. No row is copied."""
        indices_N = self._indices_N[np.asarray(selection_N)]
        return RowTable(self._batches, indices_N, self.column_names)

    def select_columns(self, names: Iterable[str]) -> RowTable:
        return RowTable(self._batches, self._indices_N, list(dict.fromkeys(names)))

    def rename_columns(self, renames: Mapping[str, str]) -> RowTable:
        batches = [batch.rename_columns(renames) for batch in self._batches]
        return RowTable(batches, self._indices_N, [renames.get(n, n) for n in self.column_names])

    def iterate_column(self, name: str) -> Iterator[Any]:
        for batch, offsets in self._group_rows():
            yield from batch.read_columns([name], offsets)[0]

    def track_column(self, name: str, description: str) -> Iterator[Any]:
        """As `iterate_column`, with a progress bar."""
        return track_progress(self.iterate_column(name), description, len(self))

    def __iter__(self) -> Iterator[Row]:
        for batch, offsets in self._group_rows():
            yield from self._read_rows(batch, offsets)

    def __len__(self) -> int:
        return len(self._indices_N)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> RowTable: ...
    def __getitem__(self, index: int | slice) -> Row | RowTable:
        if isinstance(index, slice):
            return RowTable(self._batches, self._indices_N[index], self.column_names)
        stored_index = int(self._indices_N[index])
        batch_index = bisect_right(self._starts, stored_index) - 1
        offset = stored_index - self._starts[batch_index]
        return next(self._read_rows(self._batches[batch_index], [offset]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowTable | list) and list(self) == list(other)

    def __add__(self, other: Iterable[Row]) -> list[Row]:
        return [*self, *other]

    def _read_rows(self, batch: RowBatch, offsets: list[int]) -> Iterator[Row]:
        columns = batch.read_columns(self.column_names, offsets)
        values = zip(*columns, strict=True) if columns else repeat((), len(offsets))
        return map(dict, map(zip, repeat(self.column_names), values))

    def _group_rows(self) -> Iterator[tuple[RowBatch, list[int]]]:
        """Yield each run of consecutive rows that share a batch, as offsets into that batch."""
        batch_indices_N = np.searchsorted(self._starts, self._indices_N, side="right") - 1
        boundaries = np.flatnonzero(np.diff(batch_indices_N, prepend=-1, append=-1))
        for start, stop in pairwise(boundaries):
            index = batch_indices_N[start]
            yield self._batches[index], (self._indices_N[start:stop] - self._starts[index]).tolist()


class TableWriter:
    """Writes tables that share one file. The first BATCH_ROW_COUNT rows stay in memory."""

    def __init__(self) -> None:
        self._file: ArrowFile | None = None
        self._row_count = 0

    def write_rows(self, rows: Iterable[Row]) -> RowTable:
        batches = batched(rows, BATCH_ROW_COUNT)  # noqa: B911
        return RowTable(list(map(self._write_batch, batches)))

    def _write_batch(self, rows: Sequence[Row]) -> RowBatch:
        unique_keys: dict[tuple[str, ...], tuple[str, ...]] = {}
        row_keys = [unique_keys.setdefault(keys, keys) for keys in map(tuple, rows)]
        names = list(dict.fromkeys(chain.from_iterable(unique_keys)))
        columns = {index: [row.get(name) for row in rows] for index, name in enumerate(names)}
        self._row_count += len(rows)
        if self._row_count <= BATCH_ROW_COUNT:
            return RowBatch(names, row_keys, columns)
        arrays = {}
        for index in list(columns):
            with suppress(pickle.PicklingError, RecursionError):
                arrays[str(index)] = _encode_column(columns[index])
                del columns[index]
        self._file = self._file or ArrowFile()
        batch_index = self._file.append_batch(pyarrow.record_batch(arrays))
        return RowBatch(names, row_keys, columns, self._file, batch_index)


class _PlainDataPickler(pickle.Pickler):
    """Rejects an object whose copy might differ from it, such as an instance of a user's class."""

    def reducer_override(self, value: Any) -> Any:
        """This is not called for None, numbers, strings, bytes and the built-in containers."""
        if (value if isinstance(value, type) else type(value)).__module__ not in PICKLED_MODULES:
            raise pickle.PicklingError(type(value).__name__)
        return NotImplemented


def _encode_column(values: list[Any]) -> pyarrow.Array:
    """Return an array of the values' own type, or else of pickles. Raises PicklingError."""
    value_type, *other_types = set(map(type, values)) - {NoneType} or {NoneType}
    if value_type in ARROW_TYPES and not other_types:
        with suppress(OverflowError, UnicodeEncodeError):  # over 64 bits; an unpaired surrogate
            return pyarrow.array(values, ARROW_TYPES[value_type])
    _PlainDataPickler(BytesIO()).dump(values)
    return pyarrow.array(list(map(pickle.dumps, values)), pyarrow.large_binary())
