"""Scalarizations: one scalar for a vector of losses and a ray (Tuan, Hoang, Le and Thang).

All of them broadcast over the axes before K. The *ideal* point lies below every loss of interest,
and the *upper* point above.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

SMOOTH_SCALARIZATIONS = ("linear", "chebyshev", "utility")

_AUGMENTATION_COEF = 1e-4
_ALIGNMENT_COEF = 100.0
# Within this fraction of upper − ideal from the upper point, utility is extrapolated linearly.
_MIN_SLACK = 1e-3
# Keeps 1/r and log r finite on the simplex's faces.
_EPSILON = 1e-9


@dataclass(frozen=True)
class Scalarization:
    """A function of `(losses_SK, rays_SK, ideal_K, upper_K)`.

    If it is `monotone`, a point never scores worse than one it dominates, so its minimizers are
    (at least weakly) Pareto optimal. Otherwise it gives no such guarantee.
    """

    function: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    monotone: bool
    needs_upper: bool = False


def _scalarize_linear(losses_SK: Tensor, rays_SK: Tensor, *_: Tensor) -> Tensor:
    return (rays_SK * losses_SK).sum(dim=-1)


def _scalarize_chebyshev(losses_SK: Tensor, rays_SK: Tensor, ideal_K: Tensor, _: Tensor) -> Tensor:
    # The paper's absolute value is omitted: it would penalize a loss below the ideal point.
    return (rays_SK * (losses_SK - ideal_K)).amax(dim=-1)


def _scalarize_augmented(
    losses_SK: Tensor, rays_SK: Tensor, ideal_K: Tensor, upper_K: Tensor
) -> Tensor:
    worst_S = _scalarize_chebyshev(losses_SK, rays_SK, ideal_K, upper_K)
    return worst_S + _AUGMENTATION_COEF * _scalarize_linear(losses_SK - ideal_K, rays_SK)


def _scalarize_utility(
    losses_SK: Tensor, rays_SK: Tensor, ideal_K: Tensor, upper_K: Tensor
) -> Tensor:
    """Return the log of the paper's 1 / Π (u − f)^r on normalized losses: the same minimizers."""
    slack_SK = 1 - _normalize_losses(losses_SK, ideal_K, upper_K)
    clamped_SK = slack_SK.clamp(min=_MIN_SLACK)
    return _scalarize_linear((clamped_SK - slack_SK) / _MIN_SLACK - clamped_SK.log(), rays_SK)


def _scalarize_log(losses_SK: Tensor, rays_SK: Tensor, ideal_K: Tensor, _: Tensor) -> Tensor:
    return _scalarize_linear((losses_SK - ideal_K).log1p(), rays_SK)


def _scalarize_product(
    losses_SK: Tensor, rays_SK: Tensor, ideal_K: Tensor, upper_K: Tensor
) -> Tensor:
    return _scalarize_log(losses_SK, rays_SK, ideal_K, upper_K).exp()


def _scalarize_kl(losses_SK: Tensor, rays_SK: Tensor, ideal_K: Tensor, _: Tensor) -> Tensor:
    fractions_SK = (rays_SK * (losses_SK - ideal_K)).softmax(dim=-1)
    return _scalarize_linear(compute_log_ratios(fractions_SK), fractions_SK)


def _scalarize_cosine(losses_SK: Tensor, rays_SK: Tensor, ideal_K: Tensor, _: Tensor) -> Tensor:
    return -cosine_similarity(losses_SK - ideal_K, rays_SK, dim=-1)


def _scalarize_cauchy(
    losses_SK: Tensor, rays_SK: Tensor, ideal_K: Tensor, upper_K: Tensor
) -> Tensor:
    return 1 - _scalarize_cosine(losses_SK, 1 / rays_SK.clamp(min=_EPSILON), ideal_K, upper_K) ** 2


def compute_alignment_penalty(
    losses_SK: Tensor, rays_SK: Tensor, ideal_K: Tensor, upper_K: Tensor
) -> Tensor:
    """Return the term that pulls each point of the hypervolume scalarization to its ray."""
    return _ALIGNMENT_COEF * _scalarize_cosine(losses_SK, rays_SK, ideal_K, upper_K)


def _scalarize_hypervolume(
    losses_SK: Tensor, rays_SK: Tensor, ideal_K: Tensor, upper_K: Tensor
) -> Tensor:
    volume_S = (upper_K - losses_SK).clamp(min=0).prod(dim=-1)
    return compute_alignment_penalty(losses_SK, rays_SK, ideal_K, upper_K) - volume_S


def compute_loss_fractions(losses_SK: Tensor, rays_SK: Tensor) -> Tensor:
    """Return each objective's fraction of the weighted sum of positive losses."""
    weighted_SK = (rays_SK * losses_SK).clamp(min=_EPSILON)
    return weighted_SK / weighted_SK.sum(dim=-1, keepdim=True)


