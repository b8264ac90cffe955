"""The options and limits that all readers share."""

from typing import Literal, NamedTuple

MAX_GIGABYTES = 4
MAX_COLUMNS = 2000
MAX_DEPTH = 64


class ReadOptions(NamedTuple):
    """The `data` settings of the same names. They describe one input, not every later one."""

    name: str | None = None
    revision: str | None = None
    encoding: str = "utf-8"
    csv_quoting: bool | None = None
    directory_reader: Literal["files", "datasets"] = "files"


DEFAULT_READ_OPTIONS = ReadOptions()


def validate_size(byte_count: int) -> None:
    if byte_count > MAX_GIGABYTES * 10**9:
        raise ValueError(
            "its uncompressed content is too large: rows are copied to TMPDIR, so the limit is "
            f"{MAX_GIGABYTES} GB. Save a sample of its rows, or only the columns that you use."
        )


def validate_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise ValueError(
            f"it has {column_count} columns, and the limit is {MAX_COLUMNS}. Remove unused ones."
        )
