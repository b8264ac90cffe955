"""Reads rows from a file, a directory or a Hub data set, without converting their values."""

import logging
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import batched, chain, groupby, repeat
from operator import itemgetter
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

lazy import datasets

from align.config.schema import DATA_SUFFIXES, IN_MEMORY_EVAL, IN_MEMORY_TRAIN
from align.data.columns import find_matching_columns, normalize_column_names
from align.data.directories import declares_configurations, find_data_files, format_paths
from align.data.file_reader import get_format_suffix, measure_content_size, read_file
from align.data.options import (
    DEFAULT_READ_OPTIONS,
    MAX_COLUMNS,
    MAX_DEPTH,
    ReadOptions,
    validate_column_count,
    validate_size,
)
from align.data.table import BATCH_ROW_COUNT, Row, RowTable, TableWriter
from align.errors import UserError
from align.utils.progress import track_progress
lazy from align.data.arrow_reader import iterate_dataset, iterate_stored_rows

InMemoryDataset = Iterable[Mapping[str, Any]]

MAX_DEPTH_MESSAGE = (
    f"a row is nested more than {MAX_DEPTH} levels deep. Flatten or remove the column."
)
DEFAULT_SPLITS = ("train", "validation")
SELECTOR_INPUTS = {"name": "a Hub data set or a workbook", "revision": "a Hub data set"}
# An XML parser raises SyntaxError, and a decompressor any of the others.
CORRUPT_FILE_ERRORS = (EOFError, BadZipFile, lzma.LZMAError, zlib.error, SyntaxError)

logger = logging.getLogger(__name__)


def read_rows(
    name: str,
    split: str = "train",
    columns: Sequence[str] = (),
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    keep_empty: bool = False,
) -> list[Row]:
    """Return `read_table` as a list. With `keep_empty`, rows without any value are kept."""
    table = read_table(name, split, columns, options)
    return [row for row in table if keep_empty or not is_empty_row(row)]


def read_table(
    name: str,
    split: str,
    columns: Sequence[str],
    options: ReadOptions,
    dataset: InMemoryDataset | None = None,
) -> RowTable:
    """Read a file, a directory or a Hub data set. Empty rows are kept, unless all rows are empty.

    `columns` are the expected column names, the source's first, which distinguish a table's header
    from a title. A `dataset` is read in place of `name`, which then only identifies it in errors.
    """
    path = Path(name)
    if dataset is None and name in (IN_MEMORY_TRAIN, IN_MEMORY_EVAL):
        key = "train" if name == IN_MEMORY_TRAIN else "eval"
        raise UserError(
            f"data.{key}={name} was passed in memory. Pass {key}_dataset= to align.train again, or "
            f"set data.{key} to a file with the same rows."
        )
    if not path.exists() and (path.is_absolute() or path.suffix.lower() in DATA_SUFFIXES):
        raise UserError(f"{name} does not exist. Paths in a config are relative to that file.")
    for selector, inputs in SELECTOR_INPUTS.items():
        if (value := getattr(options, selector)) and not supports_selector(name, selector):
            raise UserError(f"data.{selector}={value} needs {inputs}, not {name}. Unset it.")
    with _wrap_errors(name, options):
        if isinstance(dataset, RowTable):
            rows = dataset
        elif dataset is not None:
            rows = _store_rows(dict(r) if isinstance(r, Mapping) else r for r in dataset)
        elif path.is_file():
            rows = _read_files([path], columns, options)
        elif path.is_dir() and options.directory_reader == "files":
            rows = _read_directory(path, split, columns, options)
        else:
            rows = _load_dataset(name, split, options)
        validate_column_count(len(rows.column_names))
    return rows[:0] if all(map(is_empty_row, rows)) else rows


def read_dataset(name: str, dataset: datasets.Dataset) -> RowTable:
    """`name` identifies `dataset` in errors."""
    with _wrap_errors(name, DEFAULT_READ_OPTIONS):
        return _store_rows(iterate_dataset(dataset))


def is_empty_row(row: Row) -> bool:
    return all(value is None or (isinstance(value, str) and not value) for value in row.values())


def supports_selector(name: str, selector: str) -> bool:
    """Return whether the option `selector`, name or revision, has an effect on this input."""
    path = Path(name)
    if name in (IN_MEMORY_TRAIN, IN_MEMORY_EVAL):
        return False
    if not path.exists() or selector == "revision":
        return not path.exists()
    if path.is_file():
        return get_format_suffix(path) == ".xlsx"
    return declares_configurations(path) or any(path.rglob("*.xlsx", case_sensitive=False))


@contextmanager
def _wrap_errors(name: str, options: ReadOptions) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        context = error.object[max(0, error.start - 20) : error.end + 20]
        raise UserError(
            f"cannot read {name}: it is not {options.encoding} text (near {context!r}). Set "
            "data.encoding, as in --data.encoding utf-16 or cp1252, or save the file as UTF-8."
        ) from error
    except RecursionError as error:
        raise UserError(f"cannot read {name}: {MAX_DEPTH_MESSAGE}") from error
    except CORRUPT_FILE_ERRORS as error:
        raise UserError(
            f"cannot read {name}: it is truncated, or not in the format of its suffix ({error}). "
            "Copy or export it again."
        ) from error
    except (OSError, ValueError, RuntimeError) as error:
        # `datasets` lists the configurations, but its usage example is a Python call.
        is_name_error = re.search("Config name is|BuilderConfig|configurations in", str(error))
        message = str(error).partition("\nExample of usage")[0]
        hint = " Set data.name to one of them." if is_name_error else ""
        raise UserError(f"cannot read {name}: {message}{hint}") from error


