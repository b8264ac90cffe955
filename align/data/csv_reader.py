"""Reads CSV and TSV files as exported by spreadsheets or written by hand.

The header determines the delimiter and the column count, and every later row must match it. A
sniffer does the opposite: it skips or merges rows until the rest are consistent, and loses data.
"""

import csv
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from io import TextIOWrapper
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from align.data.columns import find_matching_columns
from align.data.options import validate_column_count

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # for a single column, whose commas and semicolons are text
HEADER_SEARCH_ROWS = 20
BLANK_CHARACTERS = f"{DELIMITERS} \r\n"
CHUNK_CHARACTERS = 2**20

logger = logging.getLogger(__name__)


class CsvRecord(NamedTuple):
    delimiter: str
    line_number: int  # of its first line, starting at 1
    cells: list[str]


def read_csv(
    file: TextIOWrapper,
    file_name: str,
    columns: Sequence[str],
    quoting: bool | None = None,
    is_tsv: bool = False,
) -> Iterator[dict[str, str | None]]:
    """Yield the rows of a file opened with `newline=""`, with None for an empty cell.

    `quoting` is data.csv_quoting. An error about one row may be raised only after the last.
    """
    csv.field_size_limit(2**31 - 1)
    read_records = partial(
        _read_records, file, quoting=csv.QUOTE_NONE if quoting is False else csv.QUOTE_MINIMAL
    )
    samples = {
        delimiter: list(islice(filter(_has_text, read_records(delimiter)), HEADER_SEARCH_ROWS))
        for delimiter in DELIMITERS
    }
    if not any(samples.values()):
        return
    delimiter, header_line, cells = detect_header(chain(*samples.values()), columns)
    newline = _detect_newline(file)
    records = read_records(
        delimiter if len(cells) > 1 else NO_DELIMITER,
        header_line,
        strict=True,
        skipinitialspace=len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]),
    )
    header = next(records)
    names = make_column_names(header, columns)
    is_tsv = delimiter == "\t" if len(cells) > 1 else is_tsv
    # Commas are common in text, so in CSV a quote is ambiguous only if no cell needs one.
    is_ambiguous = quoting is None and (is_tsv or len(cells) > 1)
    first_record = quote_error = count_error = None
    for record in records:
        has_text = _has_text(record)
        if has_text and is_ambiguous:
            widths = _count_unquoted_cells(record)
            is_ambiguous = is_tsv or set(widths) == {len(record.cells)}
            quote_error = quote_error or _find_quote_error(record, widths)
        if record.cells == header.cells:  # concatenated files repeat the header
            continue
        row: dict[str, str | None] = dict.fromkeys(names)
        if has_text:
            first_record = first_record or record
            count_error = count_error or _find_cell_count_error(header, first_record, record)
            for name, cell in zip(names, record.cells, strict=False):
                row[name] = cell.replace(newline, "\n") or None
        yield row
    if is_ambiguous and quote_error:
        raise ValueError(quote_error)
    if any(find_matching_columns(column, header.cells) for column in columns) or not columns:
        if count_error:
            raise ValueError(count_error)
        warn_of_title_rows(file_name, header, samples[delimiter])


def _detect_newline(file: TextIOWrapper) -> str:
    """If all line endings are the same, those inside cells were converted with the rest."""
    file.seek(0)
    while file.newlines in (None, "\r", "\r\n") and file.read(CHUNK_CHARACTERS):
        pass
    return file.newlines if isinstance(file.newlines, str) else "\n"


def _read_records(
    file: TextIOWrapper, delimiter: str, first_line: int = 1, **dialect: Any
) -> Iterator[CsvRecord]:
    """Yield the records, starting at line `first_line`. A blank line is not a record."""
    file.seek(0)
    # Concatenated files keep their byte-order marks.
    lines = (line.removeprefix("\ufeff") for line in islice(file, first_line - 1, None))
    reader = csv.reader(lines, delimiter=delimiter, **dialect)
    line_number = first_line
    try:
        for cells in reader:
            if cells:
                yield CsvRecord(delimiter, line_number, cells)
            line_number = first_line + reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"the row on line {line_number} opens a quote that does not close at the end of a "
            'cell. Quote the whole cell, and double each quote inside it: "a ""b"" c". If the '
            "file never quotes cells, set data.csv_quoting to false."
        ) from error


