"""Selects a measured slot under constraints in raw units."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from align.config.constraints import MEASURE_PREFIX, SCORE_PREFIX, UNIT_INTERVAL_MEASURES
from align.errors import UserError, format_suggestion
from align.evaluation.measurements import load_measurements
from align.evaluation.results import EvaluationResults
from align.run.directory import ResultsDirectory, RunDirectory
from align.utils.formatting import format_number
from align.utils.statistics import (
    SIGNIFICANCE_LEVEL,
    ValueRange,
    compute_lower_bounds,
    estimate_plausible_range,
)
lazy from align.pareto.order import follows_order
lazy from align.rollout.scalarization import ObjectiveBounds, compute_scalarization_weights


class SlotBounds(NamedTuple):
    """A score's or measure's means and one-sided confidence bounds. No threshold affects them."""

    means_S: NDArray
    lower_S: NDArray  # judges "at least"; NaN if there are too few examples
    upper_S: NDArray  # judges "at most"
    scale: float  # makes violations of different constraints comparable


class Constraint(NamedTuple):
    """A threshold on a score or measure, with each slot's mean and confidence bound."""

    name: str
    sign: int  # 1 for at least, −1 for at most
    threshold: float
    means_S: NDArray
    bounds_S: NDArray
    scale: float

    def compute_violations(self, values_S: NDArray) -> NDArray:
        return (self.sign * (self.threshold - values_S) / self.scale).clip(min=0)

    def is_met_by(self, value: float) -> bool:
        return bool(self.sign * (value - self.threshold) >= 0)

    def describe_slot(self, slot: int) -> str:
        relation, side = ("at least", "lower") if self.sign > 0 else ("at most", "upper")
        return (
            f"{self.name} {self._format_value(self.means_S[slot])} ({side} bound "
            f"{self._format_value(self.bounds_S[slot])}; required {relation} {self.threshold:.12g})"
        )

    def _format_value(self, value: float) -> str:
        """Print more digits if rounding would put `value` on the other side of the threshold."""
        texts = [format_number(value), *(f"{value:.{digits}g}" for digits in range(4, 18))]
        if np.isnan(value):
            return texts[0]
        return next(text for text in texts if self.is_met_by(float(text)) == self.is_met_by(value))


class RejectedSlot(NamedTuple):
    """A slot with a higher mean than the selected one, and why it was not selected."""

    slot: int
    mean: float
    is_allowed: bool  # by `order`
    violated: list[Constraint]  # those that its bounds do not meet

    def describe_reason(self) -> str:
        if not self.is_allowed:
            return "its weights do not follow --order"
        details = ", ".join(constraint.describe_slot(self.slot) for constraint in self.violated)
        if all(c.is_met_by(c.means_S[self.slot]) for c in self.violated):
            return f"{details}: the mean qualifies, but not with 95% confidence"
        return details


class Selection(NamedTuple):
    slot: int
    name: str  # of the maximized column
    mean: float
    constraints: list[Constraint]
    rejected: list[RejectedSlot]  # the highest mean first


def load_columns(
    run: RunDirectory, results_directory: ResultsDirectory
) -> tuple[EvaluationResults, dict[str, NDArray], dict[str, ValueRange]]:
    """Return the stored results on which selection is based, and their `build_columns`."""
    results = EvaluationResults.read(run, results_directory)
    max_new_tokens = run.read_config().evaluation_sampling_params.max_new_tokens
    return results, *build_columns(results, run.load_front().objectives, max_new_tokens)


def build_columns(
    results: EvaluationResults, objective_names: list[str], max_new_tokens: int
) -> tuple[dict[str, NDArray], dict[str, ValueRange]]:
    """Return `values_SB` by objective and measure, and the ranges that are known.

    Index 0 of S is the reference policy. As in the report, a completion that lacks any score
    lacks them all.
    """
    rollout_results = results.rollout_results
    scores_KSB = np.moveaxis(rollout_results.scores_SBK, 2, 0)
    measures = results.compute_measures()
    columns = {
        SCORE_PREFIX * (name in measures) + name: np.where(
            rollout_results.scored_SB, scores_SB, np.nan
        )
        for name, scores_SB in zip(objective_names, scores_KSB, strict=True)
    }
    keys = {name: MEASURE_PREFIX * (name in objective_names) + name for name in measures}
    columns |= {keys[name]: values_SB for name, values_SB in measures.items()}
    ranges = {keys[name]: (0.0, 1.0) for name in UNIT_INTERVAL_MEASURES}
    return columns, ranges | {keys["length"]: (0.0, max_new_tokens)}


