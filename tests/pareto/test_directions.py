"""The two methods that prescribe a direction of descent: EPO and the hypervolume gradient."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from align.pareto.epo import compute_epo_weights
from align.pareto.hypervolume import compute_hypervolume_weights
from align.pareto.metrics import hypervolume


def test_epo_selects_largest_weighted_loss():
    losses_SK = torch.tensor([[3.0, 1.0], [1.0, 3.0]])
    gradients_SKD = torch.eye(2, 4).repeat(2, 1, 1)
    weights_SK = compute_epo_weights(losses_SK, torch.full((2, 2), 0.5), gradients_SKD)
    torch.testing.assert_close(weights_SK, torch.eye(2))


@pytest.mark.parametrize("scale", [1.0, 1e-8])
def test_epo_direction_is_zero_at_balanced_optimum(scale):
    gradients_SKD = scale * torch.tensor([[[1.0], [-3.0]]])
    weights_SK = compute_epo_weights(torch.ones(1, 2), torch.full((1, 2), 0.5), gradients_SKD)
    torch.testing.assert_close(weights_SK, torch.tensor([[0.75, 0.25]]))


def test_epo_batch_matches_single_rows():
    generator = torch.Generator().manual_seed(0)
    losses_SK, rays_SK = torch.rand(2, 20, 3, generator=generator)
    inputs = losses_SK, normalize(rays_SK, p=1), torch.randn(20, 3, 5, generator=generator)
    rows = [compute_epo_weights(*(tensor[[row]] for tensor in inputs)) for row in range(20)]
    torch.testing.assert_close(compute_epo_weights(*inputs), torch.cat(rows))


@pytest.mark.parametrize("objectives", [2, 3])
def test_hypervolume_weights_match_finite_differences(objectives):
    points_SK = np.random.default_rng(0).dirichlet(np.ones(objectives), size=6)
    reference_K = np.full(objectives, 2.0)
    perturbations = 1e-7 * np.eye(points_SK.size).reshape(-1, *points_SK.shape)
    volumes = np.array(
        [hypervolume(points_SK - perturbation, reference_K) for perturbation in perturbations]
    )
    gains_SK = (volumes - hypervolume(points_SK, reference_K)).reshape(points_SK.shape)

    expected_SK = gains_SK / np.linalg.norm(gains_SK, axis=1, keepdims=True)
    assert compute_hypervolume_weights(points_SK, reference_K) == pytest.approx(
        expected_SK, abs=1e-5
    )


def test_dominated_point_gets_gradient_of_its_own_layer():
    weights_SK = compute_hypervolume_weights(
        np.array([[0.0, 0.0], [1.0, 2.0]]), np.array([5.0, 5.0])
    )
    assert weights_SK[1] == pytest.approx([0.6, 0.8])
