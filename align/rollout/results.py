"""Per-completion results, and J: the one quantity that PPO, the controller and the metrics use."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from align.config.schema import PPOConfig
from align.utils.statistics import compute_mean_and_error, is_significantly_positive
from reward_models.normalizer import RewardNormalizer


class RolloutResults(NamedTuple):
    scores_SBK: NDArray  # raw; NaN where an objective returned no score
    kl_SB: NDArray  # log π − log π_ref, summed over the completion
    lengths_SB: NDArray
    is_truncated_SB: NDArray
    completions_SB: NDArray

    @classmethod
    def concatenate(cls, shards: Sequence[tuple[Sequence[int], Self]]) -> Self:
        """Merge `(prompt_indices, results)` shards, sorted by prompt index."""
        order_B = np.argsort(np.concatenate([indices for indices, _ in shards]))
        fields = zip(*(results for _, results in shards), strict=True)
        return cls(*(np.concatenate(field, axis=1)[:, order_B] for field in fields))

    def select_slots(self, slots: slice) -> RolloutResults:
        return RolloutResults(*(field[slots] for field in self))

    @property
    def scored_SB(self) -> NDArray:
        """A completion with any missing score is excluded from training and from every mean."""
        return ~np.isnan(self.scores_SBK).any(axis=2)

    def compute_mean(self, values_SB: NDArray) -> NDArray:
        """Average over each slot's scored completions. `values_SB` may have trailing axes."""
        return compute_mean_and_error(np.where(self.scored_SB.T, values_SB.T, np.nan).T)[0]

    def compute_objective_values(
        self, reward_normalizer: RewardNormalizer, config: PPOConfig
    ) -> NDArray:
        """Return `j_SBK`: standardized scores minus the KL and EOS penalties; NaN if unscored."""
        costs_SB = config.missing_eos_penalty * self.is_truncated_SB + config.kl_coef * self.kl_SB
        scores_SBK = reward_normalizer.clip_outliers(self.scores_SBK)
        j_SBK = reward_normalizer.standardize_scores(scores_SBK) - costs_SB[..., None]
        return np.where(self.scored_SB[..., None], j_SBK, np.nan)


def has_trade_off(j_SBK: NDArray) -> bool:
    """Whether J[0] − J[1] is significantly higher in the first slot than in the last."""
    contrasts_SB = j_SBK[..., 0] - j_SBK[..., 1]
    (difference,), (error,) = compute_mean_and_error(contrasts_SB[:1] - contrasts_SB[-1:])
    return is_significantly_positive(difference, error)
