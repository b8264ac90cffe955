"""Preprocesses rows into examples, and splits them so that no held-out source is trained on."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from align.config.schema import DataConfig
from align.data.columns import find_matching_columns, normalize_column_names
from align.data.conversations import (
    Source,
    detect_conversations,
    get_source_text,
    parse_conversation,
)
from align.data.hashes import SourceHashes
from align.data.options import DEFAULT_READ_OPTIONS, ReadOptions
from align.data.readers import SELECTOR_INPUTS, InMemoryDataset, read_table, supports_selector
from align.data.skipped_rows import SkippedRows, format_skipped_rows
from align.data.table import Row, RowTable, TableWriter
from align.errors import UserError, format_suggestion
from align.utils.progress import track_progress

MAX_DEFAULT_EVAL_SIZE = 512


@dataclass(frozen=True)
class DataSplits:
    train: RowTable
    heldout: list[Row]
    skipped_rows: SkippedRows  # every row that is in neither split
    # Of the prompts that training on `train` reads, earlier turns included.
    trained_hashes: NDArray = field(compare=False)

    def is_conversational(self, config: DataConfig) -> bool:
        return isinstance(self.train[0][config.source_column], list)

    def compute_digest(self) -> str:
        """Return the digest with which a resumed run verifies that its data is unchanged."""
        return self._digest

    @cached_property
    def _digest(self) -> str:
        hasher = hashlib.sha256()
        encoder = json.JSONEncoder(sort_keys=True, default=str)
        train = track_progress(self.train, "Computing the data's digest")
        for row in chain(train, [None], self.heldout):
            hasher.update(encoder.encode(row).encode())
        return hasher.hexdigest()


def load_splits(
    config: DataConfig, datasets: Mapping[str, InMemoryDataset] | None = None
) -> DataSplits:
    """Return the training and held-out rows. No source is in both.

    `datasets` holds the rows of IN_MEMORY_TRAIN and IN_MEMORY_EVAL, if the config names them.
    """
    datasets = datasets or {}
    column = config.source_column
    options = _get_read_options(config, config.train, config.eval)
    rows, skipped_rows = load_examples(
        config.train, config.train_split, config, options, datasets.get(config.train)
    )
    config = config.resolve_format(isinstance(rows[0][column], list))
    hashes = SourceHashes.from_table(rows, column)
    if config.eval:
        options = _get_read_options(config, config.eval, config.train)
        eval_rows, skipped_eval_rows = load_examples(
            config.eval, config.eval_split, config, options, datasets.get(config.eval)
        )
        skipped_rows += skipped_eval_rows
        eval_hashes = SourceHashes.from_table(eval_rows, column)
        excluded_indices = np.arange(len(eval_rows))
        heldout_indices = _select_lowest_digests(eval_hashes, excluded_indices, config.eval_size)
        excess_count = len(eval_rows) - len(heldout_indices)
        skipped_rows[f"exceed data.eval_size={config.eval_size}"] = excess_count
    else:
        eval_rows = rows
        eval_hashes = hashes
        excluded_indices = heldout_indices = _select_heldout_rows(hashes, config.eval_size)
    heldout_hashes = eval_hashes.hashes_N[excluded_indices]
    is_trained_N = ~np.isin(hashes.hashes_N, heldout_hashes)
    duplicate_count = int((~is_trained_N).sum()) - (0 if config.eval else len(heldout_indices))
    skipped_rows["repeat a held-out source"] = duplicate_count
    overlaps_N = np.isin(hashes.hashes_N, eval_hashes.collect_hashes(excluded_indices))
    overlaps_N |= hashes.find_containing_rows(heldout_hashes)
    skipped_rows["overlap a held-out conversation"] = int((is_trained_N & overlaps_N).sum())
    train_indices = np.flatnonzero(~overlaps_N)
    if not len(train_indices):
        raise UserError(
            f"every source in {config.train} is held out, so none is left to train on. Add rows, "
            "lower data.eval_size, or use different sources in data.eval and data.train."
        )
    selected = _select_lowest_digests(hashes, train_indices, config.train_size)
    skipped_rows[f"exceed data.train_size={config.train_size}"] = len(train_indices) - len(selected)
    heldout = [eval_rows[index] for index in heldout_indices]
    trained_hashes = hashes.collect_hashes(selected)
    return DataSplits(rows.select_rows(selected), heldout, +skipped_rows, trained_hashes)


def _select_heldout_rows(hashes: SourceHashes, count: int | None) -> NDArray:
    """Return the indices of rows with distinct sources."""
    # Holding out a common opening, such as "Hi", would exclude every row that continues it.
    indices = np.flatnonzero(~np.isin(hashes.hashes_N, hashes.earlier_hashes_E))
    _, first_offsets, groups = np.unique(
        hashes.digests_N[indices], return_index=True, return_inverse=True
    )
    # A source is represented by its last row, in the position of its first.
    last_indices = np.zeros_like(first_offsets)
    np.maximum.at(last_indices, groups, indices)
    count = count or min(MAX_DEFAULT_EVAL_SIZE, max(2, len(first_offsets) // 10))
    return last_indices[:count][np.argsort(first_offsets[:count])]  # np.unique sorts by digest


def _select_lowest_digests(hashes: SourceHashes, indices: NDArray, count: int | None) -> NDArray:
    """Return `count` of the sorted `indices`. The selection does not depend on row order."""
    if count is None:
        return indices
    return np.sort(indices[np.argsort(hashes.digests_N[indices], kind="stable")[:count]])


def _get_read_options(config: DataConfig, name: str, other_name: str | None) -> ReadOptions:
    """data.name and data.revision are left to the other input if only that one can use them."""
    options = {field: getattr(config, field) for field in ReadOptions._fields}
    for selector in filter(options.get, SELECTOR_INPUTS):
        is_used_by_other = other_name and supports_selector(other_name, selector)
        if is_used_by_other and not supports_selector(name, selector):
            options[selector] = None
    return ReadOptions(**options)


def get_required_columns(config: DataConfig) -> list[str]:
    """Return the columns that the config expects in a file, for `read_rows`."""
    extracted = {name for pattern in config.extract.values() for name in pattern.groupindex}
    used = [config.source_column, *config.prompt_columns, config.reference_column]
    return [*config.extract, *(name for name in used if name and name not in extracted)]


def load_examples(
    dataset_name: str,
    split: str,
    config: DataConfig,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    dataset: InMemoryDataset | None = None,
) -> tuple[RowTable, SkippedRows]:
    """Return the usable rows, and the counts of the others."""
    rows = read_table(dataset_name, split, get_required_columns(config), options, dataset)
    needs_target = dataset_name == config.eval or not config.eval
    target_columns = [config.reference_column] if config.reference_column and needs_target else []
    min_length = config.min_source_characters
    max_length = config.max_source_characters or float("inf")
    skipped_rows = SkippedRows()
    rows, _ = _preprocess_table(rows, config, dataset_name, target_columns, skipped_rows)
    is_usable_N = np.zeros(len(rows), bool)
    for index, source in enumerate(rows.track_column(config.source_column, "Filtering rows")):
        length = len(get_source_text(source).strip())
        if length < min_length:
            skipped_rows[f"are shorter than data.min_source_characters={min_length}"] += 1
        elif length > max_length:
            skipped_rows[f"exceed data.max_source_characters={max_length}"] += 1
        else:
            is_usable_N[index] = True
    if not is_usable_N.any():
        raise UserError(
            f"no {config.source_column} in {dataset_name} has between {min_length} and "
            f"{max_length} characters. {format_skipped_rows(skipped_rows)}. Check "
            "data.source_column, data.min_source_characters and data.max_source_characters."
        )
    return rows.select_rows(is_usable_N), +skipped_rows


def preprocess_rows(
    rows: list[Row],
    config: DataConfig,
    dataset_name: str,
    extra_columns: Sequence[str] = (),
    skipped_rows: SkippedRows | None = None,
) -> list[Row | None]:
    """Apply data.extract, normalize column names and parse conversations.

    A row without a source becomes None, and is counted in `skipped_rows`.
    """
    skipped_rows = SkippedRows() if skipped_rows is None else skipped_rows
    table = TableWriter().write_rows(rows)
    table, indices_N = _preprocess_table(table, config, dataset_name, extra_columns, skipped_rows)
    examples = dict(zip(indices_N.tolist(), table, strict=True))
    return list(map(examples.get, range(len(rows))))


def _preprocess_table(
    rows: RowTable,
    config: DataConfig,
    dataset_name: str,
    extra_columns: Sequence[str],
    skipped_rows: SkippedRows,
) -> tuple[RowTable, NDArray]:
    """Return the preprocessed rows that have a source, and their indices in `rows`."""
    if not rows:
        raise UserError(f"{dataset_name} has no rows.")
    indices_N = np.arange(len(rows))
    for column, pattern in config.extract.items():
        rows = normalize_column_names(rows, [column], dataset_name)
        rows, is_matched_N = _extract_columns(rows, column, pattern)
        indices_N = indices_N[is_matched_N]
        skipped_rows[f"do not match data.extract.{column}"] += len(is_matched_N) - len(rows)
        if not rows:
            raise UserError(
                f"data.extract.{column} matches no row of {dataset_name}. Change the pattern."
            )
    source_column = config.source_column
    fields = [name for name in config.prompt_columns if name != source_column]
    columns = [source_column, *fields, *extra_columns]
    if "source_column" not in config.model_fields_set:
        _require_default_source_column(rows[0], source_column, dataset_name)
    rows = normalize_column_names(rows, columns, dataset_name, fields)
    _validate_column_case(rows, columns, dataset_name)
    config = config.resolve_format(detect_conversations(rows.iterate_column(source_column)))
    values = rows.track_column(source_column, "Parsing sources")
    sources: Iterator[Source] = (
        parse_source(value, config, f"row {index + 1} of {dataset_name}")
        for index, value in zip(indices_N.tolist(), values, strict=True)
    )
    if config.conversational:  # parsing leaves a text unchanged
        parsed = (row | {source_column: source} for row, source in zip(rows, sources, strict=True))
        rows = TableWriter().write_rows(parsed)
        sources = rows.iterate_column(source_column)
    has_source_N = np.array([bool(get_source_text(source).strip()) for source in sources])
    if empty_count := int((~has_source_N).sum()):
        skipped_rows[f"have an empty `{source_column}`"] += empty_count
    return rows.select_rows(has_source_N), indices_N[has_source_N]


def _extract_columns(
    rows: RowTable, column: str, pattern: re.Pattern[str]
) -> tuple[RowTable, NDArray]:
    """Return the rows that match, with the pattern's named groups, and the mask of those rows."""
    is_matched_N = np.zeros(len(rows), bool)

    def iterate_matches() -> Iterator[Row]:
        for index, row in enumerate(track_progress(rows, "Applying data.extract")):
            if match := pattern.search("" if row[column] is None else str(row[column])):
                is_matched_N[index] = True
                yield row | match.groupdict()

    return TableWriter().write_rows(iterate_matches()), is_matched_N


