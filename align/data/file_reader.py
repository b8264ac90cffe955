"""Reads the rows of one file, in the format and compression that its suffixes name."""

import bz2
import codecs
import gzip
import json
import lzma
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import IO, Any, TextIO
from zipfile import ZipFile

lazy import pyarrow
lazy from pyarrow.parquet import ParquetFile

from align.data.arrow_file import open_temporary_file, wrap_temporary_write_errors
from align.data.csv_reader import read_csv
from align.data.options import ReadOptions, validate_size
lazy from align.data.arrow_reader import read_parquet

FORMAT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")
CHUNK_BYTES = 2**24
JSON_CHUNK_CHARACTERS = 2**20
ARRAY_START = re.compile(r"[ \t\n\r]*\[")
OBJECT_START = re.compile(r"[ \t\n\r]*(?=\{)")
ARRAY_SEPARATOR = re.compile(r"[ \t\n\r]*([,\]])")


def _open_zip_member(path: Path) -> IO[bytes]:
    with ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise ValueError(f"it holds {len(names)} files, not one. Extract it to a directory.")
        return archive.open(names[0])


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pyarrow.input_stream(path, compression="zstd"),
    ".zip": _open_zip_member,
}


def get_format_suffix(path: Path) -> str:
    """Return .jsonl for both a.jsonl and a.JSONL.gz."""
    return (Path(path.stem) if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def measure_content_size(path: Path) -> int:
    """Return the file's uncompressed size in bytes. Decompression stops at the size limit."""
    if (suffix := get_format_suffix(path)) not in FORMAT_SUFFIXES:
        raise ValueError(
            f"its suffix is not one of {', '.join(FORMAT_SUFFIXES)}, optionally followed by one "
            f"of {', '.join(DECOMPRESSORS)}. Convert or rename the file."
        )
    sizes = [path.stat().st_size, 0]
    if decompressor := DECOMPRESSORS.get(path.suffix.lower()):
        with decompressor(path) as stream:
            while chunk := stream.read(CHUNK_BYTES):
                sizes[1] += len(chunk)
                validate_size(sizes[1])
    if suffix == ".parquet":
        with _open_file(path) as file, ParquetFile(file) as parquet_file:
            groups = map(parquet_file.metadata.row_group, range(parquet_file.num_row_groups))
            sizes.append(sum(group.total_byte_size for group in groups))
    elif suffix == ".xlsx":
        with _open_file(path) as file, ZipFile(file) as archive:
            sizes.append(sum(member.file_size for member in archive.infolist()))
    return max(sizes)


def read_file(path: Path, columns: Sequence[str], options: ReadOptions) -> Iterator[Any]:
    """The caller validates `measure_content_size` first."""
    suffix = get_format_suffix(path)
    with _open_file(path) as file:
        if suffix == ".parquet":
            yield from read_parquet(file)
        elif suffix == ".xlsx":
            from align.data.xlsx_reader import read_xlsx  # only workbooks need openpyxl

            yield from read_xlsx(file, str(path), columns, options.name)
        elif suffix in (".csv", ".tsv"):
            with _decode_file(file, options.encoding, keep_newlines=True) as text_file:
                is_tsv = suffix == ".tsv"
                yield from read_csv(text_file, str(path), columns, options.csv_quoting, is_tsv)
        else:
            # `datasets` would parse "2020-01-01" as a datetime and round floats, but reward
            # functions must receive the columns unchanged.
            with _decode_file(file, options.encoding, keep_newlines=False) as text_file:
                yield from _read_json(text_file)


@contextmanager
def _open_file(path: Path) -> Iterator[IO[bytes]]:
    """Yield the uncompressed content, as a file that can seek."""
    if not (decompressor := DECOMPRESSORS.get(path.suffix.lower())):
        with path.open("rb") as file:
            yield file
        return
    with decompressor(path) as stream, open_temporary_file() as copy:
        while chunk := stream.read(CHUNK_BYTES):
            with wrap_temporary_write_errors():
                copy.write(chunk)
                copy.flush()
        copy.seek(0)
        yield copy


def _decode_file(file: IO[bytes], encoding: str, keep_newlines: bool) -> TextIOWrapper:
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        text_file = TextIOWrapper(file, codec, newline="" if keep_newlines else None)
    except LookupError as error:
        raise ValueError(
            f"data.encoding={encoding} is not a text encoding. Use utf-8, utf-16, cp1252 or "
            "another of Python's codecs."
        ) from error
    if "\0" in (start := text_file.read(4)):  # ASCII text in UTF-16 is also valid UTF-8
        raise UnicodeDecodeError(encoding, start.encode(), 0, 1, "NUL character")
    text_file.seek(0)
    return text_file


def _read_json(file: TextIO) -> Iterator[Any]:
    decoder = json.JSONDecoder(object_pairs_hook=_make_object)
    is_array = ARRAY_START.match(file.read(JSON_CHUNK_CHARACTERS))
    file.seek(0)
    return (_read_json_array if is_array else _read_json_lines)(file, decoder)


def _read_json_array(file: TextIO, decoder: json.JSONDecoder) -> Iterator[Any]:
    """Decode the objects of an array one at a time, since it may be a single line of gigabytes."""
    text = file.read(JSON_CHUNK_CHARACTERS)
    position = text.index("[") + 1
    row_count = 0
    while True:
        row = separator = None
        if start := OBJECT_START.match(text, position):
            with suppress(json.JSONDecodeError):
                row, end = decoder.raw_decode(text, start.end())
                separator = ARRAY_SEPARATOR.match(text, end)
        if separator:
            yield row
            row_count += 1
            position = separator.end()
            if separator[1] == "]":
                if not (text[position:] + file.read()).strip(" \t\n\r"):
                    return
                break
        elif chunk := file.read(max(JSON_CHUNK_CHARACTERS, len(text) - position)):
            text = text[position:] + chunk
            position = 0
        else:
            break
    # The array is empty or invalid. Decoding it whole gives the error and its line.
    file.seek(0)
    yield from islice(_read_json_lines(file, decoder), row_count, None)


def _read_json_lines(file: TextIO, decoder: json.JSONDecoder) -> Iterator[Any]:
    for line_number, line in enumerate(file, start=1):
        text = line.lstrip("\ufeff").strip()  # concatenated files keep their byte-order marks
        if is_array := text.startswith("["):
            text = line.lstrip("\ufeff") + file.read()
        try:
            if text:
                value = decoder.decode(text)
                yield from value if is_array else [value]
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {line_number + error.lineno - 1} is not valid JSON ({error.msg}: column "
                f"{error.colno}). Write one object per line, or one array of objects."
            ) from error


def _make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, value in pairs:
        if isinstance(value, str) and not value.isascii():
            # JSON can contain an unpaired surrogate, which no tokenizer accepts.
            value = value.encode(errors="replace").decode()
        if key in row and row[key] != value:
            raise ValueError(f"an object has two values for {key}, one {value!r:.60}. Remove one.")
        row[key] = value
    return row
