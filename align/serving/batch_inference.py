"""`align generate`: a completion for every row of a file, appended as soon as it is ready.

A hidden journal beside the output holds the settings and the completions so far. It determines the
output, so a process that was killed in the middle of a line resumes from that byte.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from align.data.options import DEFAULT_READ_OPTIONS, ReadOptions
from align.data.readers import Row, read_rows
from align.data.splits import get_required_columns, preprocess_rows
from align.errors import UserError
from align.run.trained_front import TrainedFront
from align.serving.llm import FrontLLM
from align.utils.files import format_csv_row, to_json, wrap_write_errors, write_jsonl

DELIMITERS = {".jsonl": None, ".ndjson": None, ".csv": ",", ".tsv": "\t"}


class RowCounts(NamedTuple):
    total: int
    without_source: int
    truncated: int  # among the rows that this call completed


def generate_file(
    trained_front: TrainedFront,
    input_path: Path,
    output_path: Path,
    device: str | None = None,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    **settings: Any,
) -> RowCounts:
    """`settings` are the keywords of `FrontLLM.generate`."""
    _validate_output_path(output_path, input_path)
    data_config = trained_front.config.data
    columns = get_required_columns(data_config)
    rows = read_rows(str(input_path.resolve()), columns=columns, options=read_options)
    examples = preprocess_rows(rows, data_config, str(input_path))
    preference_K = trained_front.resolve_preference(
        *(settings.get(key) for key in ("preference", "position", "slot"))
    )
    header = {
        "run": _hash_json(trained_front.run.read_front()),
        "input": _hash_json(rows),
        "preference": preference_K.tolist(),
        **{key: settings.get(key) for key in ("seed", "temperature", "max_new_tokens")},
    }
    journal_path = output_path.with_name(f".{output_path.name}.journal")
    with _lock_output(output_path):
        saved = _read_journal(journal_path, output_path, header)
        expected = b"".join(
            _format_row(output_path, rows, index, text) for index, text in enumerate(saved)
        )
        written = output_path.read_bytes() if output_path.exists() else b""
        if not expected.startswith(written):
            raise UserError(
                f"{output_path} was modified after it was written. Choose another --output."
            )
        indices = range(len(saved), len(rows))
        pending = {index: example for index in indices if (example := examples[index])}
        completions, truncated_count = _start_generation(trained_front, device, pending, settings)
        write_jsonl(journal_path, [header, *saved])
        with (
            wrap_write_errors(output_path),
            journal_path.open("ab") as journal_file,
            output_path.open("ab") as output_file,
            _make_progress_bar() as progress,
        ):
            _append_bytes(output_file, expected[len(written) :])
            for index in progress.track(indices, len(rows), len(saved), description="Generating"):
                text = next(completions) if index in pending else None
                _append_bytes(journal_file, f"{to_json(text)}\n".encode())
                _append_bytes(output_file, _format_row(output_path, rows, index, text))
    return RowCounts(len(rows), examples.count(None), truncated_count)


def _validate_output_path(output_path: Path, input_path: Path) -> None:
    if output_path.exists() and input_path.exists() and output_path.samefile(input_path):
        raise UserError(
            f"--output {output_path} and --input {input_path} are the same file. "
            "Choose another --output."
        )
    if input_path.resolve() in output_path.resolve().parents:
        raise UserError(
            f"--output {output_path} is inside --input {input_path}, so a later run would read it "
            "as input. Choose an --output outside that directory."
        )
    if output_path.suffix.lower() not in DELIMITERS:
        raise UserError(f"--output {output_path} must end in one of {', '.join(DELIMITERS)}.")


def _start_generation(
    trained_front: TrainedFront,
    device: str | None,
    examples: dict[int, Row],
    settings: dict[str, Any],
) -> tuple[Iterator[str], int]:
    """Return the completions' iterator, and the count of truncated prompts.

    All examples are validated first: fixing one later would change the journal's input hash.
    """
    if not examples:
        return iter(()), 0
    llm = FrontLLM(trained_front, device)
    prompts = llm.prompt_encoder.encode(list(examples.values()))
    completions = llm.complete_prompts(dict(zip(examples, prompts, strict=True)), **settings)
    return completions, sum(prompt.is_truncated for prompt in prompts)


def _hash_json(value: Any) -> str:
    return hashlib.sha256(to_json(value).encode()).hexdigest()


def _make_progress_bar() -> Progress:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(*columns, console=Console(stderr=True))


def _append_bytes(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()


@contextmanager
def _lock_output(path: Path) -> Iterator[None]:
    try:
        lock = FileLock(path.with_name(f".{path.name}.lock")).acquire(blocking=False)
    except Timeout as error:
        raise UserError(f"another process is writing {path}. Wait for it to exit.") from error
    with lock:
        yield


def _read_journal(path: Path, output_path: Path, header: dict[str, Any]) -> list[str | None]:
    """Return the saved completions. Deleting the output restarts generation."""
    if not output_path.exists() or not output_path.stat().st_size:
        return []
    try:
        saved_header, *completions = map(json.loads, path.read_bytes().split(b"\n")[:-1])
    except (FileNotFoundError, ValueError) as error:
        raise UserError(
            f"{output_path} already exists, with no valid journal to resume from. Delete it, or "
            "choose another --output."
        ) from error
    if changed_key := next((key for key in header if header[key] != saved_header[key]), None):
        hint = " or step (see the run's snapshots/)" if changed_key == "run" else ""
        raise UserError(
            f"{output_path} was started with a different {changed_key}{hint}. Use the same one to "
            "resume, delete the file, or choose another --output."
        )
    return completions


def _format_row(output_path: Path, rows: list[Row], index: int, completion: str | None) -> bytes:
    renamed_column = "input_completion"  # for the input's own `completion` column
    while renamed_column in rows[index]:
        renamed_column = f"input_{renamed_column}"
    row = {renamed_column if k == "completion" else k: value for k, value in rows[index].items()}
    row["completion"] = completion
    if delimiter := DELIMITERS[output_path.suffix.lower()]:
        header = "" if index else format_csv_row(row, delimiter)
        return (header + format_csv_row(row.values(), delimiter)).encode()
    return f"{to_json(row)}\n".encode()
