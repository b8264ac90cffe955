import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from align.pareto.rays import dirichlet, draw_rays, lattice, lattice_size


def test_two_objective_lattice_is_ordered_from_first_vertex():
    assert lattice(2, 5).tolist() == [[1, 0], [0.75, 0.25], [0.5, 0.5], [0.25, 0.75], [0, 1]]


@pytest.mark.parametrize(("objectives", "divisions", "size"), [(3, 1, 3), (3, 10, 66), (5, 3, 35)])
def test_lattice_contains_each_composition_once(objectives, divisions, size):
    preferences_SK = lattice(objectives, size)
    counts_SK = preferences_SK * divisions

    assert lattice_size(objectives, divisions) == size == len(np.unique(preferences_SK, axis=0))
    assert counts_SK == pytest.approx(counts_SK.round().clip(min=0))
    assert preferences_SK.sum(axis=1) == pytest.approx(1)
    assert preferences_SK[0, 0] == preferences_SK[-1, -1] == 1


@pytest.mark.parametrize(
    ("objectives", "size", "message"),
    [(3, 8, "choose 6 or 10"), (4, 2, "choose 4"), (2, 1, "choose 2"), (1, 3, "2 objectives")],
)
def test_invalid_lattice_size_error_names_nearest_sizes(objectives, size, message):
    with pytest.raises(ValueError, match=message):
        lattice(objectives, size)


def test_importing_rays_loads_neither_torch_nor_scipy():
    code = "import sys, align.pareto.rays; print({'torch', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_draw_rays_returns_vertices_then_one_ray_per_stratum():
    rays_SK = draw_rays(np.random.default_rng(0), count=7, objectives=2)

    assert rays_SK[:2].tolist() == [[1, 0], [0, 1]]
    assert sorted((rays_SK[2:, 0] * 5).astype(int)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("count", "objectives"), [(1, 2), (2, 2), (2, 4), (3, 3)])
def test_small_counts_cover_vertices_and_interior(count, objectives):
    rng = np.random.default_rng(0)
    rays_SK = np.concatenate([draw_rays(rng, count, objectives) for _ in range(2000)])

    assert rays_SK.shape == (2000 * count, objectives)
    assert rays_SK.sum(axis=1) == pytest.approx(1)
    assert (rays_SK == 1).mean(axis=0) == pytest.approx(0.5 / objectives, abs=0.03)


@pytest.mark.parametrize("concentration", [0.2, 1.0, 3.0])
def test_stratified_draws_have_dirichlet_marginals(concentration):
    rays_SK = dirichlet(np.random.default_rng(0), 4000, 4, concentration)
    marginal = stats.beta(concentration, 3 * concentration)

    assert all(stats.kstest(entry_S, marginal.cdf).statistic < 0.02 for entry_S in rays_SK.T)


def test_zero_ray_count_raises():
    with pytest.raises(ValueError, match="count >= 1"):
        draw_rays(np.random.default_rng(0), 0, 2)
