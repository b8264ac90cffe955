"""Preference-order constraints: keep the optima at which one objective matters more."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import nnls
from torch import Tensor

from align.pareto.box import Bounds, Box
from align.pareto.criterion import LossFunction, compute_jacobian


@torch.enable_grad()
def stationary_weights(
    losses: LossFunction, x_BD: Tensor, bounds: Bounds | None = None, tolerance: float = 1e-3
) -> NDArray:
    """Return the `weights_BK`, on the simplex, under which each point's gradients best cancel.

    A bound is active for a variable within `tolerance` of it, as a fraction of the range, and its
    normal then joins the gradients.
    """
    x_BD = x_BD.detach().requires_grad_()
    gradients_BKD = compute_jacobian(losses(x_BD), x_BD).cpu().double().numpy()
    outward_BD = torch.zeros_like(x_BD)
    if bounds is not None:
        box = Box.from_bounds(bounds)
        low_D = box.low_D.to(x_BD)
        high_D = box.high_D.to(x_BD)
        outward_BD[x_BD <= low_D.lerp(high_D, tolerance)] = -1
        outward_BD[x_BD >= high_D.lerp(low_D, tolerance)] = 1
    rows = zip(gradients_BKD, outward_BD.cpu().numpy(), strict=True)
    return np.stack([_solve_min_norm_weights(*row) for row in rows])


def _solve_min_norm_weights(gradients_KD: NDArray, outward_D: NDArray) -> NDArray:
    objectives = len(gradients_KD)
    normals = np.diag(outward_D)[outward_D != 0]
    directions = np.vstack([gradients_KD / (np.abs(gradients_KD).max() or 1.0), normals])
    # The soft constraint that the weights sum to 1 changes the solution's norm, not its direction.
    system = np.vstack([directions.T, np.arange(len(directions)) < objectives])
    weights_K = nnls(system, np.append(np.zeros(len(outward_D)), 1))[0][:objectives]
    return weights_K / weights_K.sum()


def follows_order(weights_BK: NDArray, order: Sequence[int]) -> NDArray:
    """Return `keep_B`: whether each objective in `order` weighs more than the one after it."""
    if not 2 <= len(set(order) & set(range(weights_BK.shape[1]))) == len(order):
        raise ValueError(
            f"order={list(order)} must list two or more different objectives, indexed from 0 "
            f"to {weights_BK.shape[1] - 1}, the most important first."
        )
    return np.diff(weights_BK[:, list(order)], axis=1).max(axis=1) < 0
