import logging

import numpy as np
import pytest

from align.config.schema import PPOConfig
from align.rollout.results import RolloutResults
from reward_models.normalizer import RewardNormalizer
from reward_models.specs import PythonSpec

SCORES = np.random.default_rng(0).binomial(3, 0.15, 256).astype(float)


def fit_normalizer(scores, **settings):
    specs = {"a": PythonSpec(function="m:a", **settings)}
    return RewardNormalizer.fit(np.array(scores, float)[:, None], specs)


def clip_scores(normalizer, *slot_scores):
    return normalizer.clip_outliers(np.array(slot_scores, float)[..., None])[..., 0].tolist()


@pytest.mark.parametrize("outliers", [[-1000], [-1e300], [-1e6, *[-1000] * 9]])
def test_calibration_ignores_outliers(outliers):
    normalizer = fit_normalizer([*SCORES, *outliers])

    assert normalizer.means_K == pytest.approx([SCORES.mean()])
    assert normalizer.scales_K == pytest.approx([SCORES.std()])


@pytest.mark.parametrize(
    "scores",
    [
        [0] * 255 + [1],
        [0] * 4095 + [100],
        [10] * 255 + [0],
        [0.3] * 250 + [0.1 + 0.2] * 5 + [0],
        [*(2 - 0.001 * SCORES), -0.001, -0.002, -0.003],
        [*np.linspace(0.001, 0.002, 255), 0.99],
        [*SCORES, *[-1000] * 30],
        np.random.default_rng(0).lognormal(0, 1.5, 256),
        [0, 1, 100],
    ],
    ids=[
        "success",
        "large success",
        "failure",
        "failure with rounding error",
        "failures with shaping",
        "probability",
        "frequent",
        "heavy tail",
        "few",
    ],
)
def test_ordinary_scores_are_not_outliers(scores):
    normalizer = fit_normalizer(scores)
    batch = [scores[0]] * 7 + [scores[-1]]

    assert normalizer.scales_K == pytest.approx([np.std(scores)])
    assert clip_scores(normalizer, batch) == [batch]


@pytest.mark.parametrize("success_count", [0, 1, 8])
@pytest.mark.parametrize("length_penalty", [1e-3, 1e-6])
def test_rare_success_with_shaping_term_keeps_its_size(success_count, length_penalty):
    lengths_N = np.random.default_rng(0).integers(5, 40, 256)
    scores_N = 2.0 * (np.arange(256) < success_count) - length_penalty * lengths_N
    normalizer = fit_normalizer([*scores_N, -1000])
    batch = [*scores_N[-7:], 2.0 - length_penalty * 40]

    assert normalizer.scales_K == pytest.approx([scores_N.std()])
    assert clip_scores(normalizer, batch) == [batch]


@pytest.mark.parametrize("failure_count", [0, 1])
def test_rare_low_probability_keeps_its_size(failure_count):
    scores_N = np.random.default_rng(0).uniform(0.998, 1, 256)
    scores_N[:failure_count] = 0.01
    normalizer = fit_normalizer([*scores_N, -1000])

    assert normalizer.scales_K == pytest.approx([scores_N.std()])
    assert clip_scores(normalizer, [0.999, 0.999, 0.01]) == [[0.999, 0.999, 0.01]]


@pytest.mark.parametrize(("factor", "offset"), [(100, 7), (1e-3, 0), (1e-4, -5)])
def test_standardized_scores_are_invariant_to_units(factor, offset):
    rng = np.random.default_rng(0)
    clipped_count = 0
    for _ in range(200):
        scores_SB = rng.choice(rng.normal(size=rng.choice([2, 4, 100])), (3, 64))
        is_extreme_SB = rng.random(scores_SB.shape) < 0.02
        extremes_N = rng.choice([-1, -1, 1], 3) * 10 ** rng.uniform(0, 4, 3)
        scores_SB[is_extreme_SB] = rng.choice(extremes_N, is_extreme_SB.sum())
        scores_SB *= 10 ** rng.uniform(-2, 2)
        standardized = []
        for values_SB in (scores_SB, factor * scores_SB + offset):
            normalizer = fit_normalizer(values_SB[0])
            clipped_SB = np.array(clip_scores(normalizer, *values_SB[1:]))
            standardized.append(normalizer.standardize_scores(clipped_SB))
        clipped_count += np.any(clipped_SB != values_SB[1:])

        np.testing.assert_allclose(*standardized, rtol=1e-5, atol=1e-5)
    assert 20 < clipped_count < 180


@pytest.mark.parametrize(
    ("score", "message"),
    [(-1000, "omit 1 of 257 scores as outliers, such as -1000"), (1000, "1000 is far above")],
)
def test_calibration_logs_extreme_score(caplog, score, message):
    with caplog.at_level(logging.INFO, "align"):
        fit_normalizer(SCORES)
        fit_normalizer([*SCORES, score])

    assert len(caplog.messages) == 1
    assert message in caplog.text


def test_outlier_is_found_beside_rare_success():
    scores = [0] * 254 + [1]

    assert fit_normalizer([*scores, -1000]).scales_K == pytest.approx([np.std(scores)])


def test_outlier_in_training_counts_as_one_unit_below_other_scores():
    normalizer = fit_normalizer(SCORES, scale=2)
    scores_SBK = np.array([[3, 3, 3, -1000], [np.nan] * 4])[..., None]
    zeros_SB = np.zeros((2, 4))
    results = RolloutResults(scores_SBK, *[zeros_SB] * 4)
    j_SBK = results.compute_objective_values(normalizer, PPOConfig())

    assert j_SBK[0, :, 0] == pytest.approx((np.array([3, 3, 3, -2]) - SCORES.mean()) / 2)
    assert np.isnan(j_SBK[1]).all()


def test_slot_far_beyond_calibration_range_is_not_clipped():
    batch = [[0, 1, 0, 2], [900, 901, 1000, 2]]

    assert clip_scores(fit_normalizer(SCORES), *batch) == batch


def test_clip_outliers_false_keeps_every_score():
    scores = [*SCORES, -1000]
    normalizer = fit_normalizer(scores, clip_outliers=False)

    assert normalizer.scales_K == pytest.approx([np.std(scores)])
    assert clip_scores(normalizer, [0, 1, -1e6]) == [[0, 1, -1e6]]
