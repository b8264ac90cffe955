import numpy as np
import pytest
import torch

from align.pareto.criterion import Criterion
from align.pareto.order import follows_order, stationary_weights
from align.pareto.problems.analytic import PROBLEMS


@pytest.mark.parametrize("name", ["7.1", "7.2"])
def test_order_splits_pareto_set_in_half(name):
    problem = PROBLEMS[name]
    coordinates = torch.linspace(0, 1, 20)[:, None]
    weights_BK = stationary_weights(problem.losses, problem.pareto_set(coordinates), problem.bounds)

    assert follows_order(weights_BK, [0, 1]).tolist() == [True] * 10 + [False] * 10
    assert follows_order(weights_BK, [1, 0]).tolist() == [False] * 10 + [True] * 10


def test_stationary_weights_recover_ray_of_linear_optimum():
    problem = PROBLEMS["7.3"]
    rays_BK = torch.tensor([[0.2, 0.3, 0.5], [0.4, 0.35, 0.25]])
    x_BD = problem.optimum(Criterion.named("linear", 3), rays_BK)
    weights_BK = stationary_weights(problem.losses, x_BD)

    assert weights_BK == pytest.approx(rays_BK.numpy(), abs=1e-5)
    assert follows_order(weights_BK, [2, 1, 0]).tolist() == [True, False]


def test_active_bounds_cancel_gradients():
    # At x1 = 1/4, ZDT1's front 1 − √x1 has slope −1, and the other 29 variables rest on 0.
    problem = PROBLEMS["zdt1"]
    x_BD = problem.pareto_set(torch.tensor([[0.25]]))
    assert stationary_weights(problem.losses, x_BD, problem.bounds)[0] == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("order", [[0], [0, 0], [0, 2]])
def test_invalid_order_raises(order):
    with pytest.raises(ValueError, match="different objectives"):
        follows_order(np.full((3, 2), 0.5), order)
