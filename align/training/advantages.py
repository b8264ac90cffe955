"""Advantage estimation: pure functions from per-token rewards to an `AdvantageBatch`.

`ppo.compute_advantages` is the estimators' only caller. The axis B holds each prompt's G
completions consecutively. The axis C has one channel for each objective, then one for the cost
(the KL, EOS and constraint penalties). Channels stay separate until `scalarize_advantages`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

AllReduceSum = Callable[[Tensor], Tensor]

VARIANCE_EPSILON = 1e-8


class CriticTargets(NamedTuple):
    old_values_SBTC: Tensor
    returns_SBTC: Tensor


class AdvantageBatch(NamedTuple):
    mask_SBT: Tensor  # False on padding, and on completions without a score or a baseline
    advantages_SBT: Tensor  # scalarized and normalized
    explained_variance_S: Tensor  # of the returns, by the baseline
    critic_targets: CriticTargets | None = None


def estimate_gae_advantages(
    rewards_SBTC: Tensor,
    values_SBTC: Tensor,
    mask_SBT: Tensor,
    weights_SK: Tensor,
    gae_lambda: float,
    all_reduce_sum: AllReduceSum,
) -> AdvantageBatch:
    """Run GAE on each channel, scalarize by `weights_SK`, and whiten over all processes."""
    advantages_SBTC = compute_gae(rewards_SBTC, values_SBTC, mask_SBT, gae_lambda)
    returns_SBTC = advantages_SBTC + values_SBTC
    advantages_SBT = scalarize_advantages(advantages_SBTC, weights_SK)
    returns_SBT = scalarize_advantages(returns_SBTC, weights_SK)
    _, residual_variances_S = compute_masked_moments(advantages_SBT, mask_SBT, all_reduce_sum)
    _, return_variances_S = compute_masked_moments(returns_SBT, mask_SBT, all_reduce_sum)
    return AdvantageBatch(
        mask_SBT=mask_SBT,
        advantages_SBT=whiten_advantages(advantages_SBT, mask_SBT, all_reduce_sum),
        explained_variance_S=1 - residual_variances_S / return_variances_S,
        critic_targets=CriticTargets(values_SBTC, returns_SBTC),
    )


def estimate_rloo_advantages(
    rewards_SBTC: Tensor,
    mask_SBT: Tensor,
    weights_SK: Tensor,
    group_size: int,
    all_reduce_sum: AllReduceSum,
) -> AdvantageBatch:
    """REINFORCE leave-one-out (Ahmadian et al.), scaled to unit variance over all processes.

    Every token gets its completion's return minus the mean return of the group's other scored
    completions. The return includes the KL cost of the whole completion: at the optimum it is
    then constant within a group, so the gradient's variance vanishes there.
    """
    returns_SB = scalarize_advantages(rewards_SBTC, weights_SK).sum(dim=2)
    returns_SPG = returns_SB.unflatten(1, (-1, group_size))
    is_scored_SPG = mask_SBT[..., 0].unflatten(1, (-1, group_size))
    other_counts_SP1 = is_scored_SPG.sum(dim=2, keepdim=True) - 1
    other_sums_SPG = (returns_SPG * is_scored_SPG).sum(dim=2, keepdim=True) - returns_SPG
    advantages_SPG = returns_SPG - other_sums_SPG / other_counts_SP1.clamp(min=1)
    mask_SBT = mask_SBT & (is_scored_SPG & (other_counts_SP1 > 0)).flatten(1)[..., None]
    advantages_SBT = advantages_SPG.flatten(1)[..., None] * mask_SBT
    # Not centered over tokens, which would add a term that grows with a completion's length.
    means_S, variances_S = compute_masked_moments(advantages_SBT, mask_SBT, all_reduce_sum)
    _, return_variances_S = compute_masked_moments(returns_SB[..., None], mask_SBT, all_reduce_sum)
    scales_S = (variances_S + means_S**2 + VARIANCE_EPSILON).rsqrt()
    return AdvantageBatch(
        mask_SBT=mask_SBT,
        advantages_SBT=advantages_SBT * scales_S[:, None, None],
        explained_variance_S=1 - variances_S / return_variances_S,
    )


def compute_gae(
    rewards_SBTC: Tensor, values_SBTC: Tensor, mask_SBT: Tensor, gae_lambda: float
) -> Tensor:
    """Generalized advantage estimation (Schulman et al.) with γ = 1, for all channels at once."""
    values_SBTC = values_SBTC * mask_SBT[..., None]
    deltas_SBTC = rewards_SBTC + F.pad(values_SBTC[:, :, 1:], (0, 0, 0, 1)) - values_SBTC
    steps_T = torch.arange(mask_SBT.shape[2], device=mask_SBT.device)
    decay_TT = (gae_lambda ** (steps_T - steps_T[:, None]).clamp(min=0)).triu()
    return torch.einsum("tu,sbuc->sbtc", decay_TT, deltas_SBTC)


def compute_token_rewards(
    scores_SBK: Tensor, penalties_SB: Tensor, kl_costs_SBT: Tensor, mask_SBT: Tensor
) -> Tensor:
    """Return `rewards_SBTC`: scores and penalty on the last token, and the KL cost on each."""
    is_last_SBT = mask_SBT & ~F.pad(mask_SBT[..., 1:], (0, 1))
    terminal_rewards_SBC = torch.cat([scores_SBK, -penalties_SB[..., None]], dim=2)
    rewards_SBTC = torch.where(is_last_SBT[..., None], terminal_rewards_SBC[:, :, None], 0.0)
    rewards_SBTC[..., -1] -= kl_costs_SBT * mask_SBT
    return rewards_SBTC


def scalarize_advantages(advantages_SBTC: Tensor, weights_SK: Tensor) -> Tensor:
    """Sum the channels. The cost has weight 1: every J includes it, and `weights_SK` sum to 1."""
    return torch.einsum("sbtc,sc->sbt", advantages_SBTC, F.pad(weights_SK, (0, 1), value=1.0))


def compute_masked_moments(
    values_SBT: Tensor, mask_SBT: Tensor, all_reduce_sum: AllReduceSum
) -> tuple[Tensor, Tensor]:
    """Return each slot's mean and variance over the tokens in `mask_SBT`."""
    counts_S = all_reduce_sum(mask_SBT.sum(dim=(1, 2))).clamp(min=1)
    means_S = all_reduce_sum((values_SBT * mask_SBT).sum(dim=(1, 2))) / counts_S
    squares_SBT = (values_SBT - means_S[:, None, None]) ** 2 * mask_SBT
    return means_S, all_reduce_sum(squares_SBT.sum(dim=(1, 2))) / counts_S


def whiten_advantages(
    advantages_SBT: Tensor, mask_SBT: Tensor, all_reduce_sum: AllReduceSum
) -> Tensor:
    """Normalize each slot's advantages to mean 0 and variance 1."""
    means_S, variances_S = compute_masked_moments(advantages_SBT, mask_SBT, all_reduce_sum)
    centered_SBT = (advantages_SBT - means_S[:, None, None]) * mask_SBT
    return centered_SBT * (variances_S + VARIANCE_EPSILON).rsqrt()[:, None, None]
