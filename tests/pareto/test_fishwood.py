import numpy as np
import pytest
import torch

from align.pareto import surf
from align.pareto.metrics import gap_ratio, hypervolume, igd, spacing_cv
from align.pareto.problems import fishwood
from align.pareto.spacing import ArcLength

WEIGHTS_S = np.linspace(0, 1, 11)


def compute_exact_points(weights):
    return fishwood.compute_points([fishwood.compute_optimal_logits(weight) for weight in weights])


def compute_metrics(points_SK):
    volume = hypervolume(points_SK, np.array([0.2, 0.2]))
    distance = igd(points_SK, compute_exact_points(np.linspace(0, 1, 201)))
    return spacing_cv(points_SK), gap_ratio(points_SK), volume, distance


def test_exact_returns_match_known_values():
    expected = np.array([[0.054684, 0.407845], [0.030933, 0.621605], [0.014224, 0.771988]])
    assert -compute_exact_points([0, 0.5, 1]) == pytest.approx(expected, abs=1e-6)


def test_uniform_weights_with_exact_solver_match_known_metrics():
    expected = (0.199854, 1.896048, 0.239417, 0.009097)
    assert compute_metrics(compute_exact_points(WEIGHTS_S)) == pytest.approx(expected, abs=1e-5)


def test_uniform_weights_with_adam_match_paper():
    policies = [fishwood.optimize_logits(w, torch.zeros(2, 2), tolerance=0) for w in WEIGHTS_S]
    expected = (0.194120, 1.749898, 0.239736)
    assert compute_metrics(fishwood.compute_points(policies))[:3] == pytest.approx(
        expected, abs=1e-3
    )


def test_rule_1_spacing_is_even():
    weights_S = ArcLength.from_speed(fishwood.speed).even_preferences(11)[:, 1]
    inner = [
        0.082063,
        0.163886,
        0.246567,
        0.33127,
        0.419338,
        0.512437,
        0.612786,
        0.723573,
        0.849775,
    ]

    assert weights_S == pytest.approx([0, *inner, 1], abs=1e-5)
    assert compute_metrics(compute_exact_points(weights_S)) == pytest.approx(
        (0, 1, 0.239446, 0.009110), abs=1e-5
    )


def test_algorithm_1_with_exact_solver_matches_known_metrics():
    arc_length_cdf = ArcLength.uniform(nodes=201)
    for _ in range(15):
        preferences_SK = arc_length_cdf.even_preferences(11)
        points_SK = compute_exact_points(preferences_SK[:, 1])
        arc_length_cdf = arc_length_cdf.refit(preferences_SK, points_SK, damping=0.3)

    assert compute_metrics(points_SK) == pytest.approx(
        (0.001447, 1.004549, 0.239446, 0.009104), abs=1e-5
    )


@pytest.mark.parametrize("solve", [fishwood.solve_exactly, fishwood.solve_with_adam])
def test_surf_halves_published_spacing_cv(solve):
    assert spacing_cv(surf(solve, slots=11, rounds=15, damping=0.3).points) <= 0.013