def parse_source(value: Any, config: DataConfig, location: str) -> Source:
    """Return messages if `config.conversational`, or else text. `location` names the row."""
    try:
        return _parse_source(value, config)
    except ValueError as error:
        raise UserError(
            f"{location} has {value!r:.60} in data.source_column={config.source_column}: {error}"
        ) from error


def _parse_source(value: Any, config: DataConfig) -> Source:
    if config.conversational:
        messages = parse_conversation(value)
        if not config.chat:
            raise ValueError("a conversation needs a chat template. Set data.chat=true.")
        return messages
    if isinstance(value, list):
        raise ValueError(
            "it must be text, since data.conversational=false or the training data is text. "
            "Write it as a string."
        )
    if not isinstance(value, str | None):
        raise ValueError("it must be text. Write it as a string, or remove the row.")
    return value or ""


def _require_default_source_column(row: Row, column: str, dataset_name: str) -> None:
    if not find_matching_columns(column, row):
        raise UserError(
            f"{dataset_name} has no column {column}. Set data.source_column to the column of the "
            f"prompts, with data.task=general unless they are to be summarized. "
            f"{format_suggestion(column, row)}"
        )


def _validate_column_case(rows: RowTable, columns: Sequence[str], dataset_name: str) -> None:
    """Rows from two exports may spell a column differently, and half would then appear empty."""
    for column in columns:
        for key in find_matching_columns(column, rows[0]):
            if key not in columns and any(row[key] and row[column] is None for row in rows):
                raise UserError(
                    f"some rows of {dataset_name} have {column}, and others {key!r}. Use one name."
                )
