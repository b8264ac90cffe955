"""SURF (Jiang, Huang and Chen): preferences whose solutions are evenly spaced along a front.

A scalar *weight* w is that of the second of two objectives: the preference is (1 − w, w).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.integrate import cumulative_trapezoid
from scipy.interpolate import PchipInterpolator

from align.pareto.metrics import compute_chord_lengths

Solver = Callable[[NDArray, Any], tuple[ArrayLike, Any]]

# The minimum mass between two nodes keeps the CDF invertible where the front's speed is 0.
_MIN_MASS = 1e-12
# A front this short, relative to its coordinates, is rounding error.
_MIN_RELATIVE_LENGTH = 1e-14


@dataclass(frozen=True, eq=False)
class ArcLength:
    """The paper's Φ: the fraction of the front's length reached at G equally spaced weights."""

    cdf_G: NDArray

    @classmethod
    def uniform(cls, nodes: int = 2001) -> Self:
        """Return the initial estimate, under which a position equals its weight."""
        return cls(np.linspace(0.0, 1.0, nodes))

    @classmethod
    def from_speed(cls, speed: Callable[[NDArray], ArrayLike], nodes: int = 5000) -> Self:
        """Rule 1, for a known front: `speed` maps an array of weights to ‖df / dw‖."""
        speeds_G = np.broadcast_to(speed(np.linspace(0.0, 1.0, nodes)), nodes)
        if not (np.isfinite(speeds_G).all() and speeds_G.min() >= 0 and speeds_G.any()):
            raise ValueError(
                "The speed must be finite, non-negative and somewhere positive on [0, 1], but it "
                f"ranges from {speeds_G.min()} to {speeds_G.max()}; use surf() for such a front."
            )
        return cls(_make_strict_cdf(cumulative_trapezoid(speeds_G / speeds_G.max(), initial=0)))

    @property
    def weights_G(self) -> NDArray:
        return np.linspace(0.0, 1.0, len(self.cdf_G))

    def preferences(self, positions_S: ArrayLike) -> NDArray:
        """Return the `preferences_SK` that reach these fractions of the front's length."""
        weights_S = np.interp(np.asarray(positions_S, dtype=float), self.cdf_G, self.weights_G)
        return np.stack([1 - weights_S, weights_S], axis=-1)

    def even_preferences(self, slots: int) -> NDArray:
        """Return the `preferences_SK`, from (1, 0) to (0, 1), that divide the front evenly."""
        return self.preferences(np.linspace(0.0, 1.0, slots))

    def refit(
        self,
        preferences_SK: NDArray,
        points_SK: NDArray,
        damping: float,
        unsure_S: NDArray | None = None,
    ) -> Self:
        """Move `damping` of the way to the CDF these points show (Algorithm 1, steps 3 to 5).

        Slots are sorted by weight. A segment next to a slot in `unsure_S` keeps its current mass,
        as do the weights beyond the end slots; the others divide the rest by chord length.
        """
        weights_S = np.asarray(preferences_SK)[:, 1]
        if (np.diff(weights_S) < 0).any() or not np.isfinite(points_SK).all():
            raise ValueError(
                "Refitting needs finite points, ordered from preference (1, 0) to (0, 1); got "
                f"points {np.asarray(points_SK).tolist()} at weights {weights_S.tolist()}."
            )
        unsure_S = np.asarray(np.zeros(len(weights_S)) if unsure_S is None else unsure_S, bool)
        is_measured = ~(unsure_S[:-1] | unsure_S[1:])
        lengths = compute_chord_lengths(points_SK)[is_measured]
        min_length = _MIN_RELATIVE_LENGTH * np.abs(points_SK).max()
        if lengths.sum() <= min_length or np.ptp(weights_S) == 0:
            return self

        current_S = np.interp(weights_S, self.weights_G, self.cdf_G)
        masses = np.diff(current_S)
        masses[is_measured] = masses[is_measured].sum() * lengths / lengths.sum()
        measured_S = current_S[0] + np.concatenate([[0.0], masses.cumsum()])
        measured_G = _fit_monotone_curve(weights_S, measured_S)(self.weights_G)
        measured_G = np.where(np.isnan(measured_G), self.cdf_G, measured_G)
        return type(self)(_make_strict_cdf((1 - damping) * self.cdf_G + damping * measured_G))


def _fit_monotone_curve(weights_S: NDArray, values_S: NDArray) -> PchipInterpolator:
    """Return the PCHIP through ascending knots, NaN beyond them. Repeated weights count once."""
    knots, first_indices = np.unique(weights_S, return_index=True)
    values = np.append(values_S[first_indices[:-1]], values_S[-1])
    return PchipInterpolator(knots, values, extrapolate=False)


def _make_strict_cdf(values_G: NDArray) -> NDArray:
    """Return nearly ascending values as a CDF that rises strictly, from exactly 0 to exactly 1."""
    cumulative = np.diff(values_G).clip(min=_MIN_MASS).cumsum()
    return np.concatenate([[0.0], cumulative / cumulative[-1]])


@dataclass(frozen=True, eq=False)
class SurfResult:
    """The last round of `surf`: each slot's preference, objectives and solver state."""

    preferences: NDArray
    points: NDArray
    states: list[Any]


def surf(
    solve: Solver, slots: int = 10, rounds: int = 30, damping: float = 0.3, *, margin: float = 0.0
) -> SurfResult:
    """Algorithm 1: find `slots` evenly spaced points of a two-objective front.

    `solve(preference_K, state)` returns `(objectives_K, state)`. It is called `rounds` times for
    each slot, with that slot's last state, None at first. Every weight is at least `margin`: use
    about 1e-3 with a Chebyshev solver, for which a weight of 0 leaves an objective unconstrained.
    """
    for name, value, is_valid, expected in [
        ("slots", slots, isinstance(slots, int | np.integer) and slots >= 2, "an integer >= 2"),
        ("rounds", rounds, isinstance(rounds, int | np.integer) and rounds > 0, "an integer >= 1"),
        ("damping", damping, 0 < damping <= 1, "in (0, 1]"),
        ("margin", margin, 0 <= margin < 0.5, "in [0, 0.5)"),
    ]:
        if not is_valid:
            raise ValueError(f"{name}={value!r} must be {expected}.")

    arc_length_cdf = ArcLength.uniform()
    states = [None] * slots
    for _ in range(rounds):
        preferences_SK = arc_length_cdf.even_preferences(slots)
        front = _solve_slots(solve, margin + (1 - 2 * margin) * preferences_SK, states)
        arc_length_cdf = arc_length_cdf.refit(preferences_SK, front.points, damping)
        states = front.states
    return front


def _solve_slots(solve: Solver, preferences_SK: NDArray, states: list[Any]) -> SurfResult:
    points = []
    new_states = []
    for preference_K, state in zip(preferences_SK, states, strict=True):
        result = solve(preference_K.copy(), state)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise ValueError(f"solve must return the pair (objectives, state), not {result!r}.")
        point_K = np.asarray(result[0], dtype=float).copy()
        if point_K.shape != (2,) or not np.isfinite(point_K).all():
            raise ValueError(
                f"At preference {preference_K.tolist()}, solve returned the objectives "
                f"{point_K.tolist()}; it must return (objectives, state) with two finite "
                "objectives, since SURF spaces points along a curve."
            )
        points.append(point_K)
        new_states.append(result[1])
    return SurfResult(preferences_SK, np.stack(points), new_states)
