import hashlib
import json
import os
import resource
import tempfile
import threading
from datetime import UTC, date, datetime
from decimal import Decimal
from io import StringIO
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import pytest
from rich.console import Console

from align.config.schema import DataConfig
from align.data import file_reader, table
from align.data.hashes import hash_source
from align.data.readers import read_rows
from align.data.splits import load_splits
from align.data.table import TableWriter
from align.errors import UserError
from align.utils import progress
from align.utils.console import log_to_console
from align.utils.files import write_jsonl

COLUMNS = {
    "text": ["", "é", None, "2020-01-01", "\0"],
    "surrogate": ["\ud83d", "a"],
    "numbers": [1, 2.5, True, None],
    "integers": [2**63 - 1, None, -1],
    "large integers": [2**70, 1],
    "floats": [float("nan"), -0.0, None, 0.1],
    "booleans": [True, None, False],
    "nested": [{"a": 1}, {"b": [1, "x"]}, (1, 2), {3: b"x"}],
    "dates": [date(2024, 2, 1), datetime(2024, 2, 1, tzinfo=UTC), Decimal("1.50")],
    "numpy": [np.str_("a"), np.float32(1)],
    "objects": [threading.Lock(), [object()]],  # their repr has their address
    "missing": [None],
}
ROWS = [{name: values[n % len(values)] for name, values in COLUMNS.items()} for n in range(30)]


@pytest.mark.parametrize("batch_row_count", [1, 4, 1024])
def test_values_keep_their_types_in_any_batch_size(monkeypatch, batch_row_count):
    monkeypatch.setattr(table, "BATCH_ROW_COUNT", batch_row_count)
    rows = TableWriter().write_rows(ROWS)
    indices = [29, 4, 7, 5, 0]

    assert repr(list(rows)) == repr([rows[index] for index in range(-30, 0)]) == repr(ROWS)
    assert repr(list(rows.select_rows(indices))) == repr([ROWS[index] for index in indices])
    assert repr(list(rows[3::7].iterate_column("nested"))) == repr(
        [r["nested"] for r in ROWS[3::7]]
    )


def test_slice_of_a_split_has_only_the_columns_of_its_rows(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [{"a": 1}] * 5 + [{"c": 3, "b": 2}] + [{"d": 4}])

    assert read_rows(str(tmp_path), "train[:5]") == [{"a": 1}] * 5
    assert repr(read_rows(str(tmp_path), "train[4:6]")[0]) == "{'a': 1, 'c': None, 'b': None}"


def test_temporary_file_has_no_name_and_closes_with_its_table(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def count_open_files():
        paths = Path(f"/proc/{os.getpid()}/fd").iterdir()
        return sum(path.resolve().parent == tmp_path for path in paths)

    rows = TableWriter().write_rows(ROWS)

    assert len(list(rows)) == len(ROWS)
    assert (list(tmp_path.iterdir()), count_open_files()) == ([], 1)
    assert not any(str(tmp_path) in region.path for region in psutil.Process().memory_maps())
    del rows
    assert count_open_files() == 0


def test_full_temporary_directory_error_names_tmpdir(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"post": "x" * 10**5}] * 20)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        with pytest.raises(UserError, match=r"^cannot write a temporary copy.*set TMPDIR"):
            read_rows(str(tmp_path / "a.jsonl"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_is_read_across_chunks(tmp_path, monkeypatch, indent):
    monkeypatch.setattr(file_reader, "JSON_CHUNK_CHARACTERS", 7)
    rows = [{"post": '}], "' * n, "tags": [{"n": n}]} for n in range(10)]
    path = tmp_path / "a.json"
    text = json.dumps(rows, indent=indent)
    path.write_text(f"\n{text}\n")
    assert read_rows(str(path)) == rows

    for invalid_text in (text[:-1], text[:-9], f"{text}]", f"{text[:-1]},]"):
        path.write_text(invalid_text)
        with pytest.raises(json.JSONDecodeError) as expected:
            json.loads(invalid_text)
        with pytest.raises(UserError, match=f"line {expected.value.lineno} is not valid JSON"):
            read_rows(str(path))


def test_source_hash_ignores_case_and_whitespace_in_any_script():
    for character, count in product([*map(chr, range(256)), *"’\u2003ЖΣ日"], [1, 2, 5]):
        text = f"{character * count}A {character * count}b{character * count}"
        expected = hashlib.sha256(" ".join(text.casefold().split()).encode()).hexdigest()[:16]

        assert hash_source(text) == expected


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_slow_loading_shows_progress(tmp_path, monkeypatch, is_terminal):
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"Post {n}"} for n in range(5)])

    def capture_output(interval_seconds):
        monkeypatch.setattr(progress, "BAR_INTERVAL_SECONDS", interval_seconds)
        monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", interval_seconds)
        console = Console(file=StringIO(), force_terminal=is_terminal, highlight=False)
        with log_to_console(console):
            load_splits(DataConfig(train=str(tmp_path / "a.jsonl")))
        return console.file.getvalue()

    monkeypatch.setenv("TERM", "xterm")
    assert capture_output(float("inf")) == ""
    assert ("4/5" if is_terminal else "Hashing sources: 4 of 5 rows") in capture_output(0)
