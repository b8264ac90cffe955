"""The settings of a scope conversion. The command line reads them without importing torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from align.data.options import DEFAULT_READ_OPTIONS, ReadOptions

DEFAULT_MAX_KL = 0.05  # nats per completion
DEFAULT_MAX_STEPS = 2000


class ConversionOptions(NamedTuple):
    data: Path | Sequence[dict[str, Any]] | None = None  # by default, the run's training data
    max_kl: float = DEFAULT_MAX_KL
    max_steps: int = DEFAULT_MAX_STEPS
    device: str | None = None
    read_options: ReadOptions = DEFAULT_READ_OPTIONS


DEFAULT_CONVERSION_OPTIONS = ConversionOptions()