def compute_log_ratios(fractions_SK: Tensor) -> Tensor:
    """Return log(K·p), whose mean under p is the KL divergence of p from uniform."""
    return (fractions_SK.shape[-1] * fractions_SK.clamp(min=_EPSILON)).log()


def _scalarize_epo(losses_SK: Tensor, rays_SK: Tensor, ideal_K: Tensor, _: Tensor) -> Tensor:
    fractions_SK = compute_loss_fractions(losses_SK - ideal_K, rays_SK)
    return _scalarize_linear(compute_log_ratios(fractions_SK), fractions_SK)


SCALARIZATIONS = {
    "linear": Scalarization(_scalarize_linear, monotone=True),
    "chebyshev": Scalarization(_scalarize_chebyshev, monotone=True),
    "utility": Scalarization(_scalarize_utility, monotone=True, needs_upper=True),
    "kl": Scalarization(_scalarize_kl, monotone=False),
    "cauchy": Scalarization(_scalarize_cauchy, monotone=False),
    "cosine": Scalarization(_scalarize_cosine, monotone=False),
    "log": Scalarization(_scalarize_log, monotone=True),
    "product": Scalarization(_scalarize_product, monotone=True),
    # The paper adds the same sum outside the maximum and inside it, which is one function.
    "augmented_chebyshev": Scalarization(_scalarize_augmented, monotone=True),
    "modified_chebyshev": Scalarization(_scalarize_augmented, monotone=True),
    "hypervolume": Scalarization(_scalarize_hypervolume, monotone=False, needs_upper=True),
    # EPO descends by a linear program; this is the imbalance that the program drives to zero.
    "epo": Scalarization(_scalarize_epo, monotone=False),
}


def scalarize_smooth(
    name: str,
    losses_SK: Tensor,
    rays_SK: Tensor,
    ideal_K: Tensor,
    upper_K: Tensor,
    smoothing: float,
) -> Tensor:
    """Return `values_S` of a scalarization that is monotone and differentiable everywhere.

    Chebyshev's maximum becomes a log-sum-exp at temperature `smoothing`, over the objectives of
    positive weight. It and utility measure each loss from ideal (0) to upper (1); linear does not.
    """
    _validate_smooth_arguments(name, ideal_K, upper_K, smoothing)
    if name != "chebyshev":
        return SCALARIZATIONS[name].function(losses_SK, rays_SK, ideal_K, upper_K)
    logits_SK = rays_SK * _normalize_losses(losses_SK, ideal_K, upper_K) / smoothing
    return smoothing * logits_SK.masked_fill(rays_SK == 0, -torch.inf).logsumexp(dim=-1)


def local_weights(
    name: str,
    losses_SK: Tensor,
    rays_SK: Tensor,
    ideal_K: Tensor,
    upper_K: Tensor,
    smoothing: float,
) -> Tensor:
    """Return `weights_SK`: the gradient of `scalarize_smooth` in the losses, rescaled to sum to 1.

    These are the linear weights that, at these losses, descend in the same direction.
    """
    _validate_smooth_arguments(name, ideal_K, upper_K, smoothing)
    if name == "linear":
        return (rays_SK / rays_SK.sum(dim=-1, keepdim=True)) * torch.ones_like(losses_SK)
    normalized_SK = _normalize_losses(losses_SK, ideal_K, upper_K)
    if name == "chebyshev":
        log_slopes_SK = rays_SK * normalized_SK / smoothing
    else:
        log_slopes_SK = -(1 - normalized_SK).clamp(min=_MIN_SLACK).log()
    # Log space keeps extreme losses from underflowing every weight.
    return (log_slopes_SK + rays_SK.log() - (upper_K - ideal_K).log()).softmax(dim=-1)


def validate_upper(ideal_K: Tensor, upper_K: Tensor) -> None:
    range_K = upper_K - ideal_K
    if not (range_K.isfinite() & (range_K > 0)).all():
        raise ValueError(
            f"upper={upper_K.tolist()} must be finite and above ideal={ideal_K.tolist()} in every "
            "objective; raise upper or lower ideal."
        )


def _validate_smooth_arguments(
    name: str, ideal_K: Tensor, upper_K: Tensor, smoothing: float
) -> None:
    if name not in SMOOTH_SCALARIZATIONS:
        raise ValueError(
            f"Scalarization {name!r} has no smooth form; choose one of {SMOOTH_SCALARIZATIONS}."
        )
    if name == "chebyshev" and not smoothing > 0:
        raise ValueError(f"smoothing={smoothing} is a temperature and must be positive.")
    if name != "linear":
        validate_upper(ideal_K, upper_K)


def _normalize_losses(losses_SK: Tensor, ideal_K: Tensor, upper_K: Tensor) -> Tensor:
    return (losses_SK - ideal_K) / (upper_K - ideal_K)