def _load_dataset(name: str, split: str, options: ReadOptions) -> RowTable:
    try:
        dataset = datasets.load_dataset(name, options.name, split=split, revision=options.revision)
    except datasets.exceptions.DatasetsError as error:
        raise ValueError(f"{error} {error.__cause__ or ''}".strip()) from error
    return _store_rows(iterate_dataset(dataset))


def _read_directory(
    directory: Path, split: str, columns: Sequence[str], options: ReadOptions
) -> RowTable:
    is_saved_dataset = all((directory / n).is_file() for n in ("state.json", "dataset_info.json"))
    if is_saved_dataset or (directory / "dataset_dict.json").is_file():
        return _read_saved_dataset(directory, split)
    if not (files := find_data_files(directory, options.name)):
        return _load_dataset(str(directory), split, options)  # it has more formats, such as .txt
    if declares_configurations(directory):
        options = options._replace(name=None)  # it is not the name of a sheet

    def read_split(name: str | None) -> RowTable:
        if name is not None:
            listing = format_paths(files[name], directory)
            logger.info(f"{directory}: the split {name} is {listing}.")
        return _read_files(files[name], columns, options)

    return _select_split(files, split, read_split)


def _read_saved_dataset(directory: Path, split: str) -> RowTable:
    saved = datasets.load_from_disk(directory)
    splits = saved if isinstance(saved, dict) else {None: saved}

    def read_split(name: str | None) -> RowTable:
        validate_size(splits[name].data.nbytes)
        return _store_rows(iterate_stored_rows(splits[name]))

    return _select_split(splits, split, read_split)


def _select_split(
    available: Collection[str | None], split: str, read_split: Callable[[str | None], RowTable]
) -> RowTable:
    """`split` may use the syntax of `datasets`, as in train[:10%]+test. None is the only split."""
    rows_by_split = {}
    for name in (part.partition("[")[0].strip() for part in split.split("+")):
        if name not in (DEFAULT_SPLITS if None in available else available):
            choices = "no splits" if None in available else f"only {', '.join(map(str, available))}"
            raise ValueError(
                f"it has no split {name}: it has {choices}. Change data.train_split, "
                "data.eval_split or --split, or name the split's own file or directory."
            )
        rows_by_split[name] = read_split(None if None in available else name)
    if split in rows_by_split:
        return rows_by_split[split]
    lengths = {name: len(rows) for name, rows in rows_by_split.items()}
    slices = datasets.ReadInstruction.from_spec(split).to_absolute(lengths)
    return RowTable.concatenate(rows_by_split[s.splitname][s.from_ : s.to] for s in slices)


def _read_files(paths: list[Path], columns: Sequence[str], options: ReadOptions) -> RowTable:
    """Concatenate the files, each read as it is alone. The size limit applies to their total."""
    byte_count = 0
    for path in paths:
        with _wrap_errors(str(path), options):
            byte_count += measure_content_size(path)
        validate_size(byte_count)
    tables = {}
    writer = TableWriter()
    # One loop over all files, so that many small ones also show progress.
    rows = track_progress(_iterate_files(paths, columns, options), "Reading data")
    for name, file_rows in groupby(rows, key=itemgetter(0)):
        tables[name] = writer.write_rows(map(itemgetter(1), file_rows))
    if len(paths) > 1:
        return RowTable.concatenate(_unify_column_names(tables, columns))
    return RowTable.concatenate(tables.values())


def _iterate_files(
    paths: list[Path], columns: Sequence[str], options: ReadOptions
) -> Iterator[tuple[str, Row]]:
    """Yield each row with its file's name."""
    for path in paths:
        with _wrap_errors(str(path), options):
            yield from zip(repeat(str(path)), _validate_rows(read_file(path, columns, options)))


def _unify_column_names(tables: dict[str, RowTable], columns: Sequence[str]) -> list[RowTable]:
    """Spell `columns` alike in all files. Each needs the first one that any has: the source."""
    present = {
        name: [column for column in columns if find_matching_columns(column, table.column_names)]
        for name, table in tables.items()
        if table.column_names
    }
    required = [column for column in columns if any(column in p for p in present.values())][:1]
    return [normalize_column_names(tables[n], required + present[n], n) for n in present]


def _store_rows(rows: Iterable[Any]) -> RowTable:
    return TableWriter().write_rows(track_progress(_validate_rows(rows), "Reading data"))


def _validate_rows(rows: Iterable[Any]) -> Iterator[Row]:
    """Yield the rows, after validating their type, their depth and the count of their columns."""
    row_number = 0
    names: set[str] = set()
    for batch in batched(rows, BATCH_ROW_COUNT):  # noqa: B911
        for row in batch:
            row_number += 1
            if not isinstance(row, dict):
                raise ValueError(
                    f'expected one object per row, such as {{"text": "..."}}, but row {row_number} '
                    f"is {row!r:.60}."
                )
        _validate_depth(batch)
        names.update(chain.from_iterable(batch))
        if len(names) <= MAX_COLUMNS:  # otherwise only count the columns, for the error
            yield from batch
    validate_column_count(len(names))


def _validate_depth(containers: Sequence[Any]) -> None:
    container_types = (dict, list)
    for _ in range(MAX_DEPTH):
        values = chain.from_iterable(c.values() if isinstance(c, dict) else c for c in containers)
        if not (containers := [value for value in values if isinstance(value, container_types)]):
            return
    raise ValueError(MAX_DEPTH_MESSAGE)
