"""Distances from the exact optimum on the enumerable model, with groups and under constraints.

python -m tests.measure_optimum groups
python -m tests.measure_optimum constraints

A distance is the larger of the two KL divergences, in nats. Other arguments override the config.
"""

import argparse
import contextlib
import io
import itertools
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import align
from align.cli.options import disable_library_logging, parse_overrides
from align.errors import UserError
from align.pareto.metrics import spacing_cv
from align.pareto.rays import lattice
from align.run.trained_front import TrainedFront
from tests import exact_model
from tests.exact_model import ExactEvaluator, compute_kl

SECTIONS = {
    "data": {"eval_size": 200},
    "ppo": {
        "kl_coef": 0.2,
        "batch_size": 16,
        "minibatch_size": 16,
        "num_generations": 4,
        "advantage": "rloo",
        "learning_rate": 2e-3,
    },
    "front": {"slots": 6, "warmup_steps": 10, "rounds": 12, "steps_per_round": 16},
}
MIN_COUNT_B = 1.0


class ConstrainedResult(NamedTuple):
    scores_S: np.ndarray  # the exact expected count_b
    distances_S: np.ndarray  # from the nearest point of the exact front
    spacing_cv: float
    selected_slot: int | None  # under the constraint, maximizing count_a


def compute_distance(logprobs_BN, other_BN):
    return max(compute_kl(logprobs_BN, other_BN), compute_kl(other_BN, logprobs_BN))


def compute_slot_logprobs(evaluator):
    return [evaluator.compute_adapter_logprobs(p["adapter"]) for p in evaluator.front["points"]]


def measure_optimum_distances(run):
    """Return each slot's distance from the optimum of its own preference."""
    evaluator = ExactEvaluator(run)
    pairs = zip(compute_slot_logprobs(evaluator), evaluator.front["points"], strict=True)
    return [
        compute_distance(actual, evaluator.compute_optimal_logprobs(point["preference"].values()))
        for actual, point in pairs
    ]


def measure_constrained_run(run):
    evaluator = ExactEvaluator(run)
    slots = compute_slot_logprobs(evaluator)
    optima = [evaluator.compute_optimal_logprobs(weights) for weights in lattice(2, 201)]
    selected_slot = None
    with contextlib.suppress(UserError):
        selected_slot = align.select(run, "count_a", at_least={"count_b": MIN_COUNT_B}).slot
    return ConstrainedResult(
        np.array([evaluator.compute_expected_scores(actual)[1] for actual in slots]),
        np.array([min(compute_distance(actual, other) for other in optima) for actual in slots]),
        spacing_cv(np.array([evaluator.compute_exact_j(actual) for actual in slots])),
        selected_slot,
    )


def measure_unseen_scores(run):
    """Return the exact expected count_b at 11 evenly spaced preferences."""
    evaluator, front = ExactEvaluator(run), TrainedFront(run)
    logprobs = (
        exact_model.compute_exact_logprobs(
            evaluator.model, evaluator.heldout_sources, updates=front.build_adapter(preference_K)
        )
        for preference_K in lattice(2, 11)
    )
    return np.array([evaluator.compute_expected_scores(actual)[1] for actual in logprobs])


def print_group_distances(train_run, seeds, routes):
    print("| Route | Scope | Largest distance, by seed |\n|---|---|---|")
    for route, scope in itertools.product(routes, ("all", "response")):
        runs = (train_run(seed, route, {"lora.scope": scope}) for seed in seeds)
        distances = (f"{max(measure_optimum_distances(run)):.3f}" for run in runs)
        print(f"| {route} | {scope} | {', '.join(distances)} |", flush=True)


def print_constrained_results(train_run, seeds, routes):
    print(
        "| Route | Seed | Exact count_b, by slot | Lowest at any preference | Largest distance "
        "| Spacing CV | Selected slot |\n" + "|---" * 7 + "|"
    )
    for route, seed in itertools.product(routes, seeds):
        run = train_run(seed, route, {"constraints.count_b.at_least": MIN_COUNT_B})
        result = measure_constrained_run(run)
        print(
            f"| {route} | {seed} | {', '.join(f'{score:.2f}' for score in result.scores_S)} | "
            f"{measure_unseen_scores(run).min():.2f} | {result.distances_S.max():.3f} | "
            f"{result.spacing_cv:.2f} | {result.selected_slot} |",
            flush=True,
        )


def main():
    experiments = {"groups": print_group_distances, "constraints": print_constrained_results}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 10], metavar=("FROM", "TO"))
    parser.add_argument("--routes", nargs="+", default=["grid", "hyper"])
    arguments, unknown = parser.parse_known_args()
    disable_library_logging()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        model = exact_model.save_model(directory / "model")
        path = exact_model.write_config(directory, model, **SECTIONS)

        def train_run(seed, route, overrides):
            overrides |= {"seed": seed, "front.route": route}
            overrides["lora.rank"] = 16 if route == "hyper" else 8
            overrides["output_dir"] = tempfile.mkdtemp(dir=directory)
            with contextlib.redirect_stdout(io.StringIO()):
                return align.train(path, overrides=overrides | parse_overrides(unknown)).path

        experiments[arguments.experiment](train_run, range(*arguments.seeds), arguments.routes)


if __name__ == "__main__":
    main()
