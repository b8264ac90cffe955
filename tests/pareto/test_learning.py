import numpy as np
import pytest
import torch

from align.pareto import learn_front
from align.pareto.criterion import Criterion
from align.pareto.problems.analytic import PROBLEMS, paper_rays

PARABOLA = PROBLEMS["7.1"]


def compute_learned_med(name, scalarization, **kwargs):
    problem = PROBLEMS[name]
    shape = problem.objectives, problem.bounds
    solution = learn_front(problem.losses, *shape, scalarization, upper=2.01, **kwargs)
    rays_BK = paper_rays(problem.objectives, 50)
    criterion = Criterion.named(scalarization, problem.objectives, upper=2.01)
    return problem.med(solution(rays_BK), problem.optimum(criterion, rays_BK))


@pytest.mark.parametrize(
    ("name", "scalarization", "limit"),
    [("7.1", "linear", 0.0005), ("7.2", "utility", 0.0005), ("7.3", "chebyshev", 0.005)],
)
def test_defaults_reach_exact_optima(name, scalarization, limit):
    assert compute_learned_med(name, scalarization) <= limit


@pytest.mark.parametrize(("steps", "seed", "limit"), [(600, 0, 0.01), (3000, 1, 0.001)])
def test_chebyshev_learns_concave_front_without_collapse(steps, seed, limit):
    assert compute_learned_med("zdt2", "chebyshev", steps=steps, seed=seed) <= limit


def test_independent_objectives_are_minimized_at_every_ray():
    assert compute_learned_med("independent", "linear", steps=200) <= 0.001


@pytest.mark.parametrize("scalarization", ["epo", "hypervolume"])
def test_direction_methods_reach_their_optima(scalarization):
    assert compute_learned_med("7.1", scalarization, steps=300, rays_per_step=8) <= 0.02


def test_ideal_point_cancels_loss_offset():
    shift_K = torch.tensor([-5.0, 3.0])
    bounds = PARABOLA.bounds
    solution = learn_front(
        lambda x: PARABOLA.losses(x) + shift_K, 2, bounds, steps=400, ideal=shift_K
    )
    assert solution([0.5, 0.5]).item() == pytest.approx(0.381966, abs=0.01)


def test_seed_determines_result_and_preserves_global_rng():
    state = torch.get_rng_state()
    with torch.no_grad():
        solutions = [
            learn_front(PARABOLA.losses, 2, ([0], [1]), steps=5, seed=s) for s in (0, 0, 1)
        ]
    first, repeated, other = (solution([0.3, 0.7]) for solution in solutions)

    assert first == repeated != other
    assert torch.equal(torch.get_rng_state(), state)


def test_solution_respects_bounds_and_dtype_and_normalizes_rays():
    low_D, high_D = torch.tensor([[2.0, -3.0, 1.0], [4.0, -1.0, 1.0]], dtype=torch.float64)
    solution = learn_front(lambda x: x[:, :2], 2, (low_D, high_D), "linear", steps=50)
    x_BD = solution(np.array([[0.25, 0.75], [1, 3], [1, 0]]))

    assert x_BD.dtype == torch.float64
    assert torch.equal(x_BD, x_BD.clamp(low_D, high_D))
    torch.testing.assert_close(x_BD[0], x_BD[1])


@pytest.mark.parametrize("ray", [[1, 0, 0], [2, -1], [0, 0], [np.nan, 1]])
def test_solution_rejects_invalid_ray(ray):
    with pytest.raises(ValueError, match="A ray"):
        learn_front(PARABOLA.losses, 2, PARABOLA.bounds, steps=1)(ray)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"scalarization": "tchebycheff"}, "choose one of linear, chebyshev"),
        ({"scalarization": "utility"}, "needs upper="),
        ({"scalarization": "utility", "upper": -1}, "above ideal"),
        ({"scalarization": "log", "ideal": 5}, "set ideal= below"),
        ({"ideal": [0, 0, 0]}, "a finite scalar or 2 finite values"),
        ({"objectives": 1}, "at least 2 objectives"),
        ({"objectives": 3}, "one column for each objective"),
        ({"bounds": (0, 1)}, "one entry for each"),
        ({"bounds": ([0, 0], [1, 1, 1])}, "one entry for each"),
        ({"bounds": ([1], [0])}, "low <= high"),
        ({"bounds": ([0], [np.inf])}, "finite"),
        ({"steps": 0}, "steps=0"),
        ({"losses": lambda x: PARABOLA.losses(x) / 0}, "finite over the whole domain"),
        ({"losses": lambda x: PARABOLA.losses(x).detach()}, "no gradient"),
    ],
)
def test_invalid_argument_is_named_in_error(overrides, message):
    arguments = {"losses": PARABOLA.losses, "objectives": 2, "bounds": PARABOLA.bounds}
    with pytest.raises(ValueError, match=message):
        learn_front(**arguments | overrides)
