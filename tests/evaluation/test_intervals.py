"""Interval coverage and selection error rates, measured against the exact model's true scores."""

import numpy as np
import pytest
import torch
from scipy.stats import beta

from align.errors import UserError
from align.evaluation.scoring import score_points
from align.evaluation.selection import select_slot
from align.evaluation.summary import compute_noise_cv
from align.lora.weights import stack_adapters
from align.run.trained_front import TrainedFront
from align.utils.distributed import DistributedContext
from align.utils.statistics import (
    bootstrap_means,
    compute_confidence_interval,
    compute_lower_bounds,
    compute_mean_and_error,
    is_significantly_greater,
)
from reward_models.manager import RewardManager
from tests import exact_model
from tests.utils import run_training

TRIAL_COUNT = 200
ROW_COUNT = 64


def test_interval_coverage_and_selection_error_rate(config_file):
    run = run_training(config_file(front={"steps_per_round": 8}, data={"eval_size": 100}))
    exact = exact_model.ExactEvaluator(run)
    trained_front = TrainedFront(run, {"ppo.batch_size": 512})
    policies = [
        exact.reference_BN,
        *(exact.compute_adapter_logprobs(f"adapters/slot-{s}") for s in range(4)),
    ]
    exact_SK = np.array([exact.compute_expected_scores(policy) for policy in policies])
    policy, prompt_encoder = trained_front.load_policy(torch.device("cpu"))
    population = prompt_encoder.encode([{"post": source} for source in exact.heldout_sources])
    indices = np.random.default_rng(0).integers(len(population), size=TRIAL_COUNT * ROW_COUNT)
    rollout_results = score_points(
        policy,
        stack_adapters([trained_front.load_slot_adapter(slot) for slot in range(4)]),
        [population[index] for index in indices],
        RewardManager(trained_front.config.objectives, torch.device("cpu")),
        trained_front.config,
        DistributedContext(),
    )
    # The worst case is a threshold just above the true score of a slot that would otherwise win.
    thresholds = exact_SK[1:4, 1] + 1e-3
    covered = []
    violation_counts = np.zeros(3)
    selection_counts = np.zeros(3)
    for scores_SBK in np.split(rollout_results.scores_SBK, TRIAL_COUNT, axis=1):
        means_NS = np.hstack([bootstrap_means(scores_SBK[..., k]) for k in range(2)])
        intervals = [compute_confidence_interval(samples_N) for samples_N in means_NS.T]
        truths = exact_SK.T.flatten()
        covered.append([i["low"] <= t <= i["high"] for i, t in zip(intervals, truths, strict=True)])
        columns = {"a": scores_SBK[..., 0], "b": scores_SBK[..., 1]}
        for index, threshold in enumerate(thresholds):
            try:
                slot = select_slot(columns, "a", {"b": threshold}, {}).slot
            except UserError:
                continue
            selection_counts[index] += 1
            violation_counts[index] += exact_SK[1 + slot, 1] < threshold
    coverage = np.mean(covered, axis=0)
    print(f"coverage={coverage.tolist()} {violation_counts=} {selection_counts=}")

    assert 0.90 <= coverage.min() <= coverage.max() <= 0.99
    assert violation_counts.max() <= 0.05 * TRIAL_COUNT
    assert selection_counts[0] >= 0.9 * TRIAL_COUNT


@pytest.mark.parametrize("successes", [20, 37, 40])
def test_binary_lower_bound_matches_clopper_pearson(successes):
    scores_SB = np.array([np.zeros(40), np.arange(40) < successes])

    assert compute_lower_bounds(scores_SB, 0.05)[1] == pytest.approx(
        beta.ppf(0.05, successes, 41 - successes), abs=0.005
    )


@pytest.mark.parametrize("score", [1.0, 0.9999, 100.0])
def test_constant_score_gets_jeffreys_interval(score):
    interval = compute_confidence_interval(bootstrap_means(np.full((3, 8), score))[:, 0])

    assert interval["low"] / score == pytest.approx(beta.ppf(0.025, 8.5, 0.5), abs=0.05)


def test_repeated_rows_add_no_confidence():
    scores_SB = np.random.default_rng(0).normal(size=(2, 8))
    repeated_SB, groups = np.tile(scores_SB, 50), list("abcdefgh" * 50)

    assert bootstrap_means(repeated_SB, groups) == pytest.approx(bootstrap_means(scores_SB))
    assert compute_lower_bounds(repeated_SB, 0.05, groups) == pytest.approx(
        compute_lower_bounds(scores_SB, 0.05)
    )
    np.testing.assert_allclose(
        compute_mean_and_error(repeated_SB, groups), compute_mean_and_error(scores_SB)
    )


def test_differences_are_paired_and_nan_is_skipped():
    scores_B = np.random.default_rng(0).normal(size=50)
    means_NS = bootstrap_means(np.array([scores_B, scores_B + 0.01, [1.0, *[np.nan] * 49]]))
    interval = compute_confidence_interval(means_NS[:, 0])
    difference = compute_confidence_interval(means_NS[:, 1] - means_NS[:, 0])

    assert interval["high"] - interval["low"] > 0.4
    assert list(difference.values()) == pytest.approx([0.01] * 3, abs=0.001)
    assert means_NS[0, 2] == 1
    assert np.isnan(compute_confidence_interval(means_NS[:, 2])["low"])


def test_noise_cv_matches_even_front_with_same_noise():
    uneven_SK = np.array([[0.0, 0], [1, 0], [3, 0], [4, 0], [9, 0], [10, 0]])
    noise_NSK = np.random.default_rng(0).normal(0, 0.1, (2000, 6, 2))
    noise_NSK[0] = 0

    assert compute_noise_cv(uneven_SK + 0 * noise_NSK) == pytest.approx(0)
    assert compute_noise_cv(uneven_SK + noise_NSK) == pytest.approx(0.1 * 2**0.5 / 2, rel=0.15)


@pytest.mark.parametrize(("changed_count", "expected"), [(1, False), (3, False), (8, True)])
def test_significance_needs_more_than_a_few_changed_rows(changed_count, expected):
    means_NS = bootstrap_means(np.array([np.zeros(512), np.arange(512) < changed_count]))

    assert is_significantly_greater(means_NS[:, 1], means_NS[:, 0]) == expected