def select_slot(
    columns: Mapping[str, NDArray],
    maximize: str,
    at_least: Mapping[str, float],
    at_most: Mapping[str, float],
    is_allowed_S: NDArray | None = None,
    groups: Sequence[str] | None = None,
    ranges: Mapping[str, ValueRange] | None = None,
) -> Selection:
    """Return the slot with the highest mean among those whose bounds meet every constraint.

    The report's selection.js applies the same rule to the same `compute_slot_bounds`.
    """
    if SCORE_PREFIX + maximize in columns:
        maximize = SCORE_PREFIX + maximize
    for name in [maximize, *at_least, *at_most]:
        if SCORE_PREFIX + name in columns:
            raise UserError(
                f"{name} is ambiguous in a constraint. Write {SCORE_PREFIX}{name} for the "
                f"objective, or {MEASURE_PREFIX}{name} for the built-in measure."
            )
        if name not in columns:
            raise UserError(f"this run has no score {name}. {format_suggestion(name, columns)}")
    bounds = compute_slot_bounds(columns, groups, ranges, is_allowed_S)
    means_S = bounds[maximize].means_S
    is_allowed_S = np.ones(len(means_S), bool) if is_allowed_S is None else is_allowed_S
    constraints = [
        _build_constraint(name, sign, threshold, bounds[name])
        for sign, thresholds in ((1, at_least), (-1, at_most))
        for name, threshold in thresholds.items()
    ]
    total_S = sum(constraint.compute_violations(constraint.bounds_S) for constraint in constraints)
    violations_S = np.where(is_allowed_S, total_S, np.inf)
    violations_S[np.isnan(violations_S)] = np.inf  # too few completions for a bound
    if violations_S.min() > 0:
        slot = int(violations_S.argmin())
        details = ", ".join(constraint.describe_slot(slot) for constraint in constraints)
        if any(c.compute_violations(c.means_S)[slot] for c in constraints):
            advice = "Loosen a constraint, or train longer by raising front.rounds."
        else:
            advice = (
                "Its means meet them, so more examples may tighten the bounds enough: run "
                "`align eval RUN --data FILE` on new ones, then select with --eval."
            )
        raise UserError(
            f"no point meets the constraints with 95% confidence. The nearest is slot-{slot}: "
            f"{details}. {advice}"
        )
    slot = int(np.where(violations_S == 0, means_S, -np.inf).argmax())
    rejected = [
        RejectedSlot(
            other,
            float(means_S[other]),
            bool(is_allowed_S[other]),
            [c for c in constraints if not c.is_met_by(c.bounds_S[other])],
        )
        for other in np.argsort(-means_S, kind="stable").tolist()
        if means_S[other] > means_S[slot]
    ]
    return Selection(slot, maximize, means_S[slot], constraints, rejected)


def compute_slot_bounds(
    columns: Mapping[str, NDArray],
    groups: Sequence[str] | None = None,
    ranges: Mapping[str, ValueRange] | None = None,
    is_allowed_S: NDArray | None = None,
) -> dict[str, SlotBounds]:
    """Return the bounds of every column of `build_columns`, without the reference policy.

    Selection favours overestimated slots, so the significance level is Bonferroni-corrected over
    the allowed slots. Constraints need no correction, since a slot must pass them all.
    """
    values_CSB = np.stack([values_SB[1:] for values_SB in columns.values()])  # C counts columns
    ranges_C2 = np.array(
        [(ranges or {}).get(name) or estimate_plausible_range(columns[name]) for name in columns]
    )
    # Both sides of all columns share one bootstrap, as distances from the worst possible value.
    signs_211 = np.array([1, -1])[:, None, None]
    worst_2C1 = ranges_C2.T[..., None]
    distances_2CSB = signs_211[..., None] * (values_CSB - worst_2C1[..., None])
    distances_2CSB = np.nan_to_num(distances_2CSB)  # a missing score must not help
    slot_count = values_CSB.shape[1] if is_allowed_S is None else is_allowed_S.sum()
    distances_2CS = compute_lower_bounds(
        distances_2CSB.reshape(-1, values_CSB.shape[2]), SIGNIFICANCE_LEVEL / slot_count, groups, 0
    ).reshape(distances_2CSB.shape[:3])
    # Rounded, so that a threshold equal to the worst possible value is met.
    lower_CS, upper_CS = (worst_2C1 + signs_211 * distances_2CS).round(12)
    return {
        name: SlotBounds(
            np.nanmean(values_SB[1:], axis=1), lower_S, upper_S, np.nanstd(values_SB) or 1.0
        )
        for (name, values_SB), lower_S, upper_S in zip(
            columns.items(), lower_CS, upper_CS, strict=True
        )
    }


def _build_constraint(name: str, sign: int, threshold: float, bounds: SlotBounds) -> Constraint:
    if not np.isfinite(threshold):
        raise UserError(f"the constraint {name}={threshold} needs a finite number.")
    bounds_S = bounds.lower_S if sign > 0 else bounds.upper_S
    return Constraint(name, sign, threshold, bounds.means_S, bounds_S, bounds.scale)


def compute_order_mask(
    run: RunDirectory, order: Sequence[str], results_directory: ResultsDirectory | None = None
) -> NDArray:
    """Return `is_allowed_S`: whether a slot weighs each objective of `order` above the next.

    The weights are those under which a slot is stationary: its preference, if the scalarization
    is linear, and otherwise the scalarization's gradient at its measured J.
    """
    front = run.load_front()
    names = front.objectives
    for name in set(order) - set(names):
        raise UserError(f"this run has no objective {name}. {format_suggestion(name, names)}")
    if not 2 <= len(set(order)) == len(order):
        raise UserError("--order needs two or more different objectives, the most important first.")
    config = run.read_config()
    objective_bounds = ObjectiveBounds(front.to_vector(front.ideal), front.to_vector(front.floor))
    points = (
        load_measurements(run, results_directory or run).points
        if front.checkpoint
        else front.points
    )
    j_SK = np.array([front.to_vector(point.j) for point in points])
    weights_SK = compute_scalarization_weights(config, objective_bounds, j_SK, front.preferences_SK)
    is_allowed_S = follows_order(weights_SK.round(9), [names.index(name) for name in order])
    if not is_allowed_S.any():
        raise UserError(
            f"no slot weighs {' more than '.join(order)}. Pass fewer objectives to --order, or "
            "train with more front.slots."
        )
    return is_allowed_S
