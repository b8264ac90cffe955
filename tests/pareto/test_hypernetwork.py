import numpy as np
import pytest
import torch
from torch import nn

from align.pareto.hypernetwork import Hypernetwork, measure, train_hypernetwork
from align.pareto.metrics import hypervolume
from align.pareto.rays import lattice

INPUTS_BI = 3**0.5 * torch.eye(3)
TEACHERS_KI = torch.tensor([[1.0, 0.0, -0.5], [0.0, 1.0, 0.5]])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def compute_regression_losses(model, teachers_KI):
    """Return the squared distance of the model's weights from each teacher's."""
    return ((model(INPUTS_BI) - INPUTS_BI @ teachers_KI.T) ** 2).mean(dim=0)


def run_training(hypernetwork, validation=TEACHERS_KI, batches=(TEACHERS_KI,), **kwargs):
    return train_hypernetwork(
        hypernetwork, compute_regression_losses, batches, validation, 9, **kwargs
    )


def count_trainable_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


@pytest.mark.parametrize("chunks", [None, 2])
def test_export_matches_weighted_mean_of_teachers(chunks):
    hypernetwork = Hypernetwork(nn.Linear(3, 1, bias=False), objectives=2, chunks=chunks)
    run_training(hypernetwork, steps=500, validate_every=500, learning_rate=1e-2, concentration=1.0)

    for ray_K in torch.tensor([[0.9, 0.1], [0.5, 0.5], [0.2, 0.8]]):
        weight_I = hypernetwork.export(ray_K).weight[0]
        torch.testing.assert_close(weight_I, ray_K @ TEACHERS_KI, atol=0.03, rtol=0)


def test_training_restores_best_checkpoint():
    hypernetwork = Hypernetwork(nn.Linear(3, 1, bias=False), 2)
    negated_KI = -TEACHERS_KI
    history = run_training(hypernetwork, negated_KI, steps=65, validate_every=10)
    points_SK = measure(hypernetwork, compute_regression_losses, negated_KI, lattice(2, 5))

    assert list(history) == [10, 20, 30, 40, 50, 60, 65]
    assert hypervolume(points_SK, np.full(2, 9.0)) == max(history.values()) > history[65]


def test_export_matches_functional_model_with_tied_and_frozen_weights():
    target = nn.Sequential(
        nn.Conv1d(2, 3, 2).requires_grad_(False),
        nn.BatchNorm1d(3),
        nn.Linear(4, 4),
        nn.Linear(4, 4),
    )
    target[3].weight = target[2].weight
    hypernetwork = Hypernetwork(target, objectives=3, chunks=7).eval()
    inputs = torch.randn(6, 2, 5)
    exported = hypernetwork.export([0.2, 0.3, 0.5])
    model = hypernetwork.bind_offsets(hypernetwork([[0.2, 0.3, 0.5]])[0])

    torch.testing.assert_close(exported(inputs), model(inputs))
    assert torch.equal(exported[0].weight, target[0].weight)
    assert not torch.equal(exported[2].weight, target[2].weight)


def test_chunked_hypernetwork_is_smaller_than_target():
    target = nn.Linear(300, 200)
    assert count_trainable_parameters(
        Hypernetwork(target, 2, chunks=100)
    ) < count_trainable_parameters(target)
    assert count_trainable_parameters(Hypernetwork(target, 2)) > 32 * count_trainable_parameters(
        target
    )


@pytest.mark.parametrize("scalarization", ["epo", "hypervolume"])
def test_direction_methods_increase_hypervolume(scalarization):
    hypernetwork = Hypernetwork(nn.Linear(3, 1, bias=False), objectives=2)
    history = run_training(
        hypernetwork, scalarization=scalarization, upper=9, steps=80, validate_every=1
    )
    assert history[80] > history[1]


def test_exhausted_batches_raise():
    with pytest.raises(ValueError, match="exhausted"):
        run_training(Hypernetwork(nn.Linear(3, 1), 2), batches=iter([TEACHERS_KI]), steps=2)


def test_nan_validation_batch_raises():
    with pytest.raises(ValueError, match="missing values"):
        run_training(Hypernetwork(nn.Linear(3, 1), 2), TEACHERS_KI * torch.nan, steps=1)


def test_target_without_trainable_parameters_raises():
    with pytest.raises(ValueError, match="no trainable parameter"):
        Hypernetwork(nn.ReLU(), 2)
