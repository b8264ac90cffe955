"""A part's side of the scheduler protocol. Without a scheduler, `exclusive` is a no-op."""

import os
import pkgutil
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from multiprocessing.connection import Connection
from typing import Any

DRAIN_SECONDS = 0.5  # kernels that a suspended process has already queued still run
START_TIME = time.monotonic() - time.process_time()  # earlier imports are CPU-bound

_connection: Connection | None = None


class Message(Enum):
    ADMIT = auto()
    ACQUIRE = auto()
    RELEASE = auto()
    CLOCK = auto()
    RESULT = auto()
    EXIT = auto()


def _send_request(message: Message, payload: Any = None) -> Any:
    assert _connection
    _connection.send((message, payload))
    return _connection.recv()


@contextmanager
def exclusive() -> Iterator[None]:
    """Run a timed section while the scheduler suspends every other part."""
    if _connection is None:
        yield
        return
    _send_request(Message.ACQUIRE)
    time.sleep(DRAIN_SECONDS)
    try:
        yield
    finally:
        _send_request(Message.RELEASE)


def get_active_seconds() -> float:
    """Return the seconds since this process started, less the time suspended or waiting."""
    if _connection is None:
        return time.monotonic() - START_TIME
    return _send_request(Message.CLOCK)


def run_part(file_descriptor: int) -> None:
    """Import the part's target, wait for admission, and send each dict that it yields."""
    global _connection
    _connection = Connection(file_descriptor)
    error_message = None
    try:
        target, arguments = _connection.recv()
        function = pkgutil.resolve_name(target)
        _send_request(Message.ADMIT)
        for values in function(**arguments):
            _send_request(Message.RESULT, values)
    except Exception as error:
        traceback.print_exc()
        error_message = f"{type(error).__name__}: {error}"
    sys.stdout.flush()
    _connection.send((Message.EXIT, error_message))
    os._exit(0)  # interpreter shutdown would wait for threads and compile workers
