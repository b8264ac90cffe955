"""The PFL paper's MED table, against exact optima. A value in parentheses is the authors'."""

import time
from functools import cache

import numpy as np
import torch

from align.pareto import learn_front
from align.pareto.criterion import Criterion
from align.pareto.problems.analytic import PROBLEMS, paper_rays
from align.pareto.scalarizations import SCALARIZATIONS, SMOOTH_SCALARIZATIONS
from scripts.reproduction import Table

CONVEX_PROBLEMS = ("7.1", "7.2", "7.3")
UPPER = 2.01
# The paper's Table 9.
PUBLISHED = {
    "linear": (0.0042, 0.0017, 0.0494),
    "chebyshev": (0.0084, 0.0019, 0.0395),
    "utility": (0.0025, 0.0013, 0.0201),
    "kl": (0.0052, 0.0124, 0.0373),
    "cauchy": (0.0037, 0.0232, 0.0642),
    "cosine": (0.0051, 0.0259, 0.0396),
    "log": (0.0321, 0.0031, 0.0225),
    "product": (0.0432, 0.0084, 0.0385),
    "augmented_chebyshev": (0.0052, 0.0091, 0.0222),
    "modified_chebyshev": (0.0078, 0.0136, 0.0267),
    "hypervolume": (0.0017, 0.0092, 0.0303),
    "epo": (0.0088, 0.0017, 0.0808),
}


@cache
def _measure_learn_front(name: str, scalarization: str, seed: int) -> tuple[float, float, float]:
    """Return the MED on the paper's rays, the MED on the whole simplex, and the seconds taken."""
    problem = PROBLEMS[name]
    start_time = time.perf_counter()
    arguments = problem.losses, problem.objectives, problem.bounds, scalarization
    if scalarization in SMOOTH_SCALARIZATIONS:
        solution = learn_front(*arguments, seed=seed, upper=UPPER)
    else:
        # A smaller budget keeps the script short. Two methods work ray by ray, outside torch.
        ray_count = 8 if scalarization in ("epo", "hypervolume") else 128
        solution = learn_front(
            *arguments, seed=seed, upper=UPPER, rays_per_step=ray_count, steps=1500
        )
    seconds = time.perf_counter() - start_time

    criterion = Criterion.named(scalarization, problem.objectives, upper=UPPER)
    uniform_rays_BK = np.random.default_rng(0).dirichlet(np.ones(problem.objectives), size=100)
    paper_med, simplex_med = (
        problem.med(solution(rays_BK), problem.optimum(criterion, rays_BK))
        for rays_BK in (paper_rays(problem.objectives, 100), torch.from_numpy(uniform_rays_BK))
    )
    return paper_med, simplex_med, seconds


def make_accuracy_table() -> Table:
    cases = [
        (name, scalarization) for name in CONVEX_PROBLEMS for scalarization in SMOOTH_SCALARIZATIONS
    ]
    for name, scalarization in [*cases, ("zdt2", "chebyshev"), ("dtlz2", "chebyshev")]:
        runs = [_measure_learn_front(name, scalarization, seed) for seed in range(3)]
        paper_meds, simplex_meds, seconds = zip(*runs, strict=True)
        yield {
            "Problem": name,
            "Scalarization": scalarization,
            "MED, seeds 0 to 2": ", ".join(f"{value:.5f}" for value in paper_meds),
            "Worst MED, whole simplex": f"{max(simplex_meds):.5f}",
            "Max seconds": f"{max(seconds):.1f}",
        }


def make_scalarization_table() -> Table:
    for scalarization, published in PUBLISHED.items():
        monotone = "yes" if SCALARIZATIONS[scalarization].monotone else "no"
        row = {"Scalarization": scalarization, "Monotone": monotone}
        for name, published_med in zip(CONVEX_PROBLEMS, published, strict=True):
            row[name] = f"{_measure_learn_front(name, scalarization, 0)[0]:.5f} ({published_med})"
        yield row
