"""Holds `constraints` during training, with a Lagrange multiplier for each bound and preference.

A multiplier is the output of a proportional-integral controller on its bound's violation (Stooke,
Achiam and Abbeel). The integral term alone is dual ascent, which oscillates around a policy that
responds slowly. The proportional term reads the current batch, since even one step of delay lets
the policy overshoot. The axis A indexes the anchors: the preferences that store an integral.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from align.config.constraints import UNIT_INTERVAL_MEASURES, Bound
from align.config.schema import Config
from align.data.conversations import Source
from align.evaluation.measures import compute_measure
from align.lora.interpolation import compute_interpolation_weights
from align.rollout.results import RolloutResults
from align.utils.statistics import (
    SIGNIFICANCE_LEVEL,
    SIGNIFICANT_STANDARD_ERRORS,
    compute_mean_and_error,
    estimate_plausible_range,
)
from reward_models.normalizer import RewardNormalizer

PROPORTIONAL_GAIN = 1.0
INTEGRAL_GAIN = 0.05  # per step, at the full learning rate
# In a shorter run, a measure gets higher gains, or its multiplier would not converge in time. An
# objective's multiplier is usually below 1, and higher gains would only make it oscillate.
BASE_GAIN_STEPS = 160
MAX_GAIN_FACTOR = 4
# The caps keep the weights finite, and the KL penalty in effect, under an impossible bound.
MAX_OBJECTIVE_MULTIPLIER = 4.0
MAX_MEASURE_MULTIPLIER = 10.0
MAX_MARGIN_FRACTION = 0.75  # of the distance from a threshold to the best plausible value
MIN_RATE_SCALE = 0.1
# A sampled preference updates an anchor by this power of its interpolation weight. At 1, the slack
# of an anchor's neighbourhood would offset a violation at the anchor itself.
LOCALITY_EXPONENT = 4


class BoundStatus(NamedTuple):
    """One bound in one step."""

    bound: Bound
    means_S: NDArray  # raw, like `targets_S`
    targets_S: NDArray  # the threshold, tightened by the margin
    violations_S: NDArray  # of the target, in standard deviations; negative if it is met
    multipliers_S: NDArray


class Lagrangian(NamedTuple):
    """The terms of one step's return, with the multipliers applied."""

    weights_SK: NDArray
    kl_coefs_S: NDArray
    penalties_SB: NDArray  # on each completion's last token


class MultiplierState(NamedTuple):
    """Each bound's integral term, as a piecewise linear function of the preference."""

    anchors_AK: NDArray
    integrals: dict[str, NDArray]  # `values_A`, by `Bound.key`

    @classmethod
    def create_empty(cls) -> Self:
        return cls(np.zeros((0, 0)), {})

    def interpolate_integrals(self, preferences_SK: NDArray) -> dict[str, NDArray]:
        if not self.integrals:
            return {}
        weights_SA = _compute_anchor_weights(self.anchors_AK, preferences_SK)
        return {key: weights_SA @ values_A for key, values_A in self.integrals.items()}

    def compute_feasible_interval(self, config: Config) -> tuple[float, float]:
        """Return the range of SURF's weight outside which lower bounds on objectives clip it.

        Under a nonlinear scalarization a multiplier is not in units of the preference, so this
        returns the whole range, and SURF finds the clipped part from the slots' distances alone.
        """
        shifts_K = [0.0, 0.0]
        if config.uses_surf and config.front.scalarization == "linear":
            for bound in config.constraint_bounds:
                k, integrals_A = bound.objective_index, self.integrals.get(bound.key)
                if k is not None and bound.sign > 0 and integrals_A is not None:
                    shifts_K[k] = integrals_A[self.anchors_AK[:, k].argmin()]
        return shifts_K[1], 1 - shifts_K[0]

    def integrate_violations(
        self,
        config: Config,
        statuses: Sequence[BoundStatus],
        preferences_SK: NDArray,
        anchors_AK: NDArray,
        lr_multiplier: float,
    ) -> MultiplierState:
        """Return the state at `anchors_AK`, after a step that was trained at `preferences_SK`.

        The gain follows the learning rate, or the integral would outrun the policy in the cooldown.
        """
        if not statuses:
            return self.create_empty()
        previous = self.interpolate_integrals(anchors_AK)
        weights_SA = _compute_anchor_weights(anchors_AK, preferences_SK) ** LOCALITY_EXPONENT
        gains_SA = INTEGRAL_GAIN * lr_multiplier * weights_SA
        integrals = {
            status.bound.key: _clip_multipliers(
                status.bound,
                previous.get(status.bound.key, 0)
                + _get_gain_factor(config, status.bound) * status.violations_S @ gains_SA,
            )
            for status in statuses
        }
        return MultiplierState(anchors_AK, integrals)


