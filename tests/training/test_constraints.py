"""Constraints hold on the enumerable model, where a slot's expected scores are exact."""

import json

import numpy as np
import pytest
import torch

from align.errors import UserError
from align.pareto.rays import lattice
from align.pareto.spacing import ArcLength
from align.recipe import load_config
from align.rollout.results import RolloutResults
from align.run.directory import RunDirectory
from align.training.constraints import MultiplierState, apply_constraints, compute_margins
from align.training.controller import StepObservation, compute_controller_update
from align.utils.statistics import compute_lower_bounds
from reward_models.normalizer import RewardNormalizer
from tests.measure_optimum import MIN_COUNT_B, SECTIONS, measure_constrained_run
from tests.utils import read_exported_weights, read_front, run_training

SMALL_PPO = {"batch_size": 8, "minibatch_size": 8, "calibration_size": 32}
NORMALIZER = RewardNormalizer(np.zeros(2), np.ones(2), np.ones(2))
RESULTS = RolloutResults(
    scores_SBK=np.array([[[0.0, 1.0], [2.0, np.nan], [1.0, 3.0]]]),
    kl_SB=np.array([[1.0, 2.0, 6.0]]),
    lengths_SB=np.array([[1, 2, 3]]),
    is_truncated_SB=np.array([[False, False, True]]),
    completions_SB=np.array([["one two three", "four five six", "go go go"]], dtype=object),
)


@pytest.fixture
def apply_multiplier(config_file, monkeypatch):
    """A function that applies one constraint to RESULTS, with a given multiplier."""
    monkeypatch.setattr("align.training.constraints.PROPORTIONAL_GAIN", 0.0)

    def apply_constraint(constraints, multiplier):
        config = load_config(config_file(constraints=constraints))
        integrals = {config.constraint_bounds[0].key: np.array([multiplier])}
        sources = ["one two three four"] * 3
        weights_SK = np.array([[0.8, 0.2]])
        return apply_constraints(config, RESULTS, sources, weights_SK, integrals, NORMALIZER, 100)

    return apply_constraint


@pytest.mark.parametrize(
    ("side", "multiplier", "expected"),
    [
        ("at_least", 0.0, [0.8, 0.2]),
        ("at_least", 0.3, [0.5, 0.5]),
        ("at_least", 1.3, [0.0, 1.5]),
        ("at_most", 0.3, [0.8, -0.1]),
    ],
)
def test_objective_multiplier_changes_weights(apply_multiplier, side, multiplier, expected):
    lagrangian, (status,) = apply_multiplier({"count_b": {side: 2}}, multiplier)

    assert lagrangian.weights_SK[0] == pytest.approx(expected)
    assert status.means_S == [2]
    assert status.violations_S > 0  # a mean at the threshold lacks the margin


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("length", [1, 2, 3]),
        ("cut_off_rate", [0, 0, 1]),
        ("copy_rate", [1, 0, 0]),
        ("repetition", [0, 0, 1]),
    ],
)
def test_measure_multiplier_penalizes_completions_by_their_value(apply_multiplier, name, values):
    lagrangian, (status,) = apply_multiplier({name: {"at_most": 0.5}}, 1.0)

    scale = 1 / 3 if name == "length" else 0.5
    assert lagrangian.penalties_SB[0] == pytest.approx((np.array(values) - 0.5) / scale)
    assert status.means_S == pytest.approx(np.mean(values))


def test_kl_multiplier_raises_kl_coefficient(apply_multiplier):
    lagrangian, _ = apply_multiplier({"kl": {"at_most": 2}}, 1.0)

    assert lagrangian.kl_coefs_S == pytest.approx([0.5 + 1 / 2])


def test_select_accepts_a_mean_at_the_margin_but_not_at_a_third_of_it():
    margin = compute_margins(np.array(0.25), 0.4, heldout_count=200, slot_count=6)
    rng = np.random.default_rng(0)
    means_2 = 0.4 + margin * np.array([1, 1 / 3])
    samples_SB = rng.random((400, 200)) < means_2.repeat(200)[:, None]
    is_accepted_S = compute_lower_bounds(samples_SB.astype(float), 0.05 / 6, minimum=0) >= 0.4

    assert is_accepted_S[:200].mean() >= 0.95
    assert is_accepted_S[200:].mean() <= 0.5


