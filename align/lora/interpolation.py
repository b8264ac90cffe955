"""The adapter for a preference between slots: an exact weighted sum of their weight deltas."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linprog

from align.lora.weights import Adapters, LoRAWeights, sum_adapters

MIN_WEIGHT = 1e-6  # a smaller one would add rank and have no effect


def compute_interpolation_weights(slots_SK: NDArray, preference_K: NDArray) -> NDArray:
    """Return convex `weights_S`, at most K nonzero, with weights_S @ slots_SK = preference_K.

    Of all such weights, those with the least mean squared distance use the Delaunay simplex
    around the preference: with two objectives, the slots on either side.
    """
    if len(preference_K) == 2:  # this runs for every request, and the solver takes milliseconds
        indices_S = np.arange(len(slots_SK))
        fractional_index = np.interp(preference_K[1], slots_SK[:, 1], indices_S)
        weights_S = 1 - np.abs(fractional_index - indices_S)
    else:
        distances_S = ((slots_SK - preference_K) ** 2).sum(axis=1)
        weights_S = linprog(distances_S, A_eq=slots_SK.T, b_eq=preference_K).x
    weights_S = np.where(weights_S < MIN_WEIGHT, 0, weights_S)
    return weights_S / weights_S.sum()


def interpolate_adapters(adapters: Sequence[Adapters], weights: Sequence[float]) -> Adapters:
    """Return the adapter whose delta is the weighted sum of the deltas of `adapters`."""
    return sum_adapters(
        [
            {name: LoRAWeights(a, float(weight) * b) for name, (a, b) in adapter.items()}
            for adapter, weight in zip(adapters, weights, strict=True)
        ]
    )
