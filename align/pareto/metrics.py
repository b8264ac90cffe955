"""Front metrics: dominated volume, evenness of spacing, and distance from the true front.

The spacing metrics take the points in their order along the front, or a stack of such fronts.
"""

import math
from typing import Any

import moocore
import numpy as np
from numpy.typing import NDArray


def hypervolume(points_SK: NDArray, reference_K: NDArray) -> float:
    """Return the volume that the points dominate, up to the reference point."""
    if np.isnan(points_SK).any():
        return math.nan
    return float(moocore.hypervolume(points_SK, ref=reference_K))


def igd(points_SK: NDArray, reference_NK: NDArray) -> float:
    """Return the mean distance from a reference point to the nearest of the points."""
    return float(moocore.igd(points_SK, ref=reference_NK))


def med(points_SK: NDArray, targets_SK: NDArray) -> float:
    """Return the mean Euclidean distance from each ray's point to the same ray's target."""
    return float(np.linalg.norm(points_SK - targets_SK, axis=1).mean())


def compute_chord_lengths(points_SK: NDArray) -> NDArray:
    """Return the S − 1 distances between consecutive points."""
    return np.linalg.norm(np.diff(np.asarray(points_SK, dtype=float), axis=-2), axis=-1)


@np.errstate(invalid="ignore")
def spacing_cv(points_SK: NDArray) -> Any:
    """Return the chords' coefficient of variation (ddof=0); NaN if all points coincide."""
    lengths = compute_chord_lengths(points_SK)
    return lengths.std(axis=-1) / lengths.mean(axis=-1) if lengths.size else math.nan


@np.errstate(invalid="ignore", divide="ignore")
def gap_ratio(points_SK: NDArray) -> Any:
    """Return the longest chord over the shortest; inf if two points coincide, NaN if all do."""
    lengths = compute_chord_lengths(points_SK)
    return lengths.max(axis=-1) / lengths.min(axis=-1) if lengths.size else math.nan


def positions(points_SK: NDArray) -> NDArray:
    """Return each point's fraction of the total chord length; uniform if all points coincide."""
    lengths_S = np.concatenate([[0.0], compute_chord_lengths(points_SK).cumsum()])
    return lengths_S / lengths_S[-1] if lengths_S[-1] else np.linspace(0.0, 1.0, len(lengths_S))
