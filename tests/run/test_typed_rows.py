from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pyarrow as pa

from align.run.typed_rows import read_typed_rows, write_typed_rows
from align.utils.files import read_jsonl

ROW = {
    "date": date(2020, 1, 2),
    "text": "2020-01-02",
    "datetimes": [
        datetime(2020, 1, 2, 3, 4, 5, 6, tzinfo) for tzinfo in (None, UTC, ZoneInfo("Asia/Tokyo"))
    ],
    "nanoseconds": [
        pa.scalar(7, data_type).as_py()
        for data_type in (pa.timestamp("ns"), pa.timestamp("ns", "Asia/Tokyo"), pa.duration("ns"))
    ],
    "struct": {"time": time(1, 2), "duration": timedelta(-1, 2, 3), "price": Decimal("1.10")},
    "map": [("key", UUID(int=7))],
    "floats": [float("nan"), float("-inf"), 0.1],
    "bytes": b"\xff",
    "dicts": [{1: None}, {"$type": "date", "value": True}],
}


def test_values_keep_their_types_and_plain_file_stays_json(tmp_path):
    write_typed_rows(path := tmp_path / "heldout.jsonl", [ROW])

    assert repr(read_typed_rows(path)) == repr([ROW])
    assert read_jsonl(path)[0]["date"] == "2020-01-02"


def test_json_rows_need_no_second_file(tmp_path):
    rows = [{"text": "a", "values": [1, 0.5, None, {"b": True}]}]
    write_typed_rows(path := tmp_path / "heldout.jsonl", [ROW])
    write_typed_rows(path, rows)

    assert list(tmp_path.iterdir()) == [path]
    assert read_typed_rows(path) == rows
