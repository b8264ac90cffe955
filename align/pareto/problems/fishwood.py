"""Fishwood: a two-state decision process that trades fish against wood, under a KL cost.

State 0 is fishing and state 1, the start, is the woods. An action names the next state, and a
policy is a 2 × 2 table of logits. Points are the negated returns (fish, wood), without the cost.
"""

import math
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor

DISCOUNT = 0.995
KL_COEF = 0.5
FISH_REWARD = 0.1
WOOD_REWARD = 0.9
_TOLERANCE = 1e-8


def compute_returns_and_cost(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return a policy's `returns_K` and its KL cost against the uniform policy."""
    log_policy = logits.log_softmax(dim=1)
    policy = log_policy.exp()
    start = logits.new_tensor([0.0, 1 - DISCOUNT])
    occupancy = torch.linalg.solve(torch.eye(2) - DISCOUNT * policy.T, start)
    kl = (policy * (log_policy + math.log(2))).sum(dim=1)
    return occupancy * logits.new_tensor([FISH_REWARD, WOOD_REWARD]), KL_COEF * occupancy @ kl


def compute_point(logits: Tensor) -> NDArray:
    return -compute_returns_and_cost(logits)[0].double().numpy()


def _compute_optimal_log_odds(weights: NDArray | float) -> NDArray | float:
    return DISCOUNT * (weights * WOOD_REWARD - (1 - weights) * FISH_REWARD) / KL_COEF


def compute_optimal_logits(weight: float) -> Tensor:
    """Return the optimal policy, which selects state 1 with the same odds from both states."""
    return torch.tensor([[0.0, _compute_optimal_log_odds(weight)]] * 2, dtype=torch.float64)


def speed(weights: NDArray) -> NDArray:
    """Return the speed along the front, a straight segment, up to a constant factor."""
    woods_probability = expit(_compute_optimal_log_odds(weights))
    return woods_probability * (1 - woods_probability)


def optimize_logits(
    weight: float, initial_logits: Tensor, steps: int = 100, tolerance: float = _TOLERANCE
) -> Tensor:
    """Run the paper's inner solver: Adam from zero moments, until the value converges."""
    logits = initial_logits.clone().requires_grad_()
    optimizer = torch.optim.Adam([logits], lr=0.05, maximize=True)
    preference_K = logits.new_tensor([1 - weight, weight])
    previous_value = math.inf
    for _ in range(steps):
        returns_K, cost = compute_returns_and_cost(logits)
        value = preference_K @ returns_K - cost
        if abs(value.item() - previous_value) < tolerance:
            break
        previous_value = value.item()
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
    return logits.detach()


@cache
def _optimize_end_logits(weight: float) -> Tensor:
    return optimize_logits(weight, torch.zeros(2, 2), steps=400)


def compute_soup_logits(weight: float) -> Tensor:
    """Return the linear interpolation of the two single-objective policies."""
    return (1 - weight) * _optimize_end_logits(0.0) + weight * _optimize_end_logits(1.0)


def solve_exactly(preference_K: NDArray, state: None) -> tuple[NDArray, None]:
    return compute_point(compute_optimal_logits(preference_K[1])), state


def solve_with_adam(
    preference_K: NDArray, logits: Tensor | None, tolerance: float = _TOLERANCE
) -> tuple[NDArray, Tensor]:
    """Warm-start from the slot's `logits`, or from the soup if they are None."""
    weight = float(preference_K[1])
    initial_logits = compute_soup_logits(weight) if logits is None else logits
    logits = optimize_logits(weight, initial_logits, tolerance=tolerance)
    return compute_point(logits), logits


def compute_points(policies: list[Tensor]) -> NDArray:
    return np.stack([compute_point(logits) for logits in policies])
