"""Atomic file writes, I/O error messages, and JSON and CSV serialization."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from align.errors import UserError

# Matches the start of a spreadsheet formula, but not a signed number.
FORMULA_PATTERN = re.compile(r"\s*([=@]|[+-](?!\d+(\.\d+)?([eE][+-]?\d+)?$))")


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[Path]:
    """Convert a failure to read or parse one of a run's files to a UserError."""
    try:
        yield path
    except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
        raise UserError(
            f"{path} is missing or corrupt ({error}). Restore it; or delete the run's front.json "
            "and train again, which regenerates the results from the last checkpoint."
        ) from error


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot write {path}: {error}. Previously saved files are intact: free some space or "
            "fix the cause, then rerun the command."
        ) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it is completely written."""
    temporary_path = path.with_name(f".{path.name}.partial")
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def require_empty_directory(path: Path) -> None:
    """A directory that does not exist counts as empty."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} is not empty. Set --to to a new or empty directory.")


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode())


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, "".join(to_json(row) + "\n" for row in rows))


def read_jsonl(path: Path) -> list[Any]:
    with wrap_read_errors(path):
        return [json.loads(line) for line in path.read_bytes().splitlines()]


def format_csv_row(cells: Iterable[Any], delimiter: str = ",") -> str:
    """Return one CSV line. Text that a spreadsheet would evaluate gets a leading apostrophe."""
    values = (to_json(c) if isinstance(c, dict | list) else c for c in _to_builtin(list(cells)))
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerow(
        f"'{value}" if isinstance(value, str) and FORMULA_PATTERN.match(value) else value
        for value in values
    )
    return buffer.getvalue()


def to_json(value: Any, indent: int | None = None) -> str:
    """Return strict JSON, with arrays as lists and NaN and inf as null."""
    return json.dumps(_to_builtin(value), indent=indent, default=str, allow_nan=False)


def _to_builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_builtin(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
