"""PFL's Algorithm 2: one network that maps every ray to its optimum."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR

from align.pareto.box import Bounds, Box
from align.pareto.criterion import Criterion, LossFunction, VectorLike
from align.pareto.networks import build_ray_network
from align.pareto.rays import dirichlet


@dataclass(frozen=True, eq=False)
class ParetoSetModel:
    """A learned Pareto set: call it with `rays_BK` to get `x_BD`."""

    network: nn.Module
    box: Box
    objectives: int

    def __call__(self, rays: VectorLike) -> Tensor:
        rays_BK = normalize_rays(rays, self.objectives, self.box.low_D)
        return self.box.map_logits(self.network(rays_BK))


def normalize_rays(rays: VectorLike, objectives: int, like: Tensor) -> Tensor:
    """Validate one ray or a batch, and rescale each to sum to 1."""
    rays_BK = torch.as_tensor(rays, dtype=like.dtype, device=like.device)
    if rays_BK.shape[-1:] != (objectives,):
        raise ValueError(f"A ray has {objectives} weights; got the shape {tuple(rays_BK.shape)}.")
    rescaled_BK = rays_BK / rays_BK.sum(dim=-1, keepdim=True)
    if (rays_BK < 0).any() or not rescaled_BK.isfinite().all():
        raise ValueError("A ray's weights must be finite and non-negative, and not all zero.")
    return rescaled_BK


def require_positive(**kwargs: float) -> None:
    for name, value in kwargs.items():
        if not value > 0:
            raise ValueError(f"{name}={value} must be positive.")


class AnnealedAdam:
    """Adam under a cosine decay to zero, without which the error stalls at the step size."""

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float, steps: int) -> None:
        self.optimizer = torch.optim.Adam(parameters, learning_rate, (0.9, 0.99), fused=True)
        self.schedule = CosineAnnealingLR(self.optimizer, steps)

    def minimize_loss(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()


@torch.enable_grad()
def learn_front(
    losses: LossFunction,
    objectives: int,
    bounds: Bounds,
    scalarization: str = "chebyshev",
    *,
    steps: int = 3000,
    seed: int = 0,
    ideal: VectorLike = 0.0,
    upper: VectorLike | None = None,
    rays_per_step: int = 128,
    concentration: float = 0.6,
    learning_rate: float = 1e-2,
    width: int = 64,
    depth: int = 3,
) -> ParetoSetModel:
    """Learn, for all rays at once, the `x` within `bounds` that minimizes the scalarized losses.

    `losses` maps `x_BD` to `losses_BK`, row by row. The paper draws one ray a step at a constant
    learning rate; a stratified batch and a decay reduce the error greatly.
    """
    require_positive(
        steps=steps,
        rays_per_step=rays_per_step,
        concentration=concentration,
        learning_rate=learning_rate,
        width=width,
        depth=depth,
    )
    criterion = Criterion.named(scalarization, objectives, ideal, upper)
    box = Box.from_bounds(bounds)
    rng = np.random.default_rng(seed)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = build_ray_network(objectives, len(box.low_D), width, depth).to(box.low_D)

    optimizer = AnnealedAdam(network.parameters(), learning_rate, steps)
    for _ in range(steps):
        rays_BK = box.low_D.new_tensor(dirichlet(rng, rays_per_step, objectives, concentration))
        logits_BD = network(rays_BK)
        losses_BK = losses(box.map_logits(logits_BD))
        optimizer.minimize_loss(criterion.compute_loss(losses_BK, rays_BK, logits_BD))
    return ParetoSetModel(network.requires_grad_(False), box, objectives)
