"""After `align train`, every exported slot is at the optimum computed by enumeration."""

import numpy as np
import pytest
import torch

from align.pareto.metrics import spacing_cv
from align.pareto.rays import lattice
from align.pareto.scalarizations import scalarize_smooth
from tests.exact_model import ExactEvaluator, compute_kl
from tests.utils import run_export, run_training

PPO = {"kl_coef": 0.2, "batch_size": 128, "minibatch_size": 128}
FRONT = {"slots": 6, "warmup_steps": 10, "rounds": 10, "cooldown_rounds": 0, "steps_per_round": 24}
GROUPS = {"batch_size": 32, "minibatch_size": 32, "num_generations": 4, "advantage": "rloo"}
DATA = {"eval_size": 200}  # each prompt has its own front, so a small sample would be biased


@pytest.mark.parametrize("scope", ["all", "response"])
def test_slots_reach_optimum_and_surf_spaces_them_evenly(config_file, scope):
    evaluator = ExactEvaluator(
        run_training(config_file(data=DATA, ppo=PPO, front=FRONT, lora={"scope": scope}))
    )
    optima = [
        evaluator.compute_optimal_logprobs(point["preference"].values())
        for point in evaluator.front["points"]
    ]
    learned = [
        evaluator.compute_adapter_logprobs(point["adapter"]) for point in evaluator.front["points"]
    ]
    distances = [
        [compute_kl(actual, expected), compute_kl(expected, actual)]
        for actual, expected in zip(learned, optima, strict=True)
    ]
    endpoint_kls = [
        [compute_kl(endpoint, evaluator.reference_BN), compute_kl(evaluator.reference_BN, endpoint)]
        for endpoint in optima[::5]
    ]
    uniform_cv = spacing_cv(
        np.array(
            [
                evaluator.compute_exact_j(evaluator.compute_optimal_logprobs(w))
                for w in lattice(2, 6)
            ]
        )
    )
    surf_cv = spacing_cv(np.array([evaluator.compute_exact_j(actual) for actual in learned]))
    print(f"{np.max(distances)=:.3f} {np.min(endpoint_kls)=:.2f} {uniform_cv=:.3f} {surf_cv=:.3f}")

    assert np.min(endpoint_kls) >= 2
    assert np.max(distances) <= 0.10
    assert uniform_cv >= 0.5
    assert surf_cv <= 0.10


def test_three_objectives_use_lattice_and_reach_optima_with_groups(config_file):
    rewards = ("count_a", "count_b", "count_c")
    front = FRONT | {"rounds": 4}
    ppo = PPO | GROUPS | {"kl_coef": 0.3, "learning_rate": 2e-3}
    path = config_file(rewards=rewards, ppo=ppo, front=front, lora={"scope": "response"})
    evaluator = ExactEvaluator(run_training(path))
    preferences = [list(point["preference"].values()) for point in evaluator.front["points"]]

    assert preferences == lattice(3, 6).tolist()
    assert evaluator.front["metrics"]["spacing_cv"] is None
    for point, preference in zip(evaluator.front["points"], preferences, strict=True):
        assert (
            compute_kl(
                evaluator.compute_adapter_logprobs(point["adapter"]),
                evaluator.compute_optimal_logprobs(preference),
            )
            <= 0.05
        )


@pytest.mark.parametrize(
    ("rewards", "ppo", "max_distance"),
    [(("count_a", "count_b"), PPO, 0.15), (("count_a", "count_b", "count_c"), PPO | GROUPS, 0.05)],
    ids=["gae", "rloo"],
)
def test_hypernetwork_reaches_optimum_at_unseen_preferences(
    config_file, rewards, ppo, max_distance
):
    run = run_training(
        config_file(
            rewards=rewards, data=DATA, ppo=ppo, front=FRONT | {"route": "hyper"}, lora={"rank": 18}
        )
    )
    evaluator = ExactEvaluator(run)
    distances = []
    for preference in np.random.default_rng(0).dirichlet(np.ones(len(rewards)), 8):
        preference_argument = ",".join(
            f"{name}={w}" for name, w in zip(rewards, preference, strict=True)
        )
        actual = evaluator.compute_adapter_logprobs(
            run_export(run, "--preference", preference_argument)
        )
        expected = evaluator.compute_optimal_logprobs(preference)
        distances += [compute_kl(actual, expected), compute_kl(expected, actual)]
    print(f"{max(distances)=:.3f}")

    assert max(distances) <= max_distance
    if len(rewards) == 2:
        exports = [
            evaluator.compute_adapter_logprobs(run_export(run, "--position", t))
            for t in np.linspace(0, 1, 6)
        ]
        position_cv = spacing_cv(
            np.array([evaluator.compute_exact_j(actual) for actual in exports])
        )
        print(f"{position_cv=:.3f}")
        assert position_cv <= 0.10


@pytest.mark.parametrize(
    ("scalarization", "route"),
    [("linear", "grid"), ("chebyshev", "grid"), ("chebyshev", "hyper"), ("utility", "grid")],
)
def test_only_nonlinear_scalarization_reaches_interior_of_flat_front(
    config_file, scalarization, route
):
    """No completion is both "aaa" and "bbb" and kl_coef is small, so linear optima are extreme."""
    front = {
        "scalarization": scalarization,
        "route": route,
        "controller": "uniform",
        "rounds": 2,
        "steps_per_round": 90,
        "warmup_steps": 50,  # both rare completions must be sampled before slots specialize
    }
    if scalarization != "linear":
        front |= {"ideal": {"all_a": 1, "all_b": 1}, "floor": {"all_a": -0.1, "all_b": -0.1}}
    path = config_file(
        rewards=("all_a", "all_b"), data=DATA, ppo=PPO | {"kl_coef": 0.02}, front=front
    )
    evaluator = ExactEvaluator(run_training(path))
    inner_scores_SK = np.array(
        [
            evaluator.compute_expected_scores(
                evaluator.compute_adapter_logprobs(f"adapters/slot-{slot}")
            )
            for slot in (1, 2)
        ]
    )
    print(f"inner_scores={inner_scores_SK.round(2).tolist()}")

    assert (inner_scores_SK.sum(axis=1) > 0.9).all()
    assert inner_scores_SK.argmax(axis=1).tolist() == [0, 1]
    if scalarization == "linear":
        assert (inner_scores_SK.min(axis=1) < 0.05).all()
    else:
        expected = [
            evaluator.compute_expected_scores(find_nonlinear_optimum(evaluator, scalarization, w))
            for w in lattice(2, 4)[1:3]
        ]
        print(f"inner optima={np.round(expected, 2).tolist()}")
        assert np.min(expected) > 0.2
        assert inner_scores_SK == pytest.approx(np.array(expected), abs=0.1)


def find_nonlinear_optimum(evaluator, scalarization, preference):
    """The optimum of a concave scalarization is the linear optimum of some other weights."""
    candidates = [evaluator.compute_optimal_logprobs(weights) for weights in lattice(2, 1001)]
    losses = -torch.tensor(
        np.array([evaluator.compute_exact_j(candidate) for candidate in candidates])
    )
    objective_bounds = (
        -torch.tensor(list(evaluator.front[point].values())) for point in ("ideal", "floor")
    )
    values = scalarize_smooth(
        scalarization, losses, torch.tensor(preference), *objective_bounds, 0.05
    )
    return candidates[values.argmin()]
