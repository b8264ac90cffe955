"""The gradient of hypervolume, which spreads a batch of points along the front."""

import moocore
import numpy as np
from numpy.typing import NDArray

from align.pareto.metrics import hypervolume


def compute_hypervolume_weights(points_SK: NDArray, reference_K: NDArray) -> NDArray:
    """Return, for each point, the unit `weights_SK` whose descent grows its layer's hypervolume.

    Points are sorted into non-dominated layers, so that dominated ones get a gradient too. The
    reference point is extended, if needed, to 10% beyond the worst point.
    """
    worst_K = points_SK.max(axis=0)
    reference_K = np.maximum(reference_K, worst_K + 0.1 * np.abs(worst_K))
    layers_S = moocore.pareto_rank(points_SK)
    weights_SK = np.zeros_like(points_SK)
    for layer in np.unique(layers_S):
        in_layer_S = layers_S == layer
        weights_SK[in_layer_S] = _compute_face_areas(points_SK[in_layer_S], reference_K)
    norms_S = np.linalg.norm(weights_SK, axis=1, keepdims=True)
    return weights_SK / np.where(norms_S > 0, norms_S, 1)


def _compute_face_areas(points_SK: NDArray, reference_K: NDArray) -> NDArray:
    """Return −∂HV/∂f: the area of each face of a point's box that no other box covers."""
    areas_SK = np.zeros_like(points_SK)
    for axis in range(len(reference_K)):
        order_S = points_SK[:, axis].argsort()
        projections = np.delete(points_SK[order_S], axis, 1)
        projected_reference = np.delete(reference_K, axis)
        covered_S = [
            hypervolume(projections[: count + 1], projected_reference)
            for count in range(len(projections))
        ]
        areas_SK[order_S, axis] = np.diff(covered_S, prepend=0)
    return areas_SK
