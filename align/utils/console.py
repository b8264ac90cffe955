"""Printing to a terminal or to a log file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table

LOG_WIDTH = 200  # a pipe has no width of its own, and rich would truncate numbers at 80 columns


def make_console(visible: bool = True) -> Console:
    width = None if Console().is_terminal else LOG_WIDTH
    return Console(quiet=not visible, markup=False, highlight=False, emoji=False, width=width)


def make_table(first_header: str, *headers: str) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(first_header, overflow="fold")
    for header in headers:
        table.add_column(header, justify="right", overflow="fold")
    return table


class ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        self.console.print(record.getMessage(), soft_wrap=True)


@contextmanager
def log_to_console(console: Console) -> Iterator[None]:
    """Print the package's progress messages on `console`, and nowhere else."""
    logger = logging.getLogger("align")
    handler = ConsoleHandler(console)
    level = logger.level
    propagate = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
