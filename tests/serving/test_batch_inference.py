import csv

import pytest

import align
from align.utils.files import read_jsonl, write_jsonl
from tests import letter_count_task
from tests.utils import run_command

ROWS = [
    {"Post": source, "id": index, "completion": "=original"}
    for index, source in enumerate(letter_count_task.SOURCES[:9])
]
ROWS[4]["Post"] = ""


@pytest.fixture
def run_generate(trained_run, tmp_path, capsys):
    write_jsonl(tmp_path / "in.jsonl", ROWS)

    def generate_to(name, *arguments, status=0):
        file_flags = "--input", tmp_path / "in.jsonl", "--output", tmp_path / name
        return run_command(
            capsys,
            "generate",
            trained_run(),
            *file_flags,
            "--position",
            0.3,
            *arguments,
            status=status,
        )

    return generate_to


def test_output_keeps_columns_and_matches_python_api(run_generate, trained_run, tmp_path):
    assert "1 have no source text" in run_generate("out.jsonl")
    run_generate("out.csv")
    rows = read_jsonl(tmp_path / "out.jsonl")
    with (tmp_path / "out.csv").open(newline="") as csv_file:
        csv_rows = list(csv.DictReader(csv_file))

    assert [(row["Post"], row["id"]) for row in rows] == [(row["Post"], row["id"]) for row in ROWS]
    assert [row["completion"] for row in rows[:5]] == [
        *align.load(trained_run()).generate(letter_count_task.SOURCES[:4], position=0.3),
        None,
    ]
    assert {row["input_completion"] for row in rows} == {"=original"}
    assert {row["input_completion"] for row in csv_rows} == {"'=original"}
    assert csv_rows[0]["completion"].removeprefix("'") == rows[0]["completion"]


@pytest.mark.parametrize("name", ["out.jsonl", "out.tsv"])
def test_resume_from_partial_line_gives_same_file(run_generate, tmp_path, name):
    run_generate(name)
    output = tmp_path / name
    journal = tmp_path / f".{name}.journal"
    expected = output.read_bytes()
    lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines[:4]) + lines[4][:3])
    output.write_bytes(expected[:150])
    run_generate(name)
    assert output.read_bytes() == expected

    run_generate(name)
    assert output.read_bytes() == expected


def test_existing_output_is_not_overwritten_or_mixed(run_generate, tmp_path):
    run_generate("out.jsonl")
    assert "started with a different seed" in run_generate("out.jsonl", "--seed", 1, status=2)
    with (tmp_path / "out.jsonl").open("a") as file:
        file.write("my note\n")

    assert "was modified after" in run_generate("out.jsonl", status=2)
    write_jsonl(tmp_path / "other.jsonl", ROWS)
    assert "already exists" in run_generate("other.jsonl", status=2)
    assert "must end in" in run_generate("out.xlsx", status=2)
    assert read_jsonl(tmp_path / "in.jsonl") == ROWS
    assert (tmp_path / "out.jsonl").read_text().endswith("my note\n")


def test_invalid_last_row_is_rejected_before_writing(run_copy, tmp_path, capsys):
    config = run_copy / "config.yaml"
    config.write_text(config.read_text().replace("Summarize: {post}", "{title}: {post}"))
    rows = [{"title": "A", "post": "word " * 3000}] + [{"title": "A", "post": "b"}] * 300
    file_flags = "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"
    arguments = "generate", run_copy, *file_flags, "--slot", 0, "--max-new-tokens", 1
    write_jsonl(tmp_path / "in.jsonl", [*rows, {"title": "long " * 3000, "post": "the last"}])

    assert "the last" in run_command(capsys, *arguments, status=2)
    assert not (tmp_path / "out.jsonl").exists()
    write_jsonl(tmp_path / "in.jsonl", rows)
    assert "1 prompts were truncated" in run_command(capsys, *arguments)


def test_output_must_differ_from_input(run_generate, tmp_path):
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "in.jsonl")

    for name in ("in.jsonl", "link.jsonl"):
        assert "are the same file" in run_generate(name, status=2)
    assert "is inside --input" in run_generate("out.jsonl", "--input", tmp_path, status=2)
    assert read_jsonl(tmp_path / "in.jsonl") == ROWS


def test_input_is_read_in_the_given_encoding(run_generate, tmp_path):
    (tmp_path / "in.csv").write_text("post\nThe café closed.\n", encoding="cp1252")
    run_generate("out.jsonl", "--input", tmp_path / "in.csv", "--data.encoding", "cp1252")

    assert [row["post"] for row in read_jsonl(tmp_path / "out.jsonl")] == ["The café closed."]