def test_slots_meet_constraint_on_exact_front_and_select_accepts_first(config_file):
    front = {"slots": 3, "warmup_steps": 0, "rounds": 9, "steps_per_round": 12}
    constraints = {"count_b": {"at_least": MIN_COUNT_B}}
    run = run_training(config_file(**SECTIONS | {"front": front}, constraints=constraints))
    result = measure_constrained_run(run)
    print(f"{result=}")

    assert result.scores_S.min() >= MIN_COUNT_B
    assert result.distances_S.max() <= 0.10
    assert result.spacing_cv <= 0.3
    assert result.selected_slot == 0
    assert read_front(run)["constraints"] == {"count_b": {"at_least": 1.0, "at_most": None}}
    assert "constraint" not in [item.kind for item in RunDirectory(run).load_diagnostics()]


@pytest.mark.parametrize("route", ["grid", "hyper"])
def test_impossible_constraint_is_a_diagnostic_and_multipliers_resume(
    config_file, tmp_path, monkeypatch, route
):
    monkeypatch.setattr("align.training.constraints.INTEGRAL_GAIN", 2.0)  # reaches the caps
    constraints = {"count_b": {"at_least": 4}, "length": {"at_most": 0.5}}
    front = {"route": route, "cooldown_rounds": 0}
    path = config_file(constraints=constraints, front=front, ppo=SMALL_PPO)
    run_training(path, "--output_dir", tmp_path / "uninterrupted")
    run_training(path, "--front.rounds", 1)
    run = run_training(path)
    texts = [d.text for d in RunDirectory(run).load_diagnostics() if d.kind == "constraint"]
    metrics = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["constraints"]

    assert [text.split()[0] for text in texts] == [
        "constraints.count_b.at_least=4",
        "constraints.length.at_most=0.5",
    ]
    assert max(metrics["count_b.at_least"]["multiplier"]) == 4
    assert read_exported_weights(run).isfinite().all()
    assert torch.equal(
        read_exported_weights(run), read_exported_weights(tmp_path / "uninterrupted")
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"constraints.copyrate.at_most": 0.5}, "neither an objective nor .* mean copy_rate"),
        ({"constraints.copy_rate.at_most": 60}, "at_most=60 is out of range"),
        ({"constraints.kl.at_least": 1}, "would reward divergence"),
        ({"constraints.kl.atmost": 1}, "Did you mean constraints.kl.at_most"),
        ({"constraints.kl": {}}, "needs at_least or at_most"),
        ({"constraints.kl": 1}, "must be a mapping"),
        ({"constraints.length": {"at_least": 3, "at_most": 2}}, "must be below at_most=2"),
        (
            {
                "objectives.length": {"type": "python", "function": "module:function"},
                "front.slots": 3,
                "constraints.length.at_most": 2,
            },
            "Write scores.length for the objective",
        ),
        ({"ppo.advantage": "rloo"}, "Set ppo.num_generations to 2 or more"),
    ],
)
def test_invalid_setting_names_cause(config_file, overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(config_file(), overrides)


def test_null_removes_constraint(config_file):
    path = config_file(constraints={"kl": {"at_most": 1}})

    assert load_config(path, {"constraints.kl": None}).constraints == {}


@pytest.mark.parametrize(("name", "expected"), [("count_b", 0.8), ("count_a", 0.2)])
def test_surf_moves_inner_slot_to_middle_of_feasible_interval(config_file, name, expected):
    """The front is a line, J = (−w, w), and the constraint clips 60% of it."""
    front = {"slots": 3, "damping": 1.0, "wait_for_ends": False}
    config = load_config(config_file(constraints={name: {"at_least": 1}}, front=front))
    preferences_SK = lattice(2, 3)
    integrals_A = (0.6 - preferences_SK[:, list(config.objectives).index(name)]).clip(min=0)
    state = MultiplierState(preferences_SK, {f"{name}.at_least": integrals_A})
    interval = state.compute_feasible_interval(config)
    cdf = ArcLength.uniform()
    for _ in range(4):
        preferences_SK = cdf.even_preferences(3)
        j_SBK = preferences_SK[:, 1].clip(*interval)[:, None, None] * np.array([[-1, 1]] * 2)
        observations = [StepObservation(preferences_SK, j_SBK)]
        cdf = compute_controller_update(config, cdf, observations, None, interval).arc_length_cdf

    assert cdf.even_preferences(3)[1, 1] == pytest.approx(expected, abs=0.01)
