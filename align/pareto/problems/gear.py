"""SURF's gear toy: one front, which the weights traverse at a speed set by the gear."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Gear:
    """Minimize the weighted sum of x²/2 and √gear·(1 − x)²/2, measured as (x², (1 − x)²)."""

    gear: float

    def optimum(self, weights: NDArray) -> NDArray:
        ratio = math.sqrt(self.gear)
        return ratio * weights / (1 + (ratio - 1) * weights)

    def compute_points(self, weights: NDArray) -> NDArray:
        x = self.optimum(weights)
        return np.stack([x**2, (1 - x) ** 2], axis=-1)

    def speed(self, weights: NDArray) -> NDArray:
        ratio = math.sqrt(self.gear)
        x = self.optimum(weights)
        return 2 * np.hypot(x, 1 - x) * ratio / (1 + (ratio - 1) * weights) ** 2

    def solve(self, preference_K: NDArray, state: None) -> tuple[NDArray, None]:
        return self.compute_points(preference_K[1]), state
