"""Arrow record batches in a temporary file, which is read through a memory map."""

import mmap
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

lazy import pyarrow

from align.errors import UserError


@contextmanager
def wrap_temporary_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot write a temporary copy of the data in {tempfile.gettempdir()}: {error}. Free "
            "some space, or set TMPDIR to a directory on another disk."
        ) from error


@contextmanager
def open_temporary_file() -> Iterator[IO[bytes]]:
    """The file has no name, so the operating system deletes it even if the process is killed."""
    with wrap_temporary_write_errors():
        file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # after a failed write, closing flushes the buffer and fails again
            file.close()


class ArrowFile:
    """Each batch is an IPC stream with its own schema."""

    def __init__(self) -> None:
        stack = ExitStack()
        self._file = stack.enter_context(open_temporary_file())
        self._offsets: list[int] = []
        weakref.finalize(self, stack.close)

    def append_batch(self, batch: pyarrow.RecordBatch) -> int:
        """Return the batch's index."""
        self._offsets.append(self._file.tell())
        with wrap_temporary_write_errors():
            with pyarrow.ipc.new_stream(self._file, batch.schema) as writer:
                writer.write_batch(batch)
            self._file.flush()
        return len(self._offsets) - 1

    def read_batch(self, index: int) -> pyarrow.RecordBatch:
        """The mapping is released with the batch, so a scan does not accumulate resident pages."""
        return self._read_batches([self._offsets[index]])[0]

    def read_table(self) -> pyarrow.Table:
        """Return all batches, without a copy. There must be at least one, and one schema."""
        return pyarrow.Table.from_batches(self._read_batches(self._offsets))

    def _read_batches(self, offsets: list[int]) -> list[pyarrow.RecordBatch]:
        buffer = pyarrow.py_buffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        return [pyarrow.ipc.open_stream(buffer[offset:]).read_next_batch() for offset in offsets]
