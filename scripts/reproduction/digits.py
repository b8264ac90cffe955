"""Algorithm 3 on two tasks: classify both of two overlaid digits with one small network."""

import copy
import math
import time
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from align.pareto.hypernetwork import Hypernetwork, Model, train_hypernetwork
from align.pareto.learning import AnnealedAdam
from align.pareto.metrics import hypervolume
from scripts.reproduction import Table

RAYS_SK = torch.tensor([[0.9, 0.1], [0.7, 0.3], [0.5, 0.5], [0.3, 0.7], [0.1, 0.9]])
# The cross-entropy of a uniform prediction.
REFERENCE_K = np.full(2, math.log(10))
STEPS = 2000
LEARNING_RATE = 1e-2


@dataclass(frozen=True)
class DigitPairs:
    pixels_BI: Tensor
    labels_BK: Tensor


def make_digits_table() -> Table:
    torch.manual_seed(0)
    batches, validation, test = _load_pairs()
    # The hidden layer is too narrow for both digits, so the tasks compete for it.
    # With so few units, dead ReLUs would decide the comparison.
    target = nn.Sequential(
        nn.Linear(100, 10), nn.Tanh(), nn.Linear(10, 20), nn.Unflatten(1, (10, 2))
    )

    start_time = time.perf_counter()
    models = [_train_baseline(target, ray_K, batches, validation) for ray_K in RAYS_SK]
    yield _make_row("One network per ray", nn.ModuleList(models), models, test, start_time)
    for method, chunks in [("Plain hypernetwork", None), ("Hypernetwork of 8 chunks", 8)]:
        start_time = time.perf_counter()
        hypernetwork = Hypernetwork(target, 2, chunks)
        train_hypernetwork(
            hypernetwork,
            _compute_losses,
            batches,
            validation,
            REFERENCE_K,
            steps=STEPS,
            learning_rate=LEARNING_RATE,
        )
        models = [hypernetwork.export(ray_K) for ray_K in RAYS_SK]
        yield _make_row(method, hypernetwork.network, models, test, start_time)


def _load_pairs() -> tuple[list[DigitPairs], DigitPairs, DigitPairs]:
    """Return training batches, validation and test pairs, which share no source image."""
    digits = load_digits()
    images = torch.tensor(digits.images).float() / 16
    labels = torch.tensor(digits.target)

    def overlay_digits(pool: Tensor, count: int) -> DigitPairs:
        indices_BK = pool[torch.randint(len(pool), (count, 2))]
        top_left = pad(images[indices_BK[:, 0]], (0, 2, 0, 2))
        bottom_right = pad(images[indices_BK[:, 1]], (2, 0, 2, 0))
        return DigitPairs(torch.maximum(top_left, bottom_right).flatten(1), labels[indices_BK])

    train, validation, test = torch.randperm(len(images)).tensor_split([1197, 1497])
    return (
        [overlay_digits(train, 128) for _ in range(200)],
        overlay_digits(validation, 1000),
        overlay_digits(test, 4000),
    )


def _compute_losses(model: Model, pairs: DigitPairs) -> Tensor:
    return cross_entropy(model(pairs.pixels_BI), pairs.labels_BK, reduction="none").mean(dim=0)


def _train_baseline(
    target: nn.Module, ray_K: Tensor, batches: list[DigitPairs], validation: DigitPairs
) -> nn.Module:
    """Train the baseline as the hypernetwork is trained, keeping its best validated checkpoint."""
    model = copy.deepcopy(target)
    checkpoints = {}
    optimizer = AnnealedAdam(model.parameters(), LEARNING_RATE, STEPS)
    for step, batch in enumerate(islice(cycle(batches), STEPS), start=1):
        optimizer.minimize_loss(ray_K @ _compute_losses(model, batch))
        if step % 100 == 0:
            checkpoints[(ray_K @ _compute_losses(model, validation)).item()] = copy.deepcopy(model)
    return checkpoints[min(checkpoints)]


@torch.no_grad()
def _make_row(
    method: str, trained: nn.Module, models: list[nn.Module], test: DigitPairs, start_time: float
) -> dict[str, str]:
    seconds = time.perf_counter() - start_time
    points_SK = torch.stack([_compute_losses(model, test) for model in models]).numpy()
    row = {"Method": method, "Hypervolume": f"{hypervolume(points_SK, REFERENCE_K):.3f}"}
    for ray_K, model in zip(RAYS_SK[::2], models[::2], strict=True):
        accuracies_K = (model(test.pixels_BI).argmax(dim=1) == test.labels_BK).float().mean(dim=0)
        row[f"Accuracies at ({ray_K[0]:.1f}, {ray_K[1]:.1f})"] = (
            f"{accuracies_K[0]:.1%}, {accuracies_K[1]:.1%}"
        )
    parameters = sum(parameter.numel() for parameter in trained.parameters())
    return row | {"Parameters": f"{parameters:,}", "Seconds": f"{seconds:.1f}"}
