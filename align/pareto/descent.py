"""PFL's Algorithm 1: projected gradient descent for one ray, with no network."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from align.pareto.criterion import Criterion, LossFunction, VectorLike


@dataclass(frozen=True, eq=False)
class DescentResult:
    x_D: Tensor
    converged: bool


@torch.enable_grad()
def descend(
    losses: LossFunction,
    ray_K: Tensor,
    start_D: Tensor,
    project: Callable[[Tensor], Tensor],
    scalarization: str = "linear",
    *,
    step_size: float = 0.1,
    steps: int = 10_000,
    tolerance: float = 1e-7,
    ideal: VectorLike = 0.0,
    upper: VectorLike | None = None,
) -> DescentResult:
    """Minimize the scalarized `losses`, until no variable changes by more than `tolerance`.

    It converges if the scalarized loss is pseudoconvex with an L-Lipschitz gradient and
    `step_size` is under 2 / L. Chebyshev is not differentiable at its optimum, and ends
    within one step of it.
    """
    if not step_size > 0:
        raise ValueError(f"step_size={step_size} must be positive.")
    criterion = Criterion.named(scalarization, len(ray_K), ideal, upper)
    x_BD = project(start_D.detach()[None])
    for _ in range(steps):
        previous_BD = x_BD.requires_grad_()
        loss = criterion.compute_loss(losses(previous_BD), ray_K[None].to(x_BD), previous_BD)
        (gradient_BD,) = torch.autograd.grad(loss, previous_BD)
        x_BD = project(previous_BD.detach() - step_size * gradient_BD)
        if (x_BD - previous_BD).abs().max() <= tolerance:
            return DescentResult(x_BD[0], converged=True)
    return DescentResult(x_BD[0], converged=False)
