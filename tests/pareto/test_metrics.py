import math

import numpy as np
import pytest

from align.pareto.metrics import gap_ratio, hypervolume, igd, med, positions, spacing_cv

pytestmark = pytest.mark.filterwarnings("error")


def test_hypervolume_counts_overlap_once_and_ignores_dominated_points():
    points_SK = np.array([[1.0, 3.0], [2.0, 1.0], [3.0, 3.0], [0.0, 9.0]])
    assert hypervolume(points_SK, np.array([4.0, 4.0])) == 7


def test_hypervolume_of_three_objectives():
    points_SK = np.array([[0.0, 1.0, 1.0], [1.0, 0.0, 0.0]])
    assert hypervolume(points_SK, np.full(3, 2.0)) == 2 + 4 - 1


def test_hypervolume_propagates_nan():
    assert math.isnan(hypervolume(np.array([[math.nan, 0.0]]), np.ones(2)))


def test_igd_averages_over_reference_points():
    reference_NK = np.array([[0.0, 0.0], [3.0, 4.0], [0.0, 1.0]])
    assert igd(np.array([[0.0, 0.0], [50.0, 50.0]]), reference_NK) == pytest.approx(2)


def test_spacing_metrics_match_known_chords():
    points_SK = np.array([[0.0, 0.0], [0.6, 0.8], [0.6, 3.8]])

    assert spacing_cv(points_SK) == pytest.approx(0.5)
    assert gap_ratio(points_SK) == pytest.approx(3)
    assert positions(points_SK) == pytest.approx([0, 0.25, 1])


def test_duplicate_point_has_infinite_gap_ratio():
    assert gap_ratio(np.array([[0.0, 1.0], [0.0, 1.0], [1.0, 0.0]])) == math.inf


@pytest.mark.parametrize("slots", [1, 5])
def test_spacing_is_undefined_when_all_points_coincide(slots):
    points_SK = np.ones((slots, 2))

    assert math.isnan(spacing_cv(points_SK))
    assert math.isnan(gap_ratio(points_SK))
    assert positions(points_SK) == pytest.approx(np.linspace(0, 1, slots))


def test_med_pairs_points_with_targets_by_index():
    points_SK = np.array([[0.0, 0.0], [3.0, 4.0], [1.0, 1.0]])
    assert med(points_SK, points_SK[[1, 0, 2]]) == pytest.approx(10 / 3)
