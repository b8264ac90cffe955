"""The result of `align.train`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from align.run.directory import RunDirectory


class Run(RunDirectory):
    """A run directory, with the reward functions that its config.yaml holds only by name."""

    __slots__ = ("functions",)  # `RunDirectory` treats every value of vars(self) as a path

    def __init__(self, path: Path, functions: dict[str, Callable[..., Any]]) -> None:
        super().__init__(path)
        self.functions = functions  # by dotted key
