"""Exact Pareto Optimal search (Mahapatra and Rajan): balance the weighted losses, then descend."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg import block_diag
from scipy.optimize import linprog
from torch import Tensor

from align.pareto.scalarizations import compute_log_ratios, compute_loss_fractions

_BALANCE_TOLERANCE = 1e-4


def compute_epo_weights(losses_SK: Tensor, rays_SK: Tensor, gradients_SKD: Tensor) -> Tensor:
    """Return the `weights_SK` with which to combine the gradients of these positive losses."""
    fractions_SK = compute_loss_fractions(losses_SK, rays_SK)
    imbalance_S = (fractions_SK * compute_log_ratios(fractions_SK)).sum(dim=-1)
    anchors_SK = rays_SK * (compute_log_ratios(fractions_SK) - imbalance_S[:, None])
    inputs = (gradients_SKD @ gradients_SKD.mT, anchors_SK, fractions_SK, imbalance_S)
    arrays = [tensor.detach().cpu().double().numpy() for tensor in inputs]
    programs = [_build_program(*row) for row in zip(*arrays, strict=True)]
    weights_SK = losses_SK.new_tensor(_solve_programs(programs))
    return torch.where(weights_SK.isnan(), rays_SK, weights_SK)


def _build_program(
    gram_KK: NDArray, anchor_K: NDArray, fractions_K: NDArray, imbalance: float
) -> tuple[NDArray, NDArray, NDArray]:
    """Return (gain, rows, lower_bounds): maximize gain·β on the simplex, rows·β ≥ lower_bounds."""
    # The program is scale-invariant, but the solver's tolerances are absolute.
    gram_KK = gram_KK / (np.abs(gram_KK).max() or 1.0)
    balancing_K = gram_KK @ anchor_K
    if imbalance <= _BALANCE_TOLERANCE:
        lower_bounds = np.append(np.zeros_like(balancing_K), min(0.0, balancing_K.max()))
        return gram_KK.sum(axis=0), np.vstack([gram_KK, balancing_K]), lower_bounds
    if balancing_K.max() <= 0:
        return balancing_K, gram_KK, np.zeros_like(balancing_K)
    is_worst_K = fractions_K == fractions_K.max()
    is_bound_K = is_worst_K | (balancing_K <= 0)
    return (balancing_K, gram_KK[is_bound_K], np.where(is_worst_K, 0.0, balancing_K)[is_bound_K])


def _solve_programs(programs: list[tuple[NDArray, NDArray, NDArray]]) -> NDArray:
    """Return each program's solution, or NaN. They are batched, since linprog's setup dominates."""
    gains, rows, lower_bounds = zip(*programs, strict=True)
    result = linprog(
        -np.concatenate(gains),
        A_ub=-block_diag(*rows),
        b_ub=-np.concatenate(lower_bounds),
        A_eq=block_diag(*np.ones_like(gains)),
        b_eq=np.ones(len(programs)),
    )
    if result.success:
        return result.x.reshape(len(programs), -1)
    if len(programs) == 1:
        return np.full_like(gains, np.nan)
    half = len(programs) // 2
    return np.concatenate([_solve_programs(programs[:half]), _solve_programs(programs[half:])])
