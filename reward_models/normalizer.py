"""Standardizes scores, so that results depend on neither an objective's units nor its outliers.

Only low scores can be outliers. Up to units, +1000 among scores of 0 to 3 is a rare success beside
a small shaping term, which is what training has to find.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from align.errors import RewardError
from reward_models.specs import ObjectiveSpec

MAX_OUTLIER_FRACTION = 0.05  # of the calibration scores
MAX_OUTLIER_VALUES = 2  # distinct ones: a sentinel is a constant, whereas real failures vary
MIN_SCORE_COUNT = 8  # fewer calibration scores do not determine a range
OUTLIER_GAP = 10  # in widths of the other scores' range

logger = logging.getLogger("align.reward_models")


def _extend_lower_bound(scores_N: NDArray, low: float, high: float) -> float:
    """Extend [low, high] down over `scores_N`, until a gap separates it from the remaining ones."""
    for score in np.unique(scores_N[scores_N < low])[::-1].tolist():
        # A range of one value admits the next one: the rare failure of a binary reward.
        is_far = low - score > OUTLIER_GAP * (high - low) and not math.isclose(
            low, high, rel_tol=1e-12
        )
        if is_far and not (score >= 0 and high <= 1):  # a probability near 0 is a real failure
            break
        low = score
    return float(low)


def _find_lowest_inlier(scores_N: NDArray) -> float:
    count = len(scores_N)
    trim_count = math.ceil(MAX_OUTLIER_FRACTION * count) if count >= MIN_SCORE_COUNT else 0
    low = np.unique(np.sort(scores_N)[: trim_count + 1])[: MAX_OUTLIER_VALUES + 1][-1]
    return _extend_lower_bound(scores_N, low, scores_N.max())


def _omit_outliers(name: str, scores_N: NDArray) -> NDArray:
    """Return the inliers. Log the outliers, and a high score that dominates the scale."""
    inliers_N = scores_N[scores_N >= _find_lowest_inlier(scores_N)]
    if outlier_count := len(scores_N) - len(inliers_N):
        logger.info(
            f"objectives.{name}: the mean and the scale omit {outlier_count} of {len(scores_N)} "
            f"scores as outliers, such as {scores_N.min():g}, and training clips such scores. If "
            f"their size is intended, set objectives.{name}.clip_outliers to false."
        )
    if (high := -_find_lowest_inlier(-inliers_N)) < inliers_N.max():
        logger.info(
            f"objectives.{name}: {inliers_N.max():g} is far above the other scores, which reach "
            f"{high:g}, and counts in full as a rare success. If it marks an error, return None."
        )
    return inliers_N


class RewardNormalizer(NamedTuple):
    means_K: NDArray
    scales_K: NDArray
    deviations_K: NDArray  # standard deviations; equal to the scales under `scale: auto`
    # Each objective's lowest and highest calibration inlier; None under `clip_outliers: false`.
    score_ranges: Sequence[tuple[float, float] | None] = ()

    @classmethod
    def fit(cls, scores_NK: NDArray, specs: Mapping[str, ObjectiveSpec]) -> Self:
        """Estimate the statistics from the reference policy's scores, without NaN and outliers."""
        statistics = []
        score_ranges = []
        for (name, spec), raw_scores_N in zip(specs.items(), scores_NK.T, strict=True):
            scores_N = raw_scores_N[~np.isnan(raw_scores_N)]
            if not len(scores_N):
                raise RewardError(
                    f"objectives.{name} returned no finite score for any of {len(raw_scores_N)} "
                    "calibration completions. Make it return a number between -1e30 and 1e30 for "
                    "ordinary completions."
                )
            score_range = None
            if spec.clip_outliers:
                scores_N = _omit_outliers(name, scores_N)
                score_range = float(scores_N.min()), float(scores_N.max())
            score_ranges.append(score_range)
            if spec.scale == "auto" and np.ptp(scores_N) <= 1e-12 * abs(scores_N[0]):
                raise RewardError(
                    f"objectives.{name} returned {scores_N[0]:g} for every calibration completion, "
                    f"so its scale cannot be estimated. Set objectives.{name}.scale to a "
                    "meaningful score difference, such as 1.0."
                )
            scale = scores_N.std() if spec.scale == "auto" else spec.scale
            statistics.append((scores_N.mean(), scale, scores_N.std()))
        means_K, scales_K, deviations_K = np.array(statistics).T
        return cls(means_K, scales_K, deviations_K, score_ranges)

    def clip_outliers(self, scores_SBK: NDArray) -> NDArray:
        """Move each outlier to one unit below the other scores, so that it keeps its rank.

        A slot's median is never an outlier, so a policy can leave the calibration range by any
        distance. The result depends on the whole batch: pass the scores of all processes.
        """
        clipped_SBK = scores_SBK.astype(float)
        for k, score_range in enumerate(self.score_ranges):
            scores_SB = clipped_SBK[..., k]
            if score_range is None or not np.any(scores_SB < score_range[0]):
                continue
            is_scored_SB = ~np.isnan(scores_SB)
            medians_S = np.nanmedian(scores_SB[is_scored_SB.any(axis=1)], axis=1)
            high = max(np.nanmax(scores_SB), score_range[1])
            low = _extend_lower_bound(scores_SB.ravel(), min(*medians_S, score_range[0]), high)
            clipped_SBK[..., k] = scores_SB.clip(min=low - self.scales_K[k])
        return clipped_SBK

    def standardize_scores(self, scores_K: NDArray) -> NDArray:
        return (scores_K - self.means_K) / self.scales_K
