import numpy as np
import pytest

from align.pareto.spacing import ArcLength
from align.recipe import load_config
from align.rollout.scalarization import ObjectiveBounds
from align.training.controller import (
    StepObservation,
    compute_controller_update,
    get_slot_preferences,
    refit_to_sampled_preferences,
    sample_preferences,
)

OBJECTIVE_BOUNDS = ObjectiveBounds(np.full(2, 4.0), np.full(2, -1.0))
UNEVEN_FRONT = [[3.0, 0.0], [2.9, 0.5], [2.7, 0.8], [0.0, 3.0]]


def run_controller(config, j_SK, noise=0.1):
    """Return the update, and each slot's next weight on the second objective.

    Prompt difficulty is ten times the gaps between slots, and must cancel.
    """
    rng = np.random.default_rng(0)
    arc_length_cdf = ArcLength.uniform()
    difficulty_BK = rng.normal(0, 10, (200, 2))
    j_SBK = (
        np.array(j_SK)[:, None]
        + difficulty_BK
        - difficulty_BK.mean(axis=0)
        + rng.normal(0, noise, (4, 200, 2))
    )
    observations = [StepObservation(get_slot_preferences(config, arc_length_cdf), j_SBK)]
    update = compute_controller_update(config, arc_length_cdf, observations, OBJECTIVE_BOUNDS)
    return update, get_slot_preferences(config, update.arc_length_cdf)[:, 1]


def test_surf_moves_inner_slots_toward_widest_gap(config_file):
    config = load_config(config_file(front={"handover": False}))
    update, weights_S = run_controller(config, UNEVEN_FRONT)

    assert np.array_equal(update.handover_weights_SS, np.eye(4))
    assert weights_S[[0, 3]].tolist() == [0, 1]
    assert (weights_S[1:3] > [0.37, 0.7]).all()


def test_uniform_controller_keeps_preferences_and_copies_dominant_slot(config_file):
    config = load_config(config_file(front={"controller": "uniform"}))
    update, weights_S = run_controller(config, UNEVEN_FRONT)

    assert weights_S == pytest.approx([0, 1 / 3, 2 / 3, 1])
    assert np.array_equal(update.handover_weights_SS, np.eye(4)[[0, 1, 3, 3]])


def test_insignificant_gain_causes_no_handover(config_file):
    config = load_config(config_file(front={"controller": "uniform"}))
    j_SK = [[2.89, 0], *UNEVEN_FRONT[1:]]
    updates = [run_controller(config, j_SK, noise)[0] for noise in (0.3, 0.001)]

    assert [update.handover_weights_SS[0].argmax() for update in updates] == [0, 1]


def test_chebyshev_causes_no_handover_on_flat_front(config_file):
    config = load_config(config_file(front={"controller": "uniform", "scalarization": "chebyshev"}))
    update, _ = run_controller(config, [[3.0, 0.0], [2.2, 0.8], [0.8, 2.2], [0.0, 3.0]], noise=0.01)

    assert np.array_equal(update.handover_weights_SS, np.eye(4))


def test_moved_slot_interpolates_neighbors_of_its_new_preference(config_file):
    config = load_config(config_file(front={"damping": 1.0}))
    update, weights_S = run_controller(config, UNEVEN_FRONT)

    assert (weights_S[1:3] > 2 / 3).all()
    assert update.handover_weights_SS[[0, 3]].tolist() == np.eye(4)[[0, 3]].tolist()
    assert not update.handover_weights_SS[1:3, :2].any()
    assert update.handover_weights_SS @ [0, 1 / 3, 2 / 3, 1] == pytest.approx(weights_S)


@pytest.mark.parametrize("wait_for_ends", [True, False])
def test_wait_for_ends_skips_update_without_trade_off(config_file, wait_for_ends):
    config = load_config(config_file(front={"wait_for_ends": wait_for_ends}))
    update, _ = run_controller(config, [[1.0, 1.0]] * 4)

    assert np.array_equal(update.arc_length_cdf.cdf_G, ArcLength.uniform().cdf_G) == wait_for_ends
    assert np.array_equal(update.handover_weights_SS, np.eye(4)) == wait_for_ends


def test_refit_recovers_cdf_from_sampled_preferences(config_file):
    config = load_config(config_file(front={"route": "hyper"}))
    rng = np.random.default_rng(0)
    uniform_cdf = ArcLength.uniform()
    observations = []
    for step in range(10):
        preferences_SK = sample_preferences(config, uniform_cdf, step)
        j_SK = np.stack([1 - preferences_SK[:, 1] ** 3, preferences_SK[:, 1] ** 3], axis=1)
        j_SBK = j_SK[:, None] + rng.normal(0, 10, (8, 2))
        observations.append(StepObservation(preferences_SK, j_SBK))
    fitted_cdf = refit_to_sampled_preferences(uniform_cdf, observations, damping=1.0)

    assert fitted_cdf.cdf_G == pytest.approx(uniform_cdf.weights_G**3, abs=1e-3)
