"""Refuses to continue a run whose data, base weights or rewards have changed.

Rewards are compared by their scores and not by their code, so that a fixed crash still resumes.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from align.config.schema import Config
from align.data.readers import Row
from align.data.splits import DataSplits
from align.errors import UserError
from align.run.directory import RunDirectory
from align.run.fingerprint import Fingerprint, ScoredCompletion, compute_weight_digests
from align.utils.loading import resolve_dtype
from reward_models.manager import RewardManager
from reward_models.normalizer import RewardNormalizer

# The root mean square difference, in standard deviations, that rounding may cause.
FLOAT32_TOLERANCE = 0.01
BFLOAT16_TOLERANCE = 0.1
REPEAT_COUNT = 7  # after a difference, these measure the reward's own noise
PERMUTATION_COUNT = 50_000
MAX_P_VALUE = 1e-4


def create_fingerprint(
    config: Config,
    splits: DataSplits,
    batches: list[list[ScoredCompletion]],
    reward_normalizer: RewardNormalizer,
    dtype: torch.dtype,
) -> Fingerprint:
    deviations_K = reward_normalizer.deviations_K
    scales_K = reward_normalizer.scales_K
    return Fingerprint(
        data_digest=splits.compute_digest(),
        weight_digests=compute_weight_digests(config.model),
        batches=batches,
        score_units=np.where(deviations_K > 1e-9 * scales_K, deviations_K, scales_K).tolist(),
        is_float32=dtype == torch.float32,
        max_steps=config.total_steps,
    )


def validate_data(run: RunDirectory, config: Config, digest: str, saved_digest: str | None) -> None:
    if digest != saved_digest:
        data = config.data
        names = f"data.train={data.train}" + (f" or data.eval={data.eval}" if data.eval else "")
        raise make_change_error(run, f"the examples of {names}")


def validate_weights(run: RunDirectory, config: Config, fingerprint: Fingerprint) -> None:
    if keys := fingerprint.find_changed_weights(config.model):
        raise make_change_error(run, f"the weights of {keys[0]}")


def validate_rewards(
    run: RunDirectory,
    config: Config,
    fingerprint: Fingerprint,
    rows: Sequence[Row],
    reward_manager: RewardManager,
    device: torch.device,
) -> None:
    """Score the stored calibration batches again. `rows` are the training examples."""
    batches = [[c.to_reward_input(rows[c.row]) for c in batch] for batch in fingerprint.batches]
    saved_NK = np.array([item.scores for batch in fingerprint.batches for item in batch])
    is_float32 = resolve_dtype(device, config.runtime.dtype) == torch.float32
    tolerance = FLOAT32_TOLERANCE if is_float32 and fingerprint.is_float32 else BFLOAT16_TOLERANCE
    reward_manager.set_progress(0, fingerprint.max_steps)
    changed_indices = find_changed_rewards(
        saved_NK,
        lambda: np.concatenate([reward_manager.compute_scores(batch) for batch in batches]),
        tolerance * np.array(fingerprint.score_units),
    )
    if keys := [f"objectives.{list(config.objectives)[index]}" for index in changed_indices]:
        raise UserError(
            f"the scores of {' and '.join(keys)} for {len(saved_NK)} calibration completions have "
            f"changed since {run.path} started, so its calibration and critic do not apply. "
            "Restore the reward's code or weights, or start a new run in another output_dir. If "
            f"the reward is unchanged but not reproducible, delete {run.fingerprint_path}."
        )


def find_changed_rewards(
    saved_NK: NDArray, compute_scores: Callable[[], NDArray], tolerances_K: NDArray
) -> list[int]:
    """Return the objectives whose new scores differ from `saved_NK` by more than their noise."""
    scores_NK = compute_scores()
    indices = np.flatnonzero(_exceeds_tolerance(scores_NK - saved_NK, tolerances_K)).tolist()
    if not indices:
        return []
    repeats_NKR = np.stack([scores_NK, *(compute_scores() for _ in range(REPEAT_COUNT - 1))], -1)
    is_noisy_K = _exceeds_tolerance(np.ptp(repeats_NKR, axis=2), tolerances_K)
    return [
        k
        for k in indices
        if not is_noisy_K[k] or _compute_p_value(saved_NK[:, k], repeats_NKR[:, k]) < MAX_P_VALUE
    ]


def make_change_error(run: RunDirectory, subject: str) -> UserError:
    return UserError(
        f"{subject} have changed since {run.path} started. Restore them, or start a new run in "
        "another output_dir."
    )


def _exceeds_tolerance(differences_NK: NDArray, tolerances_K: NDArray) -> NDArray:
    """A missing score counts as no difference, since fixing a reward may supply it."""
    return np.sqrt(np.mean(np.nan_to_num(differences_NK) ** 2, axis=0)) > tolerances_K


def _compute_p_value(saved_N: NDArray, repeats_NR: NDArray) -> float:
    """A permutation test: under any noise, a saved score is exchangeable with its repeats.

    Its statistics are the sum and the sum of squares of deviations from each completion's mean.
    """
    scores_NR = np.column_stack([saved_N, repeats_NR])
    scores_NR = scores_NR[~np.isnan(saved_N)]
    deviations_NR = np.nan_to_num(scores_NR - np.nanmean(scores_NR, axis=1, keepdims=True))
    count, column_count = deviations_NR.shape
    choices_PN = np.random.default_rng(0).integers(column_count, size=(PERMUTATION_COUNT, count))
    choices_PN[0] = 0  # the saved scores
    samples_PN = deviations_NR[np.arange(count), choices_PN]
    statistics = np.abs(samples_PN.sum(axis=1)), (samples_PN**2).sum(axis=1)
    return min(float(np.mean(values_P >= values_P[0] * (1 - 1e-9))) for values_P in statistics)
