"""Problems whose Pareto sets are known, and the exact optimum for any ray.

The circle is one of SURF's concave fronts; the others are the PFL paper's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize, pad

from align.pareto.criterion import Criterion, LossFunction
from align.pareto.metrics import med
from align.pareto.rays import lattice, lattice_size
from align.pareto.spacing import Solver


@dataclass(frozen=True)
class Problem:
    """Losses over the box [0, high]^variables. `pareto_set` maps [0, 1]^(K − 1) onto the optima."""

    losses: LossFunction
    pareto_set: Callable[[Tensor], Tensor]
    objectives: int
    variables: int
    high: float = 1.0

    @property
    def bounds(self) -> tuple[list[float], list[float]]:
        return [0.0] * self.variables, [self.high] * self.variables

    def optimum(self, criterion: Criterion, rays_BK: Tensor) -> Tensor:
        """Return the `x_BD` of the Pareto set with the lowest value for each ray, in float64."""
        rays_BK = rays_BK.double()

        def compute_value(coordinates: Tensor) -> Tensor:
            return criterion.compute_values(self.losses(self.pareto_set(coordinates)), rays_BK)

        # A curve is cheap to scan finely, which also separates the local minima of a concave value.
        node_count = 513 if self.objectives == 2 else 17
        return self.pareto_set(
            _minimize_on_grid(compute_value, rays_BK[:, :0], self.objectives - 1, node_count)
        )

    def make_solver(self, criterion: Criterion) -> Solver:
        """Return an exact solver for `surf`."""

        def solve(preference_K: NDArray, state: None) -> tuple[NDArray, None]:
            x_BD = self.optimum(criterion, torch.from_numpy(preference_K[None]))
            return self.losses(x_BD)[0].numpy(), state

        return solve

    def sample_front(self, count: int) -> NDArray:
        """Return `points_NK` at equal steps of a two-objective Pareto set's coordinate."""
        coordinates = torch.linspace(0, 1, count, dtype=torch.float64)[:, None]
        return self.losses(self.pareto_set(coordinates)).numpy()

    def med(self, x_BD: Tensor, optima_BD: Tensor) -> float:
        return med(self.losses(x_BD.double()).numpy(), self.losses(optima_BD).numpy())


def _minimize_on_grid(
    compute_value: Callable[[Tensor], Tensor], fixed: Tensor, free_count: int, node_count: int
) -> Tensor:
    """Append to `fixed` the `free_count` coordinates in [0, 1] that minimize `compute_value`.

    Each coordinate refines a grid around its best node, minimizing the later ones at every node.
    This nested search follows Chebyshev's ridges, on which a joint grid stalls.
    """
    if not free_count:
        return fixed
    offsets = torch.linspace(0, 1, node_count, dtype=fixed.dtype).view(-1, *[1] * fixed.ndim)
    low = fixed.new_zeros(*fixed.shape[:-1], 1)
    width = 1.0
    while width > 1e-10:
        grid = torch.cat([fixed.expand(node_count, *fixed.shape), low + width * offsets], dim=-1)
        candidates = _minimize_on_grid(compute_value, grid, free_count - 1, node_count)
        best_index = compute_value(candidates).argmin(dim=0)
        best = candidates.take_along_dim(best_index[None, ..., None], 0)[0]
        width *= 2 / (node_count - 1)
        low = (best[..., fixed.shape[-1], None] - width / 2).clamp(0, 1 - width)
    return best


def paper_rays(objectives: int, count: int, seed: int = 0) -> Tensor:
    """Draw `rays_BK` as the paper tests them: multiples of 1/999, every entry above 0.16."""
    min_count = math.floor(0.16 * 999) + 1
    free_count = 999 - min_count * objectives
    lattice_NK = lattice(objectives, lattice_size(objectives, free_count))
    rays_NK = (min_count + free_count * lattice_NK) / 999
    return torch.from_numpy(np.random.default_rng(seed).choice(rays_NK, size=count))


def _map_to_octant(coordinates: Tensor) -> Tensor:
    elevation, azimuth = (math.pi / 2 * coordinates).unbind(dim=-1)
    return torch.stack(
        [elevation.cos() * azimuth.cos(), elevation.cos() * azimuth.sin(), elevation.sin()], dim=-1
    )


def _compute_losses_7_1(x_BD: Tensor) -> Tensor:
    return torch.cat([x_BD, (1 - x_BD) ** 2], dim=-1)


def _compute_losses_7_2(x_BD: Tensor) -> Tensor:
    return torch.stack([(x_BD**2).sum(dim=-1), ((x_BD - 5) ** 2).sum(dim=-1)], dim=-1) / 50


def _compute_losses_7_3(x_BD: Tensor) -> Tensor:
    # The paper's domain is the unit sphere's positive octant, onto which this maps the box.
    slopes_KD = x_BD.new_tensor([[0, 1, -12], [8, -44.8, 8], [-44.8, 8, 8]])
    heights_BK = normalize(x_BD, dim=-1) @ slopes_KD.T + x_BD.new_tensor([13, 45, 44.7])
    return heights_BK / x_BD.new_tensor([14, 57, 56])


def _compute_circle_losses(x_BD: Tensor) -> Tensor:
    return torch.cat([(math.pi / 2 * x_BD).cos(), (math.pi / 2 * x_BD).sin()], dim=-1)


def _compute_zdt_losses(x_BD: Tensor, power: float) -> Tensor:
    first_B = x_BD[..., 0]
    distance_B = 1 + 9 * x_BD[..., 1:].mean(dim=-1)
    # A square root has no finite gradient at 0.
    ratio_B = (first_B / distance_B).clamp(min=1e-20)
    return torch.stack([first_B, distance_B * (1 - ratio_B**power)], dim=-1)


def _compute_dtlz2_losses(x_BD: Tensor) -> Tensor:
    return (1 + ((x_BD[..., 2:] - 0.5) ** 2).sum(dim=-1, keepdim=True)) * _map_to_octant(
        x_BD[..., :2]
    )


PROBLEMS = {
    "7.1": Problem(_compute_losses_7_1, torch.clone, objectives=2, variables=1),
    "7.2": Problem(
        _compute_losses_7_2, lambda t: 5 * torch.cat([t, t], dim=-1), 2, variables=2, high=5.0
    ),
    "7.3": Problem(_compute_losses_7_3, _map_to_octant, objectives=3, variables=3),
    "zdt1": Problem(
        partial(_compute_zdt_losses, power=0.5), partial(pad, pad=(0, 29)), 2, variables=30
    ),
    "zdt2": Problem(
        partial(_compute_zdt_losses, power=2.0), partial(pad, pad=(0, 29)), 2, variables=30
    ),
    "dtlz2": Problem(
        _compute_dtlz2_losses,
        partial(pad, pad=(0, 8), value=0.5),
        objectives=3,
        variables=10,
    ),
    "circle": Problem(_compute_circle_losses, torch.clone, objectives=2, variables=1),
    "independent": Problem(torch.clone, lambda t: pad(0 * t, (0, 1)), objectives=2, variables=2),
}
