"""Iterates over the rows of Parquet files and of `datasets.Dataset`s, one batch at a time."""

from collections.abc import Iterator
from typing import IO, Any
from uuid import UUID

import datasets
import pyarrow
from pyarrow.parquet import ParquetFile

from align.data.table import BATCH_ROW_COUNT, Row

PARQUET_BUFFER_BYTES = 2**20  # by default, a whole row group is read into memory


def read_parquet(file: IO[bytes]) -> Iterator[Row]:
    parquet_file = ParquetFile(file, buffer_size=PARQUET_BUFFER_BYTES, pre_buffer=False)
    for batch in parquet_file.iter_batches(BATCH_ROW_COUNT, use_threads=False):
        yield from _convert_table_to_rows(pyarrow.Table.from_batches([batch]))


def iterate_dataset(dataset: datasets.Dataset) -> Iterator[Row]:
    """Yield the rows of `iter(dataset)`, with Python values whatever its output format."""
    if dataset.format["type"] == "custom":  # a transform's result may depend on its batch
        yield from dataset
        return
    for batch in dataset.with_format(None).iter(BATCH_ROW_COUNT):
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def iterate_stored_rows(dataset: datasets.Dataset) -> Iterator[Row]:
    """Yield the rows of `dataset.to_list()`, which decodes no image or audio."""
    for start in range(0, len(dataset), BATCH_ROW_COUNT):
        table = dataset.data.table.slice(start, BATCH_ROW_COUNT)
        yield from datasets.Dataset(table, dataset.info, fingerprint="unused").to_list()


def _convert_table_to_rows(table: pyarrow.Table) -> list[Row]:
    """Return the values that `datasets` gives, and PyArrow's for the types that it lacks."""
    unsupported_names = [field.name for field in table.schema if not _has_feature_type(field)]
    rows = datasets.Dataset(table.drop_columns(unsupported_names), fingerprint="unused").to_list()
    if not unsupported_names:
        return rows
    other_rows = table.select(unsupported_names).to_pylist(maps_as_pydicts="lossy")
    return [
        dict.fromkeys(table.column_names) | row | _convert_to_json_types(other_row)
        for row, other_row in zip(rows or [{}] * len(table), other_rows, strict=True)
    ]


def _has_feature_type(field: pyarrow.Field) -> bool:
    try:
        datasets.Features.from_arrow_schema(pyarrow.schema([field]))
    except ValueError:
        return False
    return True


def _convert_to_json_types(value: Any) -> Any:
    """UUIDs and map keys become text, because rows are hashed and saved as JSON."""
    if isinstance(value, dict):
        return {str(key): _convert_to_json_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_convert_to_json_types(item) for item in value]
    return str(value) if isinstance(value, UUID) else value
