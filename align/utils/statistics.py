"""Standard errors, bootstrap intervals and the paired significance test.

N indexes bootstrap samples: index 0 is the observed value, and the others are resamples.
`groups` labels each row of axis B. Rows with the same label are not independent, so they are
resampled together; G counts the distinct labels.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

SIGNIFICANT_STANDARD_ERRORS = 2  # the threshold for a paired difference
RESAMPLES = 2000
SIGNIFICANCE_LEVEL = 0.05
INTERVAL_QUANTILES = (SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2)
ROUNDING_TOLERANCE = 1e-9
CHUNK_SIZE = 200  # resamples per chunk, to bound memory
NEARLY_CONSTANT_FRACTION = 0.1  # of the plausible range

ValueRange = tuple[float, float]


class ConfidenceInterval(TypedDict):
    value: float
    low: float
    high: float


def get_observed_range(values: NDArray) -> ValueRange:
    return np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)


def estimate_plausible_range(values: NDArray) -> ValueRange:
    """Return the range to assume for a score, including values that the sample may have missed.

    It is 0 to 1 if that contains the scores. Otherwise an unobserved score may differ from any
    observed one by the largest magnitude, so a positive score may be 0. Scores that are all 0 show
    neither a sign nor a magnitude, and get −1 to 1.
    """
    low, high = get_observed_range(values)
    if low >= 0 and 0 < high <= 1:
        return 0.0, 1.0
    magnitude = max(abs(low), abs(high)) or 1.0
    return min(low, high - magnitude), max(high, low + magnitude)


def estimate_interval_range(values: NDArray) -> ValueRange:
    """Return the observed range, or the plausible one if the values are nearly constant."""
    observed, plausible = get_observed_range(values), estimate_plausible_range(values)
    return (
        plausible if np.ptp(observed) < NEARLY_CONSTANT_FRACTION * np.ptp(plausible) else observed
    )


def _sum_groups(values_SB: NDArray, groups: Sequence[Hashable] | None) -> NDArray:
    """Return `sums_SG`, skipping NaN, with the groups in order of first occurrence."""
    filled_SB = np.nan_to_num(values_SB.astype(float))
    if groups is None:
        return filled_SB
    indices = {group: index for index, group in enumerate(dict.fromkeys(groups))}
    sums_SG = np.zeros((len(values_SB), len(indices), *values_SB.shape[2:]))
    np.add.at(sums_SG, (slice(None), [indices[group] for group in groups]), filled_SB)
    return sums_SG


def average_groups(values_SB: NDArray, groups: Sequence[Hashable] | None) -> NDArray:
    """Return `means_SG`, skipping NaN. `values_SB` may have trailing axes."""
    with np.errstate(invalid="ignore"):
        return _sum_groups(values_SB, groups) / _sum_groups(~np.isnan(values_SB), groups)


def bootstrap_means(
    values_SB: NDArray,
    groups: Sequence[str] | None = None,
    value_range: ValueRange | None = None,
    min_weight: float = 0.5,
    max_weight: float = 0.5,
    resample_count: int = RESAMPLES,
) -> NDArray:
    """Return `means_NS` by the Bayesian bootstrap over the groups of axis B, skipping NaN.

    The weights depend only on the groups, so differences between points and calls are paired.
    No resample contains a rare value that the sample missed, so a plain interval is too narrow for
    a nearly constant score. Each point therefore gets two pseudo-observations, at the ends of
    `value_range`, worth `min_weight` and `max_weight` groups. On binary scores, the defaults give
    the Jeffreys interval.
    """
    point_count, row_count = values_SB.shape
    sums_SG = _sum_groups(values_SB, groups)
    counts_SG = _sum_groups(~np.isnan(values_SB), groups)
    (sizes_G,) = _sum_groups(np.ones((1, row_count)), groups)
    group_count = len(sizes_G)
    pseudo_counts_S2 = np.full(
        (point_count, 2), sizes_G @ sizes_G / row_count
    )  # a row's group size
    pseudo_sums_S2 = pseudo_counts_S2 * (value_range or estimate_interval_range(values_SB))
    padded_sums_SG = np.hstack([sums_SG, pseudo_sums_S2])
    padded_counts_SG = np.hstack([counts_SG, pseudo_counts_S2])
    rng = np.random.default_rng(0)

    def compute_means(weights_NG: NDArray) -> NDArray:
        with np.errstate(invalid="ignore"):
            return weights_NG @ padded_sums_SG.T / (weights_NG @ padded_counts_SG.T)

    chunks = [compute_means(np.append(np.ones(group_count), [0, 0])[None])]
    for _ in range(resample_count // CHUNK_SIZE):
        weights_NG = rng.standard_exponential((CHUNK_SIZE, group_count + 2))
        weights_NG[:, group_count:] = rng.standard_gamma([min_weight, max_weight], (CHUNK_SIZE, 2))
        chunks.append(compute_means(weights_NG))
    means_NS = np.concatenate(chunks)
    means_NS[1:, np.count_nonzero(counts_SG, axis=1) < 2] = np.nan  # one group has no variance
    return means_NS


def bootstrap_statistic(
    statistic: Callable[[NDArray], float], groups: Sequence[str]
) -> list[float]:
    """Return the 95% percentile interval of any statistic, resampling whole groups of rows.

    `statistic` takes how often each row was drawn. Resamples on which it is NaN are skipped.
    """
    distinct, group_indices_B = np.unique(groups, return_inverse=True)
    size = len(distinct)
    rng = np.random.default_rng(0)
    samples = [
        statistic(np.bincount(rng.integers(size, size=size), minlength=size)[group_indices_B])
        for _ in range(RESAMPLES)
    ]
    return np.nanquantile(samples, INTERVAL_QUANTILES).tolist()


def compute_confidence_interval(samples_N: NDArray) -> ConfidenceInterval:
    """Return the 95% percentile interval, widened if needed to contain the observed value."""
    value = float(samples_N[0])
    low, high = np.quantile(samples_N[1:], INTERVAL_QUANTILES, method="nearest")
    return ConfidenceInterval(
        value=value, low=float(np.minimum(low, value)), high=float(np.maximum(high, value))
    )


def is_significantly_greater(samples_N: NDArray, other_samples_N: NDArray) -> bool:
    """Whether one bootstrapped mean significantly exceeds another.

    A percentile interval of the difference is unsuitable: it excludes 0 if a single row differs.
    """
    differences_N = samples_N - other_samples_N
    return is_significantly_positive(differences_N[0], differences_N[1:].std())


def is_significantly_positive(difference: float, standard_error: float) -> bool:
    """Whether a paired difference exceeds both its noise and floating-point rounding."""
    return bool(difference > SIGNIFICANT_STANDARD_ERRORS * standard_error + ROUNDING_TOLERANCE)


def compute_lower_bounds(
    values_SB: NDArray,
    alpha: float,
    groups: Sequence[str] | None = None,
    minimum: float | None = None,
) -> NDArray:
    """Return a lower bound on each point's true mean, with confidence `1 - alpha`.

    With one pseudo-observation at the lowest possible value, `minimum`, this is Gaffke's bound,
    which on binary scores is the exact Clopper-Pearson bound.
    """
    if minimum is None:
        minimum, _ = estimate_plausible_range(values_SB)
    means_NS = bootstrap_means(
        values_SB, groups, (minimum, minimum), 1, 0, resample_count=5 * RESAMPLES
    )
    return np.quantile(means_NS[1:], alpha, axis=0)


def compute_mean_and_error(
    values_SB: NDArray, groups: Sequence[str] | None = None
) -> tuple[NDArray, NDArray]:
    """Return the mean over axis 1 and its standard error, skipping NaN; NaN where undefined.

    With `groups`, the standard error is the cluster-robust one.
    """
    is_valid_SB = ~np.isnan(values_SB)
    counts_S = is_valid_SB.sum(axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        means_S = np.nansum(values_SB, axis=1) / counts_S
        residuals_SB = values_SB - means_S[:, None]
        if groups is None:
            return means_S, np.sqrt(np.nansum(residuals_SB**2, axis=1) / (counts_S - 1) / counts_S)
        squares_S = (_sum_groups(residuals_SB, groups) ** 2).sum(axis=1)
        group_counts_S = np.count_nonzero(_sum_groups(is_valid_SB, groups), axis=1)
        variances_S = squares_S * group_counts_S / (group_counts_S - 1) / counts_S**2
        return means_S, np.sqrt(np.where(group_counts_S > 1, variances_S, np.nan))
