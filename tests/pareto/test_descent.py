import pytest
import torch
from torch.nn.functional import normalize

from align.pareto.box import Box
from align.pareto.descent import descend
from align.pareto.problems.analytic import PROBLEMS


def run_descent(name, ray, scalarization, project=None, **kwargs):
    problem = PROBLEMS[name]
    start_D = torch.full([problem.variables], 0.9, dtype=torch.float64)
    project = project or Box.from_bounds(problem.bounds).project
    return descend(problem.losses, torch.tensor(ray), start_D, project, scalarization, **kwargs)


@pytest.mark.parametrize(
    ("name", "ray", "scalarization", "step_size", "expected"),
    [
        ("7.1", [0.3, 0.7], "linear", 0.5, [0.785714]),
        ("7.1", [0.8, 0.2], "linear", 0.5, [0]),
        ("7.2", [0.3, 0.7], "utility", 10.0, [3.299094, 3.299094]),
    ],
)
def test_descent_converges_to_optimum(name, ray, scalarization, step_size, expected):
    result = run_descent(name, ray, scalarization, step_size=step_size, upper=2.01)

    assert result.converged
    assert result.x_D.tolist() == pytest.approx(expected, abs=1e-5)


def test_descent_accepts_custom_projection():
    result = run_descent(
        "7.3", [0.2, 0.3, 0.5], "linear", lambda x: normalize(x.relu()), step_size=1.0
    )
    assert result.x_D.tolist() == pytest.approx([0.912110, 0.382473, 0.147547], abs=1e-5)


def test_chebyshev_ends_within_one_step_and_reports_not_converged():
    result = run_descent("7.1", [0.5, 0.5], "chebyshev", step_size=0.01, steps=400)

    assert not result.converged
    assert result.x_D.item() == pytest.approx(0.381966, abs=0.01)
