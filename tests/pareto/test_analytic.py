import numpy as np
import pytest
import torch

from align.pareto import surf
from align.pareto.criterion import Criterion
from align.pareto.metrics import gap_ratio, hypervolume, igd, spacing_cv
from align.pareto.problems.analytic import PROBLEMS, paper_rays

THIRDS = (1 / 3, 1 / 3, 1 / 3)


def compute_optimum(name, scalarization, rays):
    problem = PROBLEMS[name]
    criterion = Criterion.named(scalarization, problem.objectives, upper=2.01)
    return problem.optimum(criterion, torch.as_tensor(rays, dtype=torch.float64))


@pytest.mark.parametrize(
    ("name", "ray", "linear", "chebyshev", "utility"),
    [
        ("7.1", (0.3, 0.7), [0.785714], [0.525454], [0.689477]),
        ("7.1", (0.5, 0.5), [0.5], [0.381966], [0.451599]),
        ("7.1", (0.8, 0.2), [0], [0.171573], [0]),
        ("7.2", (0.3, 0.7), [3.5] * 2, [3.021780] * 2, [3.299094] * 2),
        ("7.2", (0.8, 0.2), [1] * 2, [1.666667] * 2, [1.256822] * 2),
        (
            "7.3",
            THIRDS,
            [0.631437, 0.547229, 0.549388],
            [0.588081, 0.584462, 0.559075],
            [0.616613, 0.560840, 0.552492],
        ),
        (
            "7.3",
            (0.2, 0.3, 0.5),
            [0.912110, 0.382473, 0.147547],
            [0.778537, 0.566382, 0.270354],
            [0.835142, 0.477406, 0.273168],
        ),
    ],
)
def test_optima_match_known_values(name, ray, linear, chebyshev, utility):
    for scalarization, x in {"linear": linear, "chebyshev": chebyshev, "utility": utility}.items():
        assert compute_optimum(name, scalarization, [ray])[0].tolist() == pytest.approx(x, abs=1e-5)


@pytest.mark.parametrize("name", ["dtlz2", "circle"])
def test_chebyshev_optimum_on_sphere_is_inverse_ray(name):
    rays_BK = paper_rays(PROBLEMS[name].objectives, 20)
    points_BK = PROBLEMS[name].losses(compute_optimum(name, "chebyshev", rays_BK))
    torch.testing.assert_close(points_BK, torch.nn.functional.normalize(1 / rays_BK))


def test_zdt_fronts_match_closed_form():
    first_N = np.linspace(0, 1, 9)
    assert (
        pytest.approx(np.stack([first_N, 1 - first_N**0.5])) == PROBLEMS["zdt1"].sample_front(9).T
    )
    assert pytest.approx(np.stack([first_N, 1 - first_N**2])) == PROBLEMS["zdt2"].sample_front(9).T


def test_log_optimum_is_discontinuous_on_problem_7_1():
    x_BD = compute_optimum("7.1", "log", [[0.536, 0.464], [0.538, 0.462]])
    assert x_BD[:, 0].tolist() == pytest.approx([0.549, 0], abs=0.01)


def test_paper_rays_cover_680_interior_values():
    counts_BK = (999 * paper_rays(2, 20_000)).round()
    assert counts_BK[:, 0].unique().tolist() == list(range(160, 840))


@pytest.mark.parametrize(
    ("name", "scalarization", "rounds", "cv", "ratio", "distance", "volume"),
    [
        ("zdt2", "linear", 1, 3.74166, np.inf, 0.3549, 0.21),
        ("zdt2", "chebyshev", 1, 0.15235, 1.657, 0.0250, 0.512027),
        ("zdt2", "chebyshev", 31, 0, 1, 0.0246, 0.513611),
        ("circle", "linear", 1, 3.74166, np.inf, 0.3876, 0.21),
        ("circle", "chebyshev", 1, 0.20231, 1.863, 0.0272, 0.396324),
        ("circle", "chebyshev", 31, 0, 1, 0.0261, 0.399660),
    ],
)
def test_concave_front_metrics_match_known_values(
    name, scalarization, rounds, cv, ratio, distance, volume
):
    solve = PROBLEMS[name].make_solver(Criterion.named(scalarization, 2))
    points_SK = surf(solve, slots=16, rounds=rounds, margin=1e-3).points

    assert spacing_cv(points_SK) == pytest.approx(cv, abs=1e-5)
    assert gap_ratio(points_SK) == pytest.approx(ratio, abs=1e-3)
    assert igd(points_SK, PROBLEMS[name].sample_front(4001)) == pytest.approx(distance, abs=1e-4)
    assert hypervolume(points_SK, np.full(2, 1.1)) == pytest.approx(volume, abs=1e-5)
