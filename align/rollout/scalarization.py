"""The weights that combine advantages: the scalarization's gradient at the batch's mean J."""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from align.config.schema import Config
from align.errors import UserError
from align.pareto.scalarizations import local_weights
from reward_models.normalizer import RewardNormalizer

BOUNDS_MARGIN = 3  # in standard deviations of the reference policy's scores


class ObjectiveBounds(NamedTuple):
    """Upper and lower bounds of the front, in J. Linear scalarization ignores them."""

    ideal_K: NDArray
    floor_K: NDArray

    @classmethod
    def from_points(
        cls, j_SK: NDArray, reward_normalizer: RewardNormalizer, config: Config
    ) -> Self:
        """Use front.ideal and front.floor where set, else a margin beyond `j_SK` and J = 0."""
        deviations_K = reward_normalizer.deviations_K / reward_normalizer.scales_K
        margins_K = BOUNDS_MARGIN * np.where(deviations_K > 1e-9, deviations_K, 1)
        j_SK = np.nan_to_num(j_SK)
        ideal_K = j_SK.max(axis=0, initial=0) + margins_K
        floor_K = j_SK.min(axis=0, initial=0) - margins_K
        return cls(ideal_K, floor_K).apply_settings(config)

    def apply_settings(self, config: Config) -> Self:
        """Return a copy with the values of front.ideal and front.floor."""
        ideal_K, floor_K = self.ideal_K.copy(), self.floor_K.copy()
        for index, name in enumerate(config.objectives):
            ideal_K[index] = config.front.ideal.get(name, ideal_K[index])
            floor_K[index] = config.front.floor.get(name, floor_K[index])
            if ideal_K[index] <= floor_K[index]:
                raise UserError(
                    f"front.ideal.{name}={ideal_K[index]:.3g} must lie above "
                    f"front.floor.{name}={floor_K[index]:.3g}. Both are in J, where the reference "
                    "policy is near 0."
                )
        return type(self)(ideal_K, floor_K)


def compute_scalarization_weights(
    config: Config, objective_bounds: ObjectiveBounds, j_SK: NDArray, preferences_SK: NDArray
) -> NDArray:
    """Return the `weights_SK` that linearize each preference's scalarization at `j_SK`."""
    losses_SK, best_K, worst_K = (
        torch.from_numpy(-np.nan_to_num(j)) for j in (j_SK, *objective_bounds)
    )
    front = config.front
    preferences = torch.tensor(preferences_SK)
    return local_weights(
        front.scalarization, losses_SK, preferences, best_K, worst_K, front.smoothing
    ).numpy()
