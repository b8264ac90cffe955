"""Logs each step's metrics to accelerate's trackers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from accelerate import Accelerator
from accelerate.tracking import get_available_trackers
from accelerate.utils import patch_environment

from align.config.parser import flatten_dict
from align.config.schema import Config
from align.errors import UserError
from align.run.directory import RunDirectory


def validate_trackers(config: Config) -> None:
    """accelerate silently skips a tracker that is not installed."""
    available = list(map(str, get_available_trackers()))
    for name in set(config.runtime.trackers) - set(available):
        raise UserError(
            f"runtime.trackers names {name}, which is not an installed tracker of accelerate "
            f"(installed: {', '.join(available) or 'none'}). Install it, for example with "
            "`pip install tensorboard`, or remove it."
        )


@contextmanager
def open_trackers(config: Config, run: RunDirectory) -> Iterator[Callable[[dict[str, Any]], None]]:
    if not config.runtime.trackers:
        yield lambda record: None
        return
    with patch_environment(accelerate_use_fsdp="false"):  # this Accelerator prepares no model
        accelerator = Accelerator(
            log_with=list(config.runtime.trackers), project_dir=run.trackers_directory
        )
    accelerator.init_trackers(run.name)
    try:
        yield lambda record: accelerator.log(_flatten_to_scalars(record), step=record["step"])
    finally:
        for tracker in accelerator.trackers:  # `end_training` would also destroy the process group
            tracker.finish()


def _flatten_to_scalars(record: dict[str, Any]) -> dict[str, float]:
    scalars: dict[str, float] = {}
    for key, value in flatten_dict(record).items():
        if np.ndim(value):
            scalars |= {f"{key}/slot-{slot}": float(item) for slot, item in enumerate(value)}
        elif value is not None:
            scalars[key] = float(value)
    return scalars