def apply_constraints(
    config: Config,
    results: RolloutResults,
    sources: Sequence[Source],
    weights_SK: NDArray,
    integrals: Mapping[str, NDArray],
    reward_normalizer: RewardNormalizer,
    heldout_count: int,
) -> tuple[Lagrangian, list[BoundStatus]]:
    """Measure every bound on one step's `results`, and add its term to the return.

    A lower bound on an objective takes its weight from the other objectives, so that the weights
    still sum to 1 and the slot stays on the front. Only when they have none left does the sum grow.
    """
    ppo = config.ppo
    deviations_K = reward_normalizer.deviations_K / reward_normalizer.scales_K
    deviations_K = np.where(deviations_K > 1e-9, deviations_K, 1)  # in J
    kl_coefs_S = np.full(len(weights_SK), ppo.kl_coef)
    penalties_SB = ppo.missing_eos_penalty * results.is_truncated_SB
    added_weights_SK = np.zeros_like(weights_SK)
    kept_fractions_SK = np.ones_like(weights_SK)
    statuses = []
    for bound in config.constraint_bounds:
        k = bound.objective_index
        if bound.measure:
            values_SB = compute_measure(bound.measure, results, sources)
            scale = _get_measure_scale(bound)
        else:
            values_SB = np.where(results.scored_SB, results.scores_SBK[..., k], np.nan)
            scale = deviations_K[k] * reward_normalizer.scales_K[k]
        status = _measure_bound(
            config, bound, values_SB, scale, integrals.get(bound.key, 0), heldout_count
        )
        statuses.append(status)
        multipliers_S = status.multipliers_S
        if k is not None:
            added_weights_SK[:, k] += bound.sign * multipliers_S
            if bound.sign > 0:
                fractions_S = multipliers_S / (1 - weights_SK[:, k]).clip(min=1e-9)
                kept_fractions_SK[:, np.arange(len(deviations_K)) != k] -= fractions_S[:, None]
            continue
        # At a multiplier of 1, a measure weighs as much as the objectives, whatever their scales.
        coefficients_S = multipliers_S * deviations_K.mean() / scale
        if bound.measure == "kl":
            kl_coefs_S += coefficients_S
        else:
            excesses_SB = bound.sign * (bound.threshold - values_SB)
            penalties_SB = penalties_SB + coefficients_S[:, None] * excesses_SB
    weights_SK = weights_SK * kept_fractions_SK.clip(min=0) + added_weights_SK
    return Lagrangian(weights_SK, kl_coefs_S, penalties_SB), statuses


def compute_margins(
    variances_S: NDArray, distance: float, heldout_count: int, slot_count: int
) -> NDArray:
    """Return how far inside a threshold a true mean must be for `align select` to accept it.

    This is the normal approximation of `compute_lower_bounds`, whose pseudo-observation lies
    `distance` from the threshold, plus the sampling error of the held-out mean itself.
    """
    count = heldout_count + 1
    errors_S = np.sqrt((variances_S + distance**2 / count) / count)
    z_score = SIGNIFICANT_STANDARD_ERRORS - ndtri(SIGNIFICANCE_LEVEL / slot_count)
    return distance / count + z_score * errors_S


def _measure_bound(
    config: Config,
    bound: Bound,
    values_SB: NDArray,
    scale: float,
    integrals_S: NDArray | float,
    heldout_count: int,
) -> BoundStatus:
    means_S, errors_S = compute_mean_and_error(values_SB)
    variances_S = np.nan_to_num(errors_S**2 * (~np.isnan(values_SB)).sum(axis=1))
    if bound.measure in UNIT_INTERVAL_MEASURES:
        limits = 0.0, 1.0
    elif bound.measure == "length":
        limits = 1.0, config.ppo.max_new_tokens
    elif bound.measure == "kl":
        limits = 0.0, estimate_plausible_range(values_SB)[1]
    else:
        limits = estimate_plausible_range(values_SB)
    worst, best = np.sort(bound.sign * (np.array(limits) - bound.threshold))
    margins_S = compute_margins(variances_S, -min(worst, 0), heldout_count, config.front.slots)
    margins_S = margins_S.clip(max=MAX_MARGIN_FRACTION * max(best, 0))
    targets_S = bound.threshold + bound.sign * margins_S
    scale = max(scale, math.sqrt(variances_S.mean()))  # training can widen a score's distribution
    violations_S = np.nan_to_num(bound.sign * (targets_S - means_S) / scale).clip(-1, 1)
    gain = PROPORTIONAL_GAIN * math.sqrt(_get_gain_factor(config, bound))  # same damping ratio
    multipliers_S = _clip_multipliers(bound, integrals_S + gain * violations_S)
    return BoundStatus(bound, means_S, targets_S, violations_S, multipliers_S)


def _get_gain_factor(config: Config, bound: Bound) -> float:
    factor = min(max(BASE_GAIN_STEPS / config.total_steps, 1), MAX_GAIN_FACTOR)
    return factor if bound.measure else 1.0


def _get_measure_scale(bound: Bound) -> float:
    """Return a typical standard deviation of the measure where its mean is the threshold.

    The reference policy's is unsuitable: it has no KL, and may never truncate or repeat.
    """
    threshold = bound.threshold
    if bound.measure in UNIT_INTERVAL_MEASURES:
        return max(math.sqrt(threshold * (1 - threshold)), MIN_RATE_SCALE)
    if bound.measure == "kl":
        return math.sqrt(2 * max(threshold, 0.01))  # a log-ratio's variance is about twice its mean
    return max(threshold, 1) / 3


def _clip_multipliers(bound: Bound, multipliers: NDArray) -> NDArray:
    return multipliers.clip(
        0, MAX_MEASURE_MULTIPLIER if bound.measure else MAX_OBJECTIVE_MULTIPLIER
    )


def _compute_anchor_weights(anchors_AK: NDArray, preferences_SK: NDArray) -> NDArray:
    if len(anchors_AK) == 1:
        return np.ones((len(preferences_SK), 1))
    if np.array_equal(anchors_AK, preferences_SK):
        return np.eye(len(anchors_AK))
    return np.array([compute_interpolation_weights(anchors_AK, p) for p in preferences_SK])
