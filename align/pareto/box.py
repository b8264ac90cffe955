"""Bounds on the decision variables."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from align.pareto.criterion import VectorLike

Bounds = tuple[VectorLike, VectorLike]

_MIN_INWARD_SLOPE = 0.01


@dataclass(frozen=True, eq=False)
class Box:
    low_D: Tensor
    high_D: Tensor

    @classmethod
    def from_bounds(cls, bounds: Bounds) -> Self:
        """Validate `(low_D, high_D)`. A float tensor among them sets the dtype and device."""
        float_tensors = [
            bound for bound in bounds if isinstance(bound, Tensor) and bound.is_floating_point()
        ]
        template = float_tensors[0] if float_tensors else torch.zeros(())
        tensors = [
            torch.as_tensor(bound, dtype=template.dtype, device=template.device) for bound in bounds
        ]
        shapes = {bound.shape for bound in tensors if bound.ndim}
        if len(tensors) != 2 or [len(shape) for shape in shapes] != [1]:
            raise ValueError(
                f"bounds={bounds} must be (low, high), with one entry for each decision variable."
            )
        low_D, high_D = torch.broadcast_tensors(*tensors)
        if not ((high_D - low_D).isfinite() & (low_D <= high_D)).all():
            raise ValueError(f"bounds={bounds} must be finite, with low <= high.")
        return cls(low_D, high_D)

    def map_logits(self, logits_BD: Tensor) -> Tensor:
        """Map unbounded logits smoothly into the box."""
        return torch.lerp(self.low_D, self.high_D, _NonSaturatingSigmoid.apply(logits_BD))

    def project(self, x_BD: Tensor) -> Tensor:
        return x_BD.clamp(self.low_D, self.high_D)


class _NonSaturatingSigmoid(torch.autograd.Function):
    """A sigmoid whose gradient does not vanish in the direction that leads away from a bound.

    With the true gradient, a variable that saturates in early steps stays at its bound: on ZDT2,
    some seeds collapse to one end of the front.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        fractions = logits.sigmoid()
        ctx.save_for_backward(fractions)
        return fractions

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (fractions,) = ctx.saved_tensors
        (gradient,) = gradients
        is_inward = gradient * (fractions - 0.5) > 0
        return gradient * (fractions * (1 - fractions)).maximum(_MIN_INWARD_SLOPE * is_inward)
