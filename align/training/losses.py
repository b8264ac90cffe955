"""PPO's clipped losses (Schulman et al.), per token."""

import torch
from torch import Tensor


def compute_policy_loss(
    log_ratios: Tensor, advantages: Tensor, clip: float
) -> tuple[Tensor, Tensor]:
    """Return the loss, and a mask of the tokens whose gradient clipping removed."""
    ratios = log_ratios.clamp(max=20).exp()  # an overflow would turn a zero advantage into NaN
    unclipped = -advantages * ratios
    clipped = -advantages * ratios.clamp(1 - clip, 1 + clip)
    return torch.maximum(unclipped, clipped), clipped > unclipped


def compute_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)
