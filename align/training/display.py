"""Training progress: a live table on a terminal or in a notebook, or else one line per step."""

from collections import deque
from datetime import timedelta
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from rich.console import Group
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.text import Text

from align.config.schema import Config
from align.data.prompts import describe_dropped_turns
from align.data.skipped_rows import SkippedRows, format_skipped_rows
from align.training.metrics import StepMetrics
from align.training.trainer import Trainer
from align.utils.console import make_console, make_table
from align.utils.formatting import format_number, format_weights

MAX_SAMPLE_CHARACTERS = 160


def _format_samples(preferences_SK: NDArray, completions_S: NDArray) -> list[Text]:
    """Return a line for each slot that weighs an objective most.

    `repr` escapes control characters, and rich does not parse a `Text` for markup.
    """
    samples = []
    for slot in dict.fromkeys(preferences_SK.argmax(axis=0).tolist()):
        completion = str(completions_S[slot])
        suffix = "…" if len(completion) > MAX_SAMPLE_CHARACTERS else ""
        label = f"  sample at {format_weights(preferences_SK[slot])}"
        samples.append(Text(f"{label}: {completion[:MAX_SAMPLE_CHARACTERS]!r}{suffix}"))
    return samples


class ProgressDisplay:
    def __init__(self, config: Config, visible: bool) -> None:
        self.config = config
        self.console = make_console(visible)
        self.live = Live(console=self.console, auto_refresh=False, transient=True)
        self.recent_steps: deque[tuple[float, int]] = deque(maxlen=8)  # (seconds, slot count)
        self.notebook_output: Any = None  # an IPython DisplayHandle

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.live.stop()

    def print_run_info(self, trainer: Trainer, skipped_rows: SkippedRows) -> None:
        device_config = trainer.policy.device_config
        counts = trainer.data_counts
        prompts = trainer.train_prompts.sampled_prompts + trainer.heldout_prompts
        sample = f"in a sample of {counts.sampled}, " if counts.sampled else ""
        turn_lines = describe_dropped_turns(prompt.dropped_turn_count for prompt in prompts)
        lines = [
            f"{counts.train} training and {counts.heldout} held-out prompts; {sample}"
            f"{counts.truncated} prompts truncated to {trainer.prompt_encoder.max_tokens} tokens",
            *(f"{sample.capitalize()}{line}" for line in turn_lines),
            format_skipped_rows(skipped_rows),
            f"Running on {trainer.distributed.world_size} × {device_config.device.type}, "
            f"in {device_config.dtype}, with the {trainer.policy.backend_name} back end",
        ]
        if quantization := self.config.model.quantization:
            lines[-1] += f", on a base model quantized to {quantization}"
        if (column := self.config.data.source_column) not in trainer.prompt_encoder.columns:
            lines.append(f"data.template has no {{{column}}}, so the prompts omit the source")
        self.console.print("\n".join(lines), soft_wrap=True)

    def show_step(
        self,
        step: int,
        round_number: int,
        metrics: StepMetrics,
        completions_S: NDArray,
        is_round_end: bool,
    ) -> None:
        """`completions_S` are of one prompt. A log gets them only if `is_round_end`."""
        config = self.config
        self.recent_steps.append((metrics.seconds, len(metrics.reward_S)))
        stage = f"round {round_number}/{config.front.rounds}" if round_number else "warm-up"
        heading = (
            f"step {step}/{config.total_steps}, {stage}: {metrics.seconds:.1f} s, "
            f"about {timedelta(seconds=round(self._estimate_remaining_seconds(step)))} left"
        )
        samples = _format_samples(metrics.preferences_SK, completions_S)
        is_notebook = self.console.is_jupyter and not self.console.quiet
        if not (self.console.is_terminal or is_notebook):
            rewards = " ".join(f"{reward:.2f}" for reward in metrics.reward_S)
            scores = "; ".join(
                f"{name} {' '.join(map(format_number, scores_S))}"
                for name, scores_S in zip(config.objectives, metrics.scores_SK.T, strict=True)
            )
            line = f"{heading}; {scores}; reward {rewards}; KL {metrics.kl_S.mean():.1f}"
            self.console.print(line, *(samples if is_round_end else ()), sep="\n", soft_wrap=True)
            return
        columns = {
            "reward": metrics.reward_S,
            "KL": metrics.kl_S,
            "length": metrics.length_S,
            "truncated": metrics.truncation_rate_S,
            "clipped": metrics.clip_fraction_S,
            "expl. var.": metrics.explained_variance_S,
        }
        table = make_table("slot", "preference", *config.objectives, *columns)
        for slot, values in enumerate(np.column_stack([metrics.scores_SK, *columns.values()])):
            preference = format_weights(metrics.preferences_SK[slot])
            table.add_row(str(slot), preference, *(f"{value:.2f}" for value in values))
        phases = ", ".join(f"{name} {s:.1f} s" for name, s in metrics.phase_seconds.items())
        progress_bar = ProgressBar(config.total_steps, step, width=60)
        group = Group(heading, progress_bar, "", table, phases, "", *samples)
        if is_notebook:
            self._update_notebook_output(group)
        else:
            self.live.update(group, refresh=True)

    def _update_notebook_output(self, group: Group) -> None:
        """Replace one output of the cell. rich's `Live` would need ipywidgets."""
        from IPython.display import display  # installed wherever a notebook runs

        renderable = Padding(group, 0)  # unlike Group, it has an HTML representation
        if self.notebook_output:
            self.notebook_output.update(renderable)
        else:
            self.notebook_output = display(renderable, display_id=True)

    def _estimate_remaining_seconds(self, step: int) -> float:
        """During the warm-up, assume that a step's time is proportional to its slot count."""
        front = self.config.front
        _, slot_count = self.recent_steps[-1]
        seconds = float(np.median([s for s, count in self.recent_steps if count == slot_count]))
        warmup_steps = max(0, front.warmup_steps - step)
        round_steps = self.config.total_steps - step - warmup_steps
        return seconds * (warmup_steps + round_steps * front.slots / slot_count)