def _has_text(record: CsvRecord) -> bool:
    return any(map(str.strip, record.cells, repeat(BLANK_CHARACTERS)))


def _split_lines(record: CsvRecord) -> list[str]:
    return record.delimiter.join(record.cells).replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _count_unquoted_cells(record: CsvRecord) -> list[int]:
    """Return the cell count of each non-blank line, if its quotes were literal."""
    return [line.count(record.delimiter) + 1 for line in _split_lines(record) if line.strip()]


def _find_quote_error(record: CsvRecord, widths: list[int]) -> str | None:
    """If the writer never quotes cells, two literal quotes can enclose several complete rows."""
    if len(widths) < 2 or min(widths) < len(record.cells):
        return None
    last_line = record.line_number + len(_split_lines(record)) - 1
    return (
        f"a quote opens on line {record.line_number} and closes on line {last_line}, but each of "
        f"those lines is also a complete row. Set data.csv_quoting to false to read {len(widths)} "
        "rows with literal quotes, or to true to read one row."
    )


def warn_of_title_rows(file_name: str, header: CsvRecord, records: list[CsvRecord]) -> None:
    if row_count := sum(record.line_number < header.line_number for record in records):
        logger.warning(
            f"{file_name}: line {header.line_number} is the header, so the text above it is "
            f"skipped ({row_count} row{'s' * (row_count > 1)})."
        )


def detect_header(records: Iterable[CsvRecord], columns: Sequence[str]) -> CsvRecord:
    """Return the first record with the most `columns`, rather than a title that matches one."""

    def rank_record(record: CsvRecord) -> tuple[int, bool, int, int]:
        match_count = sum(bool(find_matching_columns(name, record.cells)) for name in set(columns))
        filled_count = sum(bool(cell.strip()) for cell in record.cells)
        # If no record matches, the error is clearest about one that contains names, not prose.
        is_tabular = filled_count > 1 and (match_count > 0 or " " not in "".join(record.cells))
        return match_count, is_tabular, -record.line_number, len(record.cells)

    return max(records, key=rank_record)


def make_column_names(header: CsvRecord, columns: Sequence[str]) -> list[str]:
    """Return unique names: an empty or duplicate name gets a numeric suffix."""
    validate_column_count(len(header.cells))
    for column in columns:
        if len(find_matching_columns(column, header.cells)) > 1:
            raise ValueError(f"line {header.line_number} names two columns {column}. Rename one.")
    digit_count = len(str(len(header.cells) - 1))
    names = []
    name_counts = Counter[str]()
    for index, cell in enumerate(header.cells):
        base_name = cell.strip() or f"column{index:0{digit_count}}"
        name = base_name
        while name_counts[name.casefold()]:
            name = f"{base_name}_{name_counts[base_name.casefold()]}"
            name_counts[base_name.casefold()] += bool(name_counts[name.casefold()])
        name_counts[name.casefold()] += 1
        names.append(name)
    return names


def _find_cell_count_error(header: CsvRecord, first: CsvRecord, record: CsvRecord) -> str | None:
    """Allow only unambiguous mismatches: trailing delimiters in the header, or in every row."""
    width = len(header.cells)
    count = len(record.cells)
    if count == len(first.cells) and not any(record.cells[width:] + header.cells[count:]):
        return None
    invalid = record if count != width else first
    return (
        f"the header on line {header.line_number} has {width} cells, but the row on line "
        f"{invalid.line_number} has {len(invalid.cells)}. Write one cell per column, and "
        f"quote a cell that contains {header.delimiter!r} or a line break."
    )
