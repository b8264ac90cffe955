"""Metrics from the `evaluate` library, reduced to one value for all of a point's completions."""

from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import evaluate

from align.config.parser import flatten_dict
from align.config.schema import Config
from align.data.conversations import get_target_text
from align.data.readers import Row
from align.errors import UserError, format_suggestion

PROBE_SIZE = 5


class Metric:
    """Construction computes the metric on a few targets, so that it fails before any sampling."""

    def __init__(self, name: str, arguments: dict[str, Any], targets: list[str]) -> None:
        self.name = name
        self.key = Path(name).stem
        self.arguments = dict(arguments)
        self.targets = targets
        config_name = self.arguments.pop("config_name", None)
        try:
            self.module = evaluate.load(name, config_name, keep_in_memory=True)
        except (OSError, ImportError, ValueError, KeyError) as error:
            raise UserError(
                f"cannot load evaluation.metrics={name}: {error} "
                "Offline, pass the metric's directory."
            ) from error
        # A list has one value per example if its length follows the input's. BLEU's does not.
        probe = list(islice(cycle(targets), PROBE_SIZE + (len(targets) == PROBE_SIZE)))
        outputs = self._compute_outputs(probe, probe)
        self.per_example_keys = {key for key in outputs if len(outputs[key]) == len(probe)}
        if not outputs:
            raise UserError(f"evaluation.metrics={name} returns no number. Remove it.")

    def compute_values(self, completions: list[str]) -> dict[str, float]:
        """Values per example are averaged. Any other list gives one entry for each element."""
        values = {}
        for key, values_N in self._compute_outputs(completions, self.targets).items():
            if len(values_N) == 1 or (
                key in self.per_example_keys and len(values_N) == len(completions)
            ):
                values[key] = float(values_N.mean())
            else:
                values |= {f"{key}.{index}": float(value) for index, value in enumerate(values_N)}
        return values

    def _compute_outputs(self, completions: list[str], targets: list[str]) -> dict[str, NDArray]:
        """Return the numeric outputs as vectors, by dotted key."""
        try:
            result = self.module.compute(
                predictions=list(completions), references=list(targets), **self.arguments
            )
        except Exception as error:  # third-party code can raise anything
            raise UserError(
                f"evaluation.metrics={self.name} failed on predictions and references: {error!r}. "
                f"Set its arguments in evaluation.metric_arguments.{self.key}, or remove it."
            ) from error
        outputs = {}
        for key, value in flatten_dict({self.key: result}).items():
            try:
                values_N = np.atleast_1d(np.asarray(value))
            except ValueError:  # lists of unequal lengths
                continue
            if values_N.dtype.kind in "biuf" and values_N.ndim == 1:
                outputs[key] = values_N
        return outputs


def load_metrics(config: Config, rows: list[Row]) -> Callable[[NDArray], dict[str, NDArray]]:
    """Return a function of `completions_SB`. Call this before sampling, to fail early."""
    arguments = config.evaluation.metric_arguments
    names = {Path(name).stem: name for name in config.evaluation.metrics}
    if len(names) < len(set(config.evaluation.metrics)):
        raise UserError("two of evaluation.metrics have the same name. Remove or rename one.")
    for key in arguments.keys() - names.keys():
        hint = format_suggestion(key, names) if names else "Add it there."
        raise UserError(f"evaluation.metric_arguments.{key} is not in evaluation.metrics. {hint}")
    if names.get("rouge") == "rouge" and not arguments.get("rouge"):
        del names["rouge"]  # summarize_results computes it
    column = config.data.reference_column
    targets = [get_target_text(row, column).strip() for row in rows]
    row_indices = [index for index, target in enumerate(targets) if target]
    targets = [targets[index] for index in row_indices]
    if names and not targets:
        raise UserError(
            f"evaluation.metrics need targets, but no row has data.reference_column={column}. "
            "Add the column, or pass --evaluation.metrics '[]'."
        )
    metrics = [Metric(name, arguments.get(key, {}), targets) for key, name in names.items()]

    def compute_metrics(completions_SB: NDArray) -> dict[str, NDArray]:
        columns: dict[str, NDArray] = {}
        for metric in metrics:
            for point, completions in enumerate(completions_SB[:, row_indices].tolist()):
                for key, value in metric.compute_values(completions).items():
                    columns.setdefault(key, np.full(len(completions_SB), np.nan))[point] = value
        return columns

    return compute_metrics
