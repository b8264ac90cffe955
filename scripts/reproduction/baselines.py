"""The SURF paper's baselines on Fishwood.

Each returns its policies sorted by the second objective's weight.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from align.pareto.problems.fishwood import (
    compute_returns_and_cost,
    compute_soup_logits,
    optimize_logits,
)

_TOLERANCE = 1e-6


def run_soup(slots: int) -> list[Tensor]:
    return [compute_soup_logits(weight) for weight in np.linspace(0, 1, slots)]


def run_uniform_weights(slots: int) -> list[Tensor]:
    return [optimize_logits(weight, torch.zeros(2, 2)) for weight in np.linspace(0, 1, slots)]


def _solve_from_soup(weight: float) -> Tensor:
    return optimize_logits(weight, compute_soup_logits(weight))


def _compute_values(logits: Tensor) -> Tensor:
    returns_K, cost = compute_returns_and_cost(logits)
    return returns_K - cost


def run_optimistic_linear_support(
    slots: int, solve: Callable[[float], Tensor] = _solve_from_soup
) -> list[Tensor]:
    """Repeatedly solve at the weight with the largest possible improvement."""
    policies = {weight: solve(weight) for weight in (0.0, 1.0)}
    while len(policies) < slots:
        neighbours = pairwise(sorted(policies))
        gap, weight = max(
            _find_corner_weight(a, policies[a], b, policies[b]) for a, b in neighbours
        )
        if gap <= _TOLERANCE:
            break
        policies[weight] = solve(weight)
    return [policies[weight] for weight in sorted(policies)]


def _find_corner_weight(
    low: float, left: Tensor, high: float, right: Tensor
) -> tuple[float, float]:
    """Return the largest possible improvement between `low` and `high`, and its weight."""
    left_K = _compute_values(left).double()
    right_K = _compute_values(right).double()
    difference_K = left_K - right_K
    weight = float(difference_K[0] / (difference_K[0] - difference_K[1]))
    if not low + _TOLERANCE < weight < high - _TOLERANCE:
        return 0.0, low
    optima = [left_K[0].lerp(left_K[1], low), right_K[0].lerp(right_K[1], high)]
    upper_bound = optima[0].lerp(optima[1], (weight - low) / (high - low))
    return float((upper_bound - left_K[0].lerp(left_K[1], weight)).abs()), weight


def run_umod(slots: int, seed: int, rounds: int = 6) -> list[Tensor]:
    """Run the SURF authors' simplified UMOD, which maximizes the minimum pairwise distance."""
    torch.manual_seed(seed)
    weights_S = torch.linspace(0, 1, slots)
    logits = compute_soup_logits(0.0)
    policies = []
    for weight in weights_S.tolist():
        logits = optimize_logits(weight, logits)
        policies.append(logits)
    for _ in range(rounds - 1):
        values_SK = torch.stack([_compute_values(logits) for logits in policies])
        moved_S = _separate_closest_pair(weights_S, values_SK)
        nearest_S = (moved_S[:, None] - weights_S).abs().argmin(dim=1)
        warm_starts = zip(moved_S.tolist(), nearest_S.tolist(), strict=True)
        policies = [optimize_logits(weight, policies[index]) for weight, index in warm_starts]
        weights_S = moved_S
    return policies


def _separate_closest_pair(weights_S: Tensor, values_SK: Tensor) -> Tensor:
    front_model = nn.Sequential(
        nn.Linear(1, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )
    optimizer = torch.optim.Adam(front_model.parameters(), lr=1e-3)
    for _ in range(80):
        optimizer.zero_grad()
        nn.functional.mse_loss(front_model(weights_S[:, None]), values_SK).backward()
        optimizer.step()
    variables_S = weights_S.clone().requires_grad_()
    min_distance = torch.pdist(front_model(variables_S[:, None])).min()
    (gradient_S,) = torch.autograd.grad(min_distance, variables_S)
    moved_S = (weights_S + 0.05 * gradient_S).clamp(0, 1).sort().values
    moved_S[0] = 0
    moved_S[-1] = 1
    return moved_S
