"""PFL's Algorithm 3: a network that produces the weights of any torch module from a ray."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from align.pareto.criterion import Criterion, VectorLike, validate_point
from align.pareto.learning import AnnealedAdam, normalize_rays, require_positive
from align.pareto.metrics import hypervolume
from align.pareto.networks import ChunkedNetwork, build_ray_network
from align.pareto.rays import dirichlet, lattice, lattice_size

Model = Callable[..., Any]
type TaskLossFunction[Batch] = Callable[[Model, Batch], Tensor]

# Small enough that every ray starts near the target's own initialization, whatever its layers.
_OUTPUT_SCALE = 0.1


class Hypernetwork(nn.Module):
    """Produce a copy of `target`'s trainable parameters, as offsets from their current values.

    The plain network has `width` parameters for each of the target's. With `chunks`, it has
    about `width / chunks`. Buffers, such as batch-norm statistics, are shared by all rays.
    """

    def __init__(
        self,
        target: nn.Module,
        objectives: int,
        chunks: int | None = None,
        width: int = 32,
        depth: int = 2,
    ) -> None:
        super().__init__()
        require_positive(width=width, depth=depth, chunks=1 if chunks is None else chunks)
        trainable = {name: p for name, p in target.named_parameters() if p.requires_grad}
        if not trainable:
            raise ValueError("The target has no trainable parameter; set requires_grad on one.")
        self.objectives = objectives
        self.sizes = {name: parameter.numel() for name, parameter in trainable.items()}
        self.target = copy.deepcopy(target).requires_grad_(False)
        shape = (objectives, sum(self.sizes.values()), width, depth)
        network = build_ray_network(*shape) if chunks is None else ChunkedNetwork(*shape, chunks)
        self.network = network.to(next(iter(trainable.values())))

    def prepare_rays(self, rays: VectorLike) -> Tensor:
        return normalize_rays(rays, self.objectives, like=next(self.network.parameters()))

    def forward(self, rays_BK: VectorLike) -> Tensor:
        """Return `offsets_BP`, each ray's change to the target's parameters."""
        return _OUTPUT_SCALE * self.network(self.prepare_rays(rays_BK))

    def bind_offsets(self, offsets_P: Tensor) -> Model:
        """Return the target as a function, through which gradients reach these offsets."""
        return partial(_call_module, self.target, self._compute_parameters(offsets_P))

    @torch.no_grad()
    def export(self, ray_K: VectorLike) -> nn.Module:
        """Return an ordinary, frozen copy of the target that holds this ray's weights."""
        module = copy.deepcopy(self.target)
        offsets_P = self(self.prepare_rays(ray_K)[None])[0]
        for name, value in self._compute_parameters(offsets_P).items():
            module.get_parameter(name).copy_(value)
        return module

    def _compute_parameters(self, offsets_P: Tensor) -> dict[str, Tensor]:
        initial_values = {name: self.target.get_parameter(name) for name in self.sizes}
        offsets = offsets_P.split(list(self.sizes.values()))
        return {
            name: initial + offset.view(initial.shape)
            for (name, initial), offset in zip(initial_values.items(), offsets, strict=True)
        }


def _call_module(
    module: nn.Module, parameters: dict[str, Tensor], *args: Any, **kwargs: Any
) -> Any:
    return torch.func.functional_call(module, parameters, args, kwargs)


@torch.enable_grad()
def train_hypernetwork[Batch](
    hypernetwork: Hypernetwork,
    losses: TaskLossFunction[Batch],
    batches: Iterable[Batch],
    validation: Batch,
    reference: VectorLike,
    scalarization: str = "linear",
    *,
    steps: int = 2000,
    validate_every: int = 100,
    seed: int = 0,
    ideal: VectorLike = 0.0,
    upper: VectorLike | None = None,
    rays_per_step: int = 2,
    concentration: float = 0.2,
    learning_rate: float = 3e-3,
) -> dict[int, float]:
    """Train in place, and restore the checkpoint with the best validation hypervolume.

    `losses(model, batch)` returns `losses_K`; `batches` is iterated again when exhausted.
    Returns the hypervolume, up to the `reference` point, at each step that was validated.
    """
    require_positive(
        steps=steps,
        validate_every=validate_every,
        rays_per_step=rays_per_step,
        concentration=concentration,
        learning_rate=learning_rate,
    )
    objectives = hypernetwork.objectives
    rng = np.random.default_rng(seed)
    criterion = Criterion.named(scalarization, objectives, ideal, upper)
    reference_K = validate_point("reference", reference, objectives).numpy()
    validation_rays_SK = lattice(objectives, lattice_size(objectives, divisions=4))
    optimizer = AnnealedAdam(hypernetwork.network.parameters(), learning_rate, steps)
    history: dict[int, float] = {}
    for step, batch in enumerate(itertools.islice(_cycle_batches(batches), steps), start=1):
        draws_BK = dirichlet(rng, rays_per_step, objectives, concentration)
        rays_BK = hypernetwork.prepare_rays(draws_BK)
        offsets_BP = hypernetwork.train()(rays_BK)
        losses_BK = torch.stack(
            [losses(hypernetwork.bind_offsets(row), batch) for row in offsets_BP]
        )
        optimizer.minimize_loss(criterion.compute_loss(losses_BK, rays_BK, offsets_BP))
        if step % validate_every == 0 or step == steps:
            points_SK = measure(hypernetwork, losses, validation, validation_rays_SK)
            volume = hypervolume(points_SK, reference_K)
            # A tie goes to the later checkpoint, in case no point dominates `reference`.
            if volume >= max(history.values(), default=0.0):
                best_state = copy.deepcopy(hypernetwork.state_dict())
            history[step] = volume
    hypernetwork.load_state_dict(best_state)
    return history


@torch.no_grad()
def measure[Batch](
    hypernetwork: Hypernetwork, losses: TaskLossFunction[Batch], batch: Batch, rays_SK: NDArray
) -> NDArray:
    """Return each ray's losses on one batch, as `points_SK`. Leaves the target in eval mode."""
    points = [losses(hypernetwork.bind_offsets(row), batch) for row in hypernetwork.eval()(rays_SK)]
    points_SK = torch.stack(points).cpu().double().numpy()
    if not np.isfinite(points_SK).all():
        raise ValueError(
            f"The losses on this batch are {points_SK.tolist()}; check it for missing values, or "
            "lower the learning rate."
        )
    return points_SK


def _cycle_batches[Batch](batches: Iterable[Batch]) -> Iterator[Batch]:
    while True:
        is_empty = True
        for batch in batches:
            is_empty = False
            yield batch
        if is_empty:
            raise ValueError("batches is exhausted; pass a list or a DataLoader.")
