"""Reads one sheet of an Excel workbook. The header is found as in a CSV file."""

import re
import warnings
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from itertools import islice
from typing import IO, Any

from openpyxl import load_workbook
from openpyxl.styles.numbers import is_datetime
from openpyxl.utils.escape import unescape

from align.data.columns import find_matching_columns
from align.data.csv_reader import (
    HEADER_SEARCH_ROWS,
    CsvRecord,
    detect_header,
    make_column_names,
    warn_of_title_rows,
)
from align.data.options import validate_column_count
from align.errors import format_suggestion


def read_xlsx(
    file: IO[bytes], file_name: str, columns: Sequence[str], sheet_name: str | None
) -> Iterator[dict[str, Any]]:
    """The cells of `columns` become text, since a spreadsheet stores a typed 5 as a number."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of unread features
        try:
            workbook = load_workbook(file, read_only=True, data_only=True)
            formula_workbook = load_workbook(file, read_only=True)
        except (KeyError, TypeError) as error:
            raise ValueError(f"it is not a valid workbook ({error}). Save it again.") from error
        sheets = {sheet.title: sheet for sheet in workbook.worksheets}
        if sheet_name is not None and sheet_name not in sheets:
            suggestion = format_suggestion(sheet_name, sheets)
            raise ValueError(f"data.name={sheet_name} is not one of its sheets. {suggestion}")
        visible_names = [name for name, sheet in sheets.items() if sheet.sheet_state == "visible"]
        samples = {
            name: records
            for name in ([sheet_name] if sheet_name else visible_names)
            if (records := list(islice(_read_records(sheets[name]), HEADER_SEARCH_ROWS)))
        }
        if not samples:
            return
        headers = {name: detect_header(records, columns) for name, records in samples.items()}
        name = _select_sheet(headers, columns)
        header = headers[name]
        warn_of_title_rows(file_name, header, samples[name])
        yield from _read_rows(sheets[name], formula_workbook[name], header, columns)


def _select_sheet(headers: dict[str, CsvRecord], columns: Sequence[str]) -> str:
    """Return the only sheet that has the first of `columns` that any sheet has."""
    candidates = (
        [name for name, header in headers.items() if find_matching_columns(column, header.cells)]
        for column in columns
    )
    names = next(filter(None, candidates), list(headers))
    if len(names) > 1:
        raise ValueError(f"it has the sheets {', '.join(names)}. Set data.name to one of them.")
    return names[0]


def _iterate_cells(sheet: Any) -> Iterator[Sequence[Any]]:
    sheet.reset_dimensions()  # some writers declare too few rows, and the rest would be lost
    return sheet.iter_rows()


def _read_records(sheet: Any) -> Iterator[CsvRecord]:
    for row_number, cells in enumerate(_iterate_cells(sheet), start=1):
        if texts := _format_values([_get_value(cell) for cell in cells]):
            yield CsvRecord("", row_number, texts)


def _read_rows(
    sheet: Any, formula_sheet: Any, header: CsvRecord, columns: Sequence[str]
) -> Iterator[dict[str, Any]]:
    names = make_column_names(header, columns)
    text_names = {name for column in columns for name in find_matching_columns(column, names)}
    cell_rows = zip(_iterate_cells(sheet), _iterate_cells(formula_sheet), strict=True)
    for cells, formula_cells in islice(cell_rows, header.line_number, None):
        for name, cell, formula_cell in zip(names, cells, formula_cells, strict=False):
            if name in text_names:
                _validate_cell(cell, formula_cell)
        values = [_get_value(cell) for cell in cells]
        texts = _format_values(values)
        if len(texts) > len(names):  # columns without a header
            validate_column_count(len(texts))
            names += [f"column{index}" for index in range(len(names), len(texts))]
        if texts and texts != header.cells:
            yield dict.fromkeys(names) | {
                name: text if name in text_names else value
                for name, value, text in zip(names, values, texts, strict=False)
                if text
            }


def _validate_cell(cell: Any, formula_cell: Any) -> None:
    if cell.data_type == "e":
        raise ValueError(f"cell {cell.coordinate} has the error {cell.value}. Fix or clear it.")
    if formula_cell.data_type == "f" and cell.value is None and cell.data_type != "str":
        raise ValueError(
            f"cell {cell.coordinate} is the formula {formula_cell.value!r:.60}, with no saved "
            "result. Store it as text, or recalculate and save the file in a spreadsheet program."
        )


def _get_value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return unescape(value)  # such as _x000D_, a carriage return
    is_midnight = isinstance(value, datetime) and value.time() == time()
    if is_midnight and is_datetime(cell.number_format.lower()) == "date":
        return value.date()
    if type(value) is int and re.fullmatch("00+", cell.number_format):  # such as a postal code
        return str(value).zfill(len(cell.number_format))
    return value


def _format_values(values: list[Any]) -> list[str]:
    """Return the values as text, without trailing empty cells."""
    texts = ["" if value is None else str(value) for value in values]
    while texts and not texts[-1].strip():
        texts.pop()
    return texts
