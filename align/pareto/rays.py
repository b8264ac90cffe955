"""Preferences on the simplex: an even lattice, and random draws for training."""

import itertools
import math

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import betaincinv


def lattice(objectives: int, size: int) -> NDArray:
    """Return the Das–Dennis lattice of exactly `size` preferences, as `preferences_SK`.

    It runs from the first objective's vertex to the last one's, in descending lexical order.
    """
    divisions = _find_divisions(objectives, size)
    # Stars and bars: K − 1 bars among the divisions cut them into K parts.
    position_count = divisions + objectives - 1
    bars = np.array(list(itertools.combinations(range(position_count), objectives - 1)))
    counts_SK = np.diff(bars, prepend=-1, append=position_count) - 1
    return counts_SK[::-1] / divisions


def lattice_size(objectives: int, divisions: int) -> int:
    """Return the number of preferences whose entries are all multiples of 1 / `divisions`."""
    return math.comb(divisions + objectives - 1, objectives - 1)


def _find_divisions(objectives: int, size: int) -> int:
    if objectives < 2:
        raise ValueError(f"A front needs at least 2 objectives, not {objectives}.")
    divisions = next(n for n in itertools.count(1) if lattice_size(objectives, n) >= size)
    if lattice_size(objectives, divisions) != size:
        nearest = [lattice_size(objectives, n) for n in (divisions - 1, divisions) if n > 0]
        raise ValueError(
            f"No even lattice over {objectives} objectives has {size} points; "
            f"choose {' or '.join(map(str, nearest))}."
        )
    return divisions


def draw_rays(
    rng: np.random.Generator, count: int, objectives: int, concentration: float = 1.0
) -> NDArray:
    """Return `rays_SK` for one training step: the vertices, then stratified Dirichlet draws.

    If `count <= objectives`, half of the rays on average are vertices, resampled at each call.
    """
    if count < 1 or objectives < 2 or not concentration > 0:
        raise ValueError(
            "draw_rays requires count >= 1, objectives >= 2 and concentration > 0; got "
            f"{count=}, {objectives=} and {concentration=}."
        )
    vertices = np.eye(objectives)
    if count <= objectives:
        vertex_indices = rng.choice(objectives, size=(count + rng.integers(2)) // 2, replace=False)
        vertices = vertices[np.sort(vertex_indices)]
    inner = dirichlet(rng, count - len(vertices), objectives, concentration)
    return np.concatenate([vertices, inner])


def dirichlet(
    rng: np.random.Generator, count: int, objectives: int, concentration: float
) -> NDArray:
    """Return `rays_SK`, each Dirichlet distributed, that together cover the simplex evenly.

    A Latin hypercube picks the quantile of each cut of the stick-breaking construction, so with
    two objectives every one of `count` equally likely intervals gets one ray.
    """
    strata = np.tile(np.arange(count)[:, None], objectives - 1)
    quantiles = (rng.permuted(strata, axis=0) + rng.random(strata.shape)) / count
    cuts = betaincinv(concentration, concentration * np.arange(objectives - 1, 0, -1), quantiles)
    ones = np.ones((count, 1))
    return np.hstack([cuts, ones]) * np.hstack([ones, np.cumprod(1 - cuts, axis=1)])
