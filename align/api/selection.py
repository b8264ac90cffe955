"""`align.select`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from align.api.arguments import StrPath
from align.api.evaluation import open_scored_run
from align.errors import UserError
from align.evaluation import selection
from align.evaluation.measurements import load_measurements
from align.run.evaluation import Diagnostic
from align.run.front import SlotRecord


class SelectedPoint(NamedTuple):
    slot: int
    point: SlotRecord  # as in front.json, with the scores of the latest report
    maximized: str  # the name of the objective or measure
    mean: float  # of `maximized`
    constraints: list[selection.Constraint]
    diagnostics: list[Diagnostic]  # on this slot and on the whole run
    origin: str  # where the scores come from, and which constraints come from training
    skipped_count: int  # examples that are in the training set
    run_path: Path  # the run to export `slot` from: a snapshot, if the run is unfinished
    rejected: list[selection.RejectedSlot]  # the slots with a higher mean, and why each fails


def select(
    run: StrPath,
    maximize: str | None = None,
    *,
    at_least: Mapping[str, float] | None = None,
    at_most: Mapping[str, float] | None = None,
    order: Sequence[str] = (),
    eval_name: str | None = None,
    use_training_constraints: bool = True,
) -> SelectedPoint:
    """Return the best measured slot that meets the constraints with 95% confidence.

    Args:
        run: A run directory, or the result of `align.train`.
        maximize: An objective or a built-in measure. By default, the first of `order`.
        at_least: Lower bounds in raw units, by objective or measure.
        at_most: Upper bounds.
        order: Objectives, the most important first.
        eval_name: The `name` of an `align.evaluate` on other data, whose scores to use.
        use_training_constraints: Also apply the config's `constraints`, except those that
            `at_least` or `at_most` replaces.

    Raises:
        UserError: If no slot meets the constraints. The message names the nearest.
    """
    if isinstance(order, str):
        raise UserError(f"order={order!r} must be a list of objective names.")
    if not (maximize := maximize or next(iter(order), None)):
        raise UserError("pass --maximize NAME or --order NAME,NAME (in Python, maximize or order).")
    run_directory = open_scored_run(run, eval_name)
    results_directory = run_directory.get_results_directory(eval_name)
    results, columns, ranges = selection.load_columns(run_directory, results_directory)
    is_allowed_S = (
        selection.compute_order_mask(run_directory, order, results_directory) if order else None
    )
    measurements = load_measurements(run_directory, results_directory)
    origin = f"Scores from {measurements.origin}, on {len(results.rows)} examples."
    thresholds = {1: dict(at_least or {}), -1: dict(at_most or {})}  # by sign
    bounds = run_directory.read_config().constraint_bounds if use_training_constraints else []
    if inherited := [bound for bound in bounds if bound.name not in thresholds[bound.sign]]:
        for bound in inherited:
            thresholds[bound.sign][bound.name] = bound.threshold
        origin += (
            f"\nAlso applied, from training: {', '.join(bound.describe() for bound in inherited)}. "
            "--no-training-constraints omits them."
        )
    try:
        slot, maximized, mean, constraints, rejected = selection.select_slot(
            columns, maximize, thresholds[1], thresholds[-1], is_allowed_S, results.groups, ranges
        )
    except UserError as error:
        raise UserError(f"{error}\n{origin}") from error
    point = measurements.points[slot]
    if run_directory.path != Path(run):
        point = point.model_copy(
            update={"adapter": os.path.relpath(run_directory.path / point.adapter, run)}
        )
    return SelectedPoint(
        slot=slot,
        point=point,
        maximized=maximized,
        mean=float(mean),
        constraints=constraints,
        diagnostics=results_directory.load_point_diagnostics(point.name),
        origin=origin,
        skipped_count=sum(results.leaked_row_counts.values()),
        run_path=run_directory.path,
        rejected=rejected,
    )
