"""The controller's mathematics: which preferences are trained, and how they move between rounds.

Slots are always compared on the same prompts, so differences in J are paired.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from align.config.schema import Config
from align.lora.interpolation import compute_interpolation_weights
from align.pareto.rays import draw_rays
from align.pareto.spacing import ArcLength
from align.rollout.results import has_trade_off
from align.rollout.scalarization import ObjectiveBounds, compute_scalarization_weights
from align.run.slots import get_slot_preferences
from align.utils.seeding import RandomStream, make_generator
from align.utils.statistics import SIGNIFICANT_STANDARD_ERRORS, compute_mean_and_error

MAX_CURVE_DEGREE = 4
CURVE_POINT_COUNT = 21


class StepObservation(NamedTuple):
    """One step from the last `front.estimate_share` of a round."""

    preferences_SK: NDArray
    j_SBK: NDArray


class ControllerUpdate(NamedTuple):
    arc_length_cdf: ArcLength
    handover_weights_SS: NDArray  # row i: the mixture of current slots that slot i continues from
    j_SK: NDArray


def sample_preferences(config: Config, arc_length_cdf: ArcLength, step: int) -> NDArray:
    generator = make_generator(config.seed, RandomStream.PREFERENCES, step)
    samples_SK = draw_rays(generator, config.front.slots, len(config.objectives))
    # Treating the samples as positions concentrates the preferences where J changes fastest.
    return arc_length_cdf.preferences(samples_SK[:, 1]) if config.uses_surf else samples_SK


def compute_controller_update(
    config: Config,
    arc_length_cdf: ArcLength,
    observations: Sequence[StepObservation],
    objective_bounds: ObjectiveBounds,
    feasible_interval: tuple[float, float] = (0, 1),
) -> ControllerUpdate:
    """Return the next round's CDF and handover, for slots whose preferences were constant."""
    front = config.front
    j_SBK = np.concatenate([observation.j_SBK for observation in observations], axis=1)
    j_SK, _ = compute_mean_and_error(j_SBK)
    preferences_SK = get_slot_preferences(config, arc_length_cdf)
    weights_SS = np.eye(len(j_SK))
    if not config.uses_surf:
        if front.handover:
            parents = select_dominant_slots(config, objective_bounds, j_SBK, preferences_SK)
            weights_SS = weights_SS[parents]
    elif (has_trade_off(j_SBK) or not front.wait_for_ends) and np.isfinite(j_SK).all():
        arc_length_cdf = arc_length_cdf.refit(
            *_add_clipping_knots(preferences_SK, j_SK, feasible_interval), front.damping
        )
        if front.handover:
            # PPO adapts slowly to a new preference, and cannot recover completions whose
            # probability has collapsed.
            next_preferences_SK = get_slot_preferences(config, arc_length_cdf)
            weights_SS = np.array(
                [compute_interpolation_weights(preferences_SK, p) for p in next_preferences_SK]
            )
    return ControllerUpdate(arc_length_cdf, weights_SS, j_SK)


def _add_clipping_knots(
    preferences_SK: NDArray, j_SK: NDArray, feasible_interval: tuple[float, float]
) -> tuple[NDArray, NDArray]:
    """Constraints map all weights outside `feasible_interval` to the front's ends.

    Without a knot where that stops, the CDF would rise there, and draw inner slots to the ends.
    """
    low, high = feasible_interval
    if not 0 < high - low < 1:
        return preferences_SK, j_SK
    weights_N = np.array([0, *preferences_SK[:, 1].clip(low, high), 1])
    return np.stack([1 - weights_N, weights_N], axis=1), j_SK[[0, *range(len(j_SK)), -1]]


def select_dominant_slots(
    config: Config, objective_bounds: ObjectiveBounds, j_SBK: NDArray, preferences_SK: NDArray
) -> list[int]:
    """For each slot, the best significantly better slot under its preference, or else itself."""
    j_SK, _ = compute_mean_and_error(j_SBK)
    parents = []
    for slot, preference_K in enumerate(preferences_SK):
        # The scalarization is concave in J, so its gradient at a candidate gives a lower bound on
        # that candidate's gain.
        weights_SK = compute_scalarization_weights(
            config, objective_bounds, j_SK, np.broadcast_to(preference_K, j_SK.shape)
        )
        gains_SB = np.einsum("sbk,sk->sb", j_SBK - j_SBK[slot], weights_SK)
        gains_S, errors_S = compute_mean_and_error(gains_SB)
        is_better_S = gains_S > SIGNIFICANT_STANDARD_ERRORS * errors_S
        best_slot = int(np.where(is_better_S, gains_S, 0).argmax())
        parents.append(best_slot if is_better_S.any() else slot)
    return parents


def refit_to_sampled_preferences(
    arc_length_cdf: ArcLength, observations: Sequence[StepObservation], damping: float
) -> ArcLength:
    """SURF's update for preferences that differ in each of the N observed steps.

    J is fitted as a polynomial in the position, which stays smooth however steep the front is in
    the weights. Centering within each step cancels the difficulty of its prompts.
    """
    second_weights_NS = np.array([step.preferences_SK[:, 1] for step in observations])
    endpoints_N2 = second_weights_NS.argsort(axis=1)[:, [0, -1]]
    endpoint_j = [step.j_SBK[slots] for step, slots in zip(observations, endpoints_N2, strict=True)]
    j_NSK = np.array([compute_mean_and_error(step.j_SBK)[0] for step in observations])
    is_finite_N = np.isfinite(j_NSK).all(axis=(1, 2))
    if not is_finite_N.any() or not has_trade_off(np.concatenate(endpoint_j, axis=1)):
        return arc_length_cdf
    positions_NS = np.interp(
        second_weights_NS[is_finite_N], arc_length_cdf.weights_G, arc_length_cdf.cdf_G
    )
    powers_D = np.arange(1, min(MAX_CURVE_DEGREE, len(np.unique(positions_NS)) // 2) + 1)
    features, targets = (
        np.concatenate(array - array.mean(axis=1, keepdims=True))
        for array in (positions_NS[..., None] ** powers_D, j_NSK[is_finite_N])
    )
    coefficients_DK = np.linalg.lstsq(features, targets)[0]
    positions_G = np.linspace(0, 1, CURVE_POINT_COUNT)
    j_GK = positions_G[:, None] ** powers_D @ coefficients_DK
    return arc_length_cdf.refit(arc_length_cdf.preferences(positions_G), j_GK, damping)
