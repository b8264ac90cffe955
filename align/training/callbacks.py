"""User code that observes a run, and may stop it. Only the main process calls it."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from align.errors import UserError
from align.run.directory import RunDirectory


@dataclass
class TrainingProgress:
    run: RunDirectory
    step: int  # the number of completed steps
    total_steps: int
    round_number: int  # 0 is the warm-up
    metrics: dict[str, Any]  # the step's line of metrics.jsonl, with arrays in place of lists
    should_stop: bool = False

    def request_stop(self) -> None:
        """Save a checkpoint and return from `align.train`. The same call resumes the run."""
        self.should_stop = True


class Callback:
    """Override any of these methods."""

    def on_step_end(self, progress: TrainingProgress) -> None:
        """Called after each step."""

    def on_round_end(self, progress: TrainingProgress) -> None:
        """Called after `on_step_end` for the last step of the warm-up and of each round."""

    def on_train_end(self, run: RunDirectory) -> None:
        """Called before `align.train` returns. After a stop, `run.is_finished()` is false."""


class StepCallback(Callback):
    def __init__(self, function: Callable[[TrainingProgress], object]) -> None:
        self.function = function

    def on_step_end(self, progress: TrainingProgress) -> None:
        self.function(progress)


type Callbacks = Sequence[Callback | Callable[[TrainingProgress], object]]


class CallbackHandler:
    def __init__(self, callbacks: Callbacks) -> None:
        if not isinstance(callbacks, Sequence):
            raise UserError(f"callbacks={callbacks!r:.60} must be a list.")
        for index, callback in enumerate(callbacks):
            is_function = callable(callback) and not isinstance(callback, type)
            if not (is_function or isinstance(callback, Callback)):
                raise UserError(
                    f"callbacks[{index}]={callback!r:.80} must be an instance of an align.Callback "
                    "subclass, or a function of the training progress."
                )
        self.callbacks = [c if isinstance(c, Callback) else StepCallback(c) for c in callbacks]

    def notify_step_end(self, progress: TrainingProgress, is_round_end: bool) -> None:
        if not self.callbacks:
            return
        progress.metrics = deepcopy(progress.metrics)  # the controller holds some of its arrays
        for callback in self.callbacks:
            callback.on_step_end(progress)
        for callback in self.callbacks if is_round_end else ():
            callback.on_round_end(progress)

    def notify_train_end(self, run: RunDirectory) -> None:
        for callback in self.callbacks:
            callback.on_train_end(run)
