import numpy as np
import pytest

from align.pareto import surf
from align.pareto.metrics import gap_ratio, spacing_cv
from align.pareto.problems.gear import Gear
from align.pareto.spacing import ArcLength

GEAR = Gear(9)
RULE_1 = [0, 0.033615, 0.076279, 0.131832, 0.205155, 0.300936, 0.422538, 0.573659, 0.761580, 1]


def compute_spacing(points_SK):
    return spacing_cv(points_SK), gap_ratio(points_SK)


def make_collinear_points(*distances):
    return np.outer(distances, [0.6, -0.8])


def test_rule_1_matches_known_gear_weights():
    weights_S = ArcLength.from_speed(GEAR.speed).even_preferences(10)[:, 1]

    assert weights_S == pytest.approx(RULE_1, abs=1e-5)
    assert compute_spacing(GEAR.compute_points(weights_S)) == pytest.approx(
        (0.000788, 1.002239), abs=1e-5
    )


@pytest.mark.parametrize(
    ("gear", "expected"), [(9, (0.668685, 6.081774)), (1, (0.107300, 1.337955))]
)
def test_uniform_weights_match_known_gear_spacing(gear, expected):
    weights_S = ArcLength.uniform().even_preferences(10)[:, 1]
    assert compute_spacing(Gear(gear).compute_points(weights_S)) == pytest.approx(
        expected, abs=1e-5
    )


def test_algorithm_1_converges_on_gear():
    early = surf(GEAR.solve, rounds=15)
    late = surf(GEAR.solve, rounds=30)

    assert spacing_cv(early.points) == pytest.approx(0.004033, abs=1e-6)
    assert spacing_cv(late.points) == pytest.approx(1.9e-5, abs=1e-6)
    assert late.preferences[:, 1] == pytest.approx(RULE_1, abs=3e-4)


def test_surf_keeps_state_per_slot_and_returns_last_round():
    def solve(preference_K, history):
        return GEAR.compute_points(preference_K[1]), [*(history or []), preference_K.tolist()]

    front = surf(solve, slots=4, rounds=3)

    assert front.states[0] == [[1, 0]] * 3
    assert front.states[-1] == [[0, 1]] * 3
    assert [history[-1] for history in front.states] == front.preferences.tolist()
    assert front.points == pytest.approx(GEAR.compute_points(front.preferences[:, 1]))


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_preferences_are_invariant_to_common_scale(scale):
    scaled = surf(
        lambda preference_K, _: (scale * GEAR.compute_points(preference_K[1]), None), rounds=5
    )
    assert scaled.preferences == pytest.approx(surf(GEAR.solve, rounds=5).preferences)


@pytest.mark.parametrize(
    "kwargs",
    [{"slots": 1}, {"slots": 2.5}, {"rounds": 0}, {"damping": 0}, {"damping": 2}, {"margin": 0.5}],
)
def test_surf_error_names_invalid_argument(kwargs):
    with pytest.raises(ValueError, match=f"{next(iter(kwargs))}="):
        surf(GEAR.solve, **kwargs)


@pytest.mark.parametrize(
    "result", [([0, np.nan], None), ([np.inf, 0], None), ([1, 2, 3], None), (1, 2), np.ones(2)]
)
def test_surf_rejects_invalid_solver_result(result):
    with pytest.raises(ValueError, match=r"\(objectives, state\)"):
        surf(lambda preference_K, state: result)


@pytest.mark.parametrize("speed", [np.zeros_like, np.negative, lambda weights: weights + np.nan])
def test_rule_1_rejects_invalid_speed(speed):
    with pytest.raises(ValueError, match="speed"):
        ArcLength.from_speed(speed)


def test_refit_interpolates_by_damping():
    arc_length_cdf = ArcLength.uniform(nodes=9)
    refit = arc_length_cdf.refit(
        arc_length_cdf.even_preferences(3), make_collinear_points(0, 9, 10), damping=0.25
    )
    assert refit.cdf_G[4] == pytest.approx(0.75 * 0.5 + 0.25 * 0.9)


def test_segments_next_to_unsure_slot_keep_mass():
    arc_length_cdf = ArcLength.uniform(nodes=9)
    unsure_S = np.array([False, True, False, False, False])
    refit = arc_length_cdf.refit(
        arc_length_cdf.even_preferences(5), make_collinear_points(0, 70, 10, 11, 14), 1.0, unsure_S
    )
    assert np.diff(refit.cdf_G[::2]) == pytest.approx([0.25, 0.25, 0.125, 0.375])


def test_weights_beyond_end_slots_keep_mass():
    arc_length_cdf = ArcLength.uniform(nodes=5)
    refit = arc_length_cdf.refit(
        arc_length_cdf.preferences([0.25, 0.5, 0.75]), make_collinear_points(0, 4, 5), damping=1.0
    )
    assert refit.cdf_G == pytest.approx([0, 0.25, 0.65, 0.75, 1])


@pytest.mark.parametrize(
    ("points_SK", "unsure_S"),
    [(make_collinear_points(3, 3, 3), None), (make_collinear_points(0, 1, 5), np.array([0, 1, 0]))],
)
def test_refit_without_measured_length_keeps_cdf(points_SK, unsure_S):
    arc_length_cdf = ArcLength.from_speed(GEAR.speed)
    refit = arc_length_cdf.refit(arc_length_cdf.even_preferences(3), points_SK, 0.3, unsure_S)
    assert np.array_equal(refit.cdf_G, arc_length_cdf.cdf_G)


def test_refit_rejects_unordered_slots():
    arc_length_cdf = ArcLength.uniform()
    with pytest.raises(ValueError, match="ordered"):
        arc_length_cdf.refit(
            arc_length_cdf.even_preferences(3)[::-1], make_collinear_points(0, 1, 2), 0.3
        )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(5))
def test_cdf_stays_strictly_increasing_with_zero_chords_and_repeated_weights(seed):
    rng = np.random.default_rng(seed)
    arc_length_cdf = ArcLength.uniform()
    for _ in range(40):
        preferences_SK = arc_length_cdf.preferences(np.sort(rng.integers(5, size=7)) / 4)
        points_SK = rng.integers(2, size=(7, 2))
        arc_length_cdf = arc_length_cdf.refit(
            preferences_SK, points_SK, rng.choice([0.3, 1.0]), rng.random(7) < 0.2
        )

        assert (np.diff(arc_length_cdf.cdf_G) > 0).all()
        assert arc_length_cdf.even_preferences(2).tolist() == [[1, 0], [0, 1]]
