"""Stores rows as JSON Lines without changing the types of their values.

Rewards must receive the same dates, decimals and bytes in `align eval` as in training. The file
itself stays plain JSON; if that loses a type, a second file holds the rows with type tags.
"""

import math
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

lazy import pyarrow

from align.data.readers import Row
from align.utils.files import read_jsonl, wrap_read_errors, write_jsonl

TYPE_KEY = "$type"


def _encode_datetime(value: Any) -> list[Any]:
    if hasattr(value, "nanosecond"):  # the pandas.Timestamp that pyarrow returns for that unit
        return [value.value, pyarrow.scalar(value).type.tz]
    return [value.isoformat(), getattr(value.tzinfo, "key", None)]


def _decode_datetime(parts: list[Any]) -> datetime:
    instant, zone = parts
    if isinstance(instant, int):
        return pyarrow.scalar(instant, pyarrow.timestamp("ns", zone)).as_py()
    value = datetime.fromisoformat(instant)
    return value.astimezone(ZoneInfo(zone)) if zone else value


def _encode_timedelta(value: Any) -> int | list[int]:
    if hasattr(value, "nanoseconds"):  # a pandas.Timedelta
        return value.value
    return [value.days, value.seconds, value.microseconds]


def _decode_timedelta(value: int | list[int]) -> timedelta:
    if isinstance(value, int):
        return pyarrow.scalar(value, pyarrow.duration("ns")).as_py()
    return timedelta(*value)


# By tag: the type, its encoder and its decoder. A subclass precedes its base class.
CODECS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "datetime": (datetime, _encode_datetime, _decode_datetime),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "timedelta": (timedelta, _encode_timedelta, _decode_timedelta),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "float": (float, str, float),
    "tuple": (tuple, list, tuple),
    "dict": (dict, lambda value: [list(item) for item in value.items()], dict),
}


def write_typed_rows(path: Path, rows: list[Row]) -> None:
    write_jsonl(path, rows)
    encoded_rows = _encode_value(rows)
    if encoded_rows == rows:
        _get_typed_path(path).unlink(missing_ok=True)
    else:
        write_jsonl(_get_typed_path(path), encoded_rows)


def read_typed_rows(path: Path) -> list[Row]:
    if not (typed_path := _get_typed_path(path)).exists():
        return read_jsonl(path)
    with wrap_read_errors(typed_path):
        return _decode_value(read_jsonl(typed_path))


def _get_typed_path(path: Path) -> Path:
    return path.with_suffix(".typed.jsonl")


def _encode_value(value: Any) -> Any:
    match value:
        case list():
            return list(map(_encode_value, value))
        case dict() if all(isinstance(key, str) and key != TYPE_KEY for key in value):
            return {key: _encode_value(item) for key, item in value.items()}
        case float() if math.isfinite(value):
            return value
    for tag, (value_type, encode, _) in CODECS.items():
        if isinstance(value, value_type):
            return {TYPE_KEY: tag, "value": _encode_value(encode(value))}
    return value


def _decode_value(value: Any) -> Any:
    match value:
        case list():
            return list(map(_decode_value, value))
        case dict() if TYPE_KEY in value:
            _, _, decode = CODECS[value[TYPE_KEY]]
            return decode(_decode_value(value["value"]))
        case dict():
            return {key: _decode_value(item) for key, item in value.items()}
    return value
