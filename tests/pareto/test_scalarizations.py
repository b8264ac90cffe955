import math

import pytest
import torch

from align.pareto.criterion import Criterion
from align.pareto.scalarizations import (
    SCALARIZATIONS,
    SMOOTH_SCALARIZATIONS,
    local_weights,
    scalarize_smooth,
)

IDEAL_K = torch.tensor([-1.0, 0.0, 2.0], dtype=torch.float64)
UPPER_K = torch.tensor([1.0, 5.0, 2.5], dtype=torch.float64)


def compute_values(name, losses, rays):
    losses_BK = torch.as_tensor(losses, dtype=torch.float64)
    criterion = Criterion.named(name, losses_BK.shape[-1], upper=2.0)
    return criterion.compute_values(losses_BK, torch.as_tensor(rays, dtype=torch.float64))


def sample_uniform(*shape, seed):
    return torch.rand(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def sample_rays(count):
    return (4 * sample_uniform(count, 3, seed=0)).softmax(dim=-1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("linear", 0.325),
        ("chebyshev", 0.3),
        ("utility", math.log(2 / (1.9**0.25 * 1.6**0.75))),
        ("log", math.log(1.1**0.25 * 1.4**0.75)),
        ("product", 1.1**0.25 * 1.4**0.75),
        ("augmented_chebyshev", 0.3000325),
        ("modified_chebyshev", 0.3000325),
        ("epo", math.log(2 / 13) / 13 + 12 * math.log(24 / 13) / 13),
    ],
)
def test_values_match_closed_form(name, expected):
    assert compute_values(name, [0.1, 0.4], [0.25, 0.75]).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("kl", [0.002805, 0]),
        ("cauchy", [0.264706, 0]),
        ("cosine", [-0.857493, -1]),
        ("hypervolume", [-88.789293, -102.25]),
    ],
)
def test_non_monotone_scalarizations_prefer_dominated_point(name, expected):
    scores = compute_values(name, [[0.1, 0.4], [0.5, 0.5]], [0.5, 0.5])
    assert scores.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", SCALARIZATIONS)
def test_monotone_flag_matches_behaviour(name):
    better_BK = 3 * sample_uniform(500, 3, seed=1)
    rays_BK = sample_rays(500)
    worse_BK = better_BK + sample_uniform(500, 3, seed=2)
    preserves_order = compute_values(name, better_BK, rays_BK) <= compute_values(
        name, worse_BK, rays_BK
    )
    assert preserves_order.all() == SCALARIZATIONS[name].monotone


@pytest.mark.parametrize("name", SCALARIZATIONS)
def test_values_are_finite_at_vertices(name):
    assert compute_values(name, [[0.3, 0.6], [0.0, 1.0]], [[1, 0], [1, 0]]).isfinite().all()


@pytest.mark.parametrize("name", SMOOTH_SCALARIZATIONS)
def test_local_weights_match_normalized_gradient(name):
    losses_SK = IDEAL_K.lerp(UPPER_K, 3 * sample_uniform(43, 3, seed=1) - 1).requires_grad_()
    arguments = (name, losses_SK, torch.cat([torch.eye(3), sample_rays(40)]), IDEAL_K, UPPER_K, 0.1)
    (gradient_SK,) = torch.autograd.grad(scalarize_smooth(*arguments).sum(), losses_SK)

    expected_SK = gradient_SK / gradient_SK.sum(dim=1, keepdim=True)
    torch.testing.assert_close(local_weights(*arguments), expected_SK)


@pytest.mark.parametrize("name", SMOOTH_SCALARIZATIONS)
def test_local_weights_keep_ray_support_for_extreme_losses(name):
    losses_BSK = (1e6 * (sample_uniform(50, 1, 3, seed=1) - 0.5)).float()
    rays_SK = torch.tensor([[0.0, 1.0, 0.0], [0.5, 0.0, 0.5]])
    arguments = (name, losses_BSK, rays_SK, IDEAL_K.float(), UPPER_K.float(), 0.01)
    weights_BSK = local_weights(*arguments)

    assert scalarize_smooth(*arguments).isfinite().all()
    assert (weights_BSK >= 0).all()
    assert (weights_BSK[:, rays_SK == 0] == 0).all()
    torch.testing.assert_close(weights_BSK.sum(dim=-1), torch.ones(50, 2))


@pytest.mark.parametrize("name", ["chebyshev", "utility"])
def test_smooth_value_is_invariant_to_objective_scale(name):
    losses_SK = sample_uniform(5, 3, seed=1)
    units_K = torch.tensor([100.0, 1.0, 0.25])
    plain_S = scalarize_smooth(name, losses_SK, sample_rays(5), IDEAL_K, UPPER_K, 0.1)
    points = IDEAL_K * units_K, UPPER_K * units_K
    scaled_S = scalarize_smooth(name, losses_SK * units_K, sample_rays(5), *points, 0.1)
    torch.testing.assert_close(scaled_S, plain_S)


def test_smoothing_error_is_bounded_by_temperature_times_log_k():
    fractions_SK = sample_uniform(40, 3, seed=1)
    rays_SK = sample_rays(40)
    losses_SK = IDEAL_K.lerp(UPPER_K, fractions_SK)
    smooth_S = scalarize_smooth("chebyshev", losses_SK, rays_SK, IDEAL_K, UPPER_K, 0.05)
    excess_S = smooth_S - (rays_SK * fractions_SK).amax(dim=1)
    assert 0 <= excess_S.min() <= excess_S.max() <= 0.05 * math.log(3)


@pytest.mark.parametrize(
    ("name", "upper_K", "smoothing", "message"),
    [
        ("cosine", UPPER_K, 0.1, "no smooth form"),
        ("chebyshev", UPPER_K, 0.0, "temperature"),
        ("utility", IDEAL_K, 0.1, "above ideal"),
    ],
)
def test_local_weights_reject_invalid_arguments(name, upper_K, smoothing, message):
    with pytest.raises(ValueError, match=message):
        local_weights(name, torch.zeros(2, 3), sample_rays(2), IDEAL_K, upper_K, smoothing)
