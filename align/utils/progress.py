"""Progress of a loop over rows. A loop that ends within its first interval prints nothing."""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Sized

lazy from rich.console import Console
lazy from rich.progress import MofNCompleteColumn, Progress

lazy from align.utils.console import ConsoleHandler

BAR_INTERVAL_SECONDS = 0.5
LOG_INTERVAL_SECONDS = 10.0  # without a terminal


def track_progress[Item](
    items: Iterable[Item], description: str, total: int | None = None
) -> Iterator[Item]:
    """Yield `items`, with a progress bar on a terminal, or else a periodic log line."""
    total = len(items) if isinstance(items, Sized) else total
    progress = None
    update_time = log_time = time.monotonic()
    try:
        for count, item in enumerate(items):
            if (now := time.monotonic()) - update_time >= BAR_INTERVAL_SECONDS:
                update_time = now
                progress = progress or _start_progress(description, total)
                if not progress.disable:
                    progress.update(progress.task_ids[0], completed=count, refresh=True)
                elif now - log_time >= LOG_INTERVAL_SECONDS:
                    log_time = now
                    suffix = "" if total is None else f" of {total}"
                    progress.console.print(f"{description}: {count}{suffix} rows", soft_wrap=True)
            yield item
    finally:
        if progress and not progress.disable:
            progress.stop()


def _start_progress(description: str, total: int | None) -> Progress:
    # Live displays nest only on one console, so use that of `log_to_console` if it is active.
    handlers = logging.getLogger("align").handlers
    consoles = [handler.console for handler in handlers if isinstance(handler, ConsoleHandler)]
    is_quiet = os.environ.get("RANK", "0") != "0"
    console = consoles[0] if consoles else Console(stderr=True, quiet=is_quiet, highlight=False)
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    progress.add_task(description, total=total)
    progress.start()
    return progress
