"""A scalarization with its ideal and upper points: the loss of all three PFL algorithms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from align.pareto.epo import compute_epo_weights
from align.pareto.hypervolume import compute_hypervolume_weights
from align.pareto.scalarizations import SCALARIZATIONS, compute_alignment_penalty, validate_upper

LossFunction = Callable[[Tensor], Tensor]
VectorLike = float | Sequence[float] | NDArray | Tensor


@dataclass(frozen=True, eq=False)
class Criterion:
    name: str
    ideal_K: Tensor
    upper_K: Tensor

    @classmethod
    def named(
        cls, name: str, objectives: int, ideal: VectorLike = 0.0, upper: VectorLike | None = None
    ) -> Self:
        """Validate the arguments. `ideal` and `upper` are scalars, or one value per objective."""
        if objectives < 2:
            raise ValueError(f"A front needs at least 2 objectives, not {objectives}.")
        if name not in SCALARIZATIONS:
            raise ValueError(
                f"Unknown scalarization={name!r}; choose one of {', '.join(SCALARIZATIONS)}."
            )
        ideal_K = validate_point("ideal", ideal, objectives)
        if not SCALARIZATIONS[name].needs_upper:
            return cls(name, ideal_K, torch.full_like(ideal_K, torch.inf))
        if upper is None:
            raise ValueError(f"Scalarization {name!r} needs upper=, a point above the whole front.")
        upper_K = validate_point("upper", upper, objectives)
        validate_upper(ideal_K, upper_K)
        return cls(name, ideal_K, upper_K)

    def compute_values(self, losses_BK: Tensor, rays_BK: Tensor) -> Tensor:
        ideal_K = self.ideal_K.to(losses_BK)
        upper_K = self.upper_K.to(losses_BK)
        return SCALARIZATIONS[self.name].function(losses_BK, rays_BK, ideal_K, upper_K)

    def compute_loss(self, losses_BK: Tensor, rays_BK: Tensor, variables_BD: Tensor) -> Tensor:
        """Return the scalar to minimize. Row b of `losses_BK` depends on row b of `variables_BD`.

        It is the mean value, except for `epo` and `hypervolume`, which define a descent direction.
        """
        self._validate_losses(losses_BK, rays_BK)
        ideal_K = self.ideal_K.to(losses_BK)
        upper_K = self.upper_K.to(losses_BK)
        if self.name == "epo":
            gradients_BKD = compute_jacobian(losses_BK, variables_BD)
            weights_BK = compute_epo_weights(losses_BK.detach() - ideal_K, rays_BK, gradients_BKD)
            values_B = len(ideal_K) * (weights_BK * losses_BK).sum(dim=-1)
        elif self.name == "hypervolume":
            points_BK = losses_BK.detach().cpu().double().numpy()
            directions_BK = compute_hypervolume_weights(points_BK, self.upper_K.numpy())
            weights_BK = losses_BK.new_tensor(directions_BK)
            values_B = (weights_BK * losses_BK).sum(dim=-1)
            values_B = values_B + compute_alignment_penalty(losses_BK, rays_BK, ideal_K, upper_K)
        else:
            values_B = self.compute_values(losses_BK, rays_BK)
        if not values_B.isfinite().all():
            raise ValueError(
                f"Scalarization {self.name!r} is undefined for losses as low as "
                f"{losses_BK.amin(dim=0).tolist()}; set ideal= below them."
            )
        return values_B.mean()

    def _validate_losses(self, losses_BK: Tensor, rays_BK: Tensor) -> None:
        if not (isinstance(losses_BK, Tensor) and losses_BK.requires_grad):
            raise ValueError("The losses have no gradient; compute them with torch operations.")
        if losses_BK.shape != rays_BK.shape:
            raise ValueError(
                f"The losses have shape {tuple(losses_BK.shape)}, not {tuple(rays_BK.shape)}; "
                "return one row for each ray and one column for each objective."
            )
        if not losses_BK.isfinite().all():
            row = losses_BK.isfinite().all(dim=1).int().argmin()
            raise ValueError(
                f"At ray {rays_BK[row].tolist()} the losses are {losses_BK[row].tolist()}; keep "
                "them and their gradients finite over the whole domain, or lower the step size."
            )


def compute_jacobian(losses_BK: Tensor, variables_BD: Tensor) -> Tensor:
    """Return `gradients_BKD`, given that each row of losses depends on its own row alone."""
    gradients = [
        torch.autograd.grad(total, variables_BD, retain_graph=True)[0]
        for total in losses_BK.sum(dim=0)
    ]
    return torch.stack(gradients, dim=1)


def validate_point(name: str, values: VectorLike, objectives: int) -> Tensor:
    """Return the argument `name`, a scalar or one value per objective, as a finite `point_K`."""
    point = torch.as_tensor(values, dtype=torch.float64, device="cpu").detach()
    if point.shape not in [(), (objectives,)] or not point.isfinite().all():
        raise ValueError(
            f"{name}={point.tolist()} must be a finite scalar or {objectives} finite values."
        )
    return point.expand(objectives)
