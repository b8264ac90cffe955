import gzip
import json

import pytest

from align.utils.files import read_jsonl
from tests.utils import run_command

SOURCES = [f"café {letter * 5}" for letter in "abcdef"]


@pytest.fixture
def utf16_path(tmp_path):
    lines = ["post,chosen,rejected", *(f"{source},aa,b" for source in SOURCES), ",aa,b"]
    path = tmp_path / "posts.csv.gz"
    path.write_bytes(gzip.compress("\n".join(lines).encode("utf-16")))
    return path


def run_with_encoding(capsys, *arguments):
    assert "--data.encoding" in run_command(capsys, *arguments, status=2)
    return run_command(capsys, *arguments, "--data.encoding", "utf-16")


def test_check_counts_skipped_rows_by_reason(config_file, utf16_path, capsys):
    data_flags = "--data.train", utf16_path, "--data.eval_size", 2
    output = run_with_encoding(capsys, "check", config_file(), *data_flags)

    assert "Skipped 1 row: 1 has an empty `post`" in output


def test_audit_takes_data_encoding(config_file, utf16_path, capsys):
    arguments = "reward", "audit", config_file(), "--data", utf16_path, "--json"
    result = json.loads(run_with_encoding(capsys, *arguments))

    assert (result["examples"], result["left_out"]) == (6, 1)


def test_eval_takes_data_encoding(run_copy, utf16_path, capsys):
    output = run_with_encoding(capsys, "eval", run_copy, "--data", utf16_path)

    assert "Skipped 1 row: 1 has an empty `post`" in output


def test_generate_takes_data_encoding(trained_run, utf16_path, tmp_path, capsys):
    file_flags = "--input", utf16_path, "--output", tmp_path / "out.jsonl"
    run_with_encoding(capsys, "generate", trained_run(), "--slot", 0, *file_flags)

    assert [row["post"] for row in read_jsonl(tmp_path / "out.jsonl")] == [*SOURCES, None]
