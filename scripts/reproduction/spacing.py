"""SURF's experiments. A value in parentheses is the authors'."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from align.pareto import surf
from align.pareto.criterion import Criterion
from align.pareto.metrics import gap_ratio, hypervolume, igd, spacing_cv
from align.pareto.problems import fishwood
from align.pareto.problems.analytic import PROBLEMS
from align.pareto.problems.gear import Gear
from align.pareto.spacing import ArcLength
from scripts.reproduction import Table, baselines

# Spacing CV, gap ratio, hypervolume and IGD, as the authors give them.
PUBLISHED = {
    "Soup": ("0.200", "1.90", "0.239", "0.0091"),
    "Uniform-w": ("0.194", "1.75", "0.240", "0.0091"),
    "UMOD, mean of 3 seeds": ("0.233", "2.14", "0.239", "0.0092"),
    "OLS": ("0.357", "2.49", "0.239", "0.0096"),
    "SURF": ("0.026", "1.12", "0.239", "0.0090"),
    "zdt2, linear, uniform": ("3.74166", "inf", "0.1100", "0.3549"),
    "zdt2, chebyshev, uniform": ("0.15235", "1.657", "0.1104", "0.0250"),
    "zdt2, chebyshev, SURF": ("0.00000", "1.000", "0.1104", "0.0246"),
    "circle, linear, uniform": ("3.74166", "inf", "0.1100", "0.3876"),
    "circle, chebyshev, uniform": ("0.20231", "1.863", "0.1099", "0.0272"),
    "circle, chebyshev, SURF": ("0.00000", "1.000", "0.1099", "0.0261"),
}


def make_gear_table() -> Table:
    gear = Gear(9)
    rule_1_SK = ArcLength.from_speed(gear.speed).even_preferences(10)
    for method, points_SK in {
        "Uniform weights": surf(gear.solve, rounds=1).points,
        "Rule 1": gear.compute_points(rule_1_SK[:, 1]),
        "Algorithm 1, 15 rounds": surf(gear.solve, rounds=15).points,
        "Algorithm 1, 30 rounds": surf(gear.solve, rounds=30).points,
    }.items():
        cv = spacing_cv(points_SK)
        ratio = gap_ratio(points_SK)
        yield {"Method": method, "Spacing CV": f"{cv:.6f}", "Gap ratio": f"{ratio:.6f}"}


def make_fishwood_table() -> Table:
    true_front_NK = fishwood.compute_points(
        [fishwood.compute_optimal_logits(weight) for weight in np.linspace(0, 1, 201)]
    )
    for method, runs in _run_fishwood_methods(slots=11):
        yield _make_row(method, runs, true_front_NK, reference_K=np.full(2, 0.2))


def _run_fishwood_methods(slots: int) -> Iterator[tuple[str, list[NDArray]]]:
    yield "Soup", [fishwood.compute_points(baselines.run_soup(slots))]
    yield "Uniform-w", [fishwood.compute_points(baselines.run_uniform_weights(slots))]
    umod_runs = [fishwood.compute_points(baselines.run_umod(slots, seed)) for seed in range(3)]
    yield "UMOD, mean of 3 seeds", umod_runs
    yield "OLS", [fishwood.compute_points(baselines.run_optimistic_linear_support(slots))]
    run_surf = partial(surf, slots=slots, rounds=15)
    yield "SURF", [run_surf(fishwood.solve_with_adam).points]
    yield "SURF, no early stop", [run_surf(partial(fishwood.solve_with_adam, tolerance=0)).points]
    yield "SURF, exact solves", [run_surf(fishwood.solve_exactly).points]


def make_concave_table() -> Table:
    methods = [("linear", "uniform", 1), ("chebyshev", "uniform", 1), ("chebyshev", "SURF", 31)]
    for name in ("zdt2", "circle"):
        for scalarization, weights, rounds in methods:
            solve = PROBLEMS[name].make_solver(Criterion.named(scalarization, objectives=2))
            points_SK = surf(solve, slots=16, rounds=rounds, margin=1e-3).points
            method = f"{name}, {scalarization}, {weights}"
            yield _make_row(method, [points_SK], PROBLEMS[name].sample_front(4001), np.full(2, 1.1))


def _make_row(
    method: str, runs: list[NDArray], true_front_NK: NDArray, reference_K: NDArray
) -> dict[str, str]:
    metrics = {
        "Spacing CV": f"{np.mean([spacing_cv(run) for run in runs]):.5f}",
        "Gap ratio": f"{np.mean([gap_ratio(run) for run in runs]):.3f}",
        "Hypervolume": f"{np.mean([hypervolume(run, reference_K) for run in runs]):.4f}",
        "IGD": f"{np.mean([igd(run, true_front_NK) for run in runs]):.4f}",
    }
    for column, published in zip(metrics, PUBLISHED.get(method, ()), strict=False):
        metrics[column] += f" ({published})"
    return {"Method": method, **metrics}
