"""Numbers as text, for messages, tables and reports."""

from collections.abc import Iterable
from pathlib import Path

from align.utils.statistics import ConfidenceInterval


def format_weights(weights: Iterable[float]) -> str:
    return "/".join(f"{weight:.2f}" for weight in weights)


def format_number(value: float | None) -> str:
    """Format with about three significant digits, or as a dash if `value` is None or NaN."""
    if value is None or value != value:
        return "–"
    magnitude = abs(value)
    if not 1e-3 <= magnitude < 1e6 and magnitude > 1e-9:
        return f"{value:.2g}"
    decimals = 3 if magnitude < 1 else 2 if magnitude < 10 else 1 if magnitude < 1000 else 0
    return f"{value:z.{decimals}f}"


def format_interval(interval: ConfidenceInterval) -> str:
    return f"{format_number(interval['low'])} to {format_number(interval['high'])}"


def format_path_argument(path: Path | str) -> str:
    """Return `path` in a form that a command does not parse as a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


TEMPLATE_FILTERS = {
    "format_number": format_number,
    "format_interval": format_interval,
    "format_weights": format_weights,
}
