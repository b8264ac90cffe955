"""Trains one adapter at uniform weights under each lora.scope, and scores both on the held-out
prompts: after an equal number of steps, and after equal training time.

    python scripts/compare_scope.py CONFIG [--steps N] [--section.key VALUE ...]
"""

import argparse
import sys
from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from align.cli import run_with_exit_status
from align.cli.options import (
    add_config_argument,
    add_number_argument,
    disable_library_logging,
    parse_overrides,
)
from align.config.schema import Config
from align.data.splits import load_splits
from align.evaluation.scoring import score_points
from align.recipe import load_config
from align.rollout.results import RolloutResults
from align.rollout.scalarization import ObjectiveBounds
from align.training.trainer import Trainer
from align.utils.distributed import DistributedContext
from align.utils.formatting import format_interval, format_number
from align.utils.statistics import bootstrap_means, compute_confidence_interval
from reward_models.normalizer import RewardNormalizer


class ScopeResult(NamedTuple):
    scope: str
    steps: int
    seconds: float
    rollout_results: RolloutResults
    rewards_B: NDArray  # J at uniform weights
    reward_normalizer: RewardNormalizer


def compare_scopes(recipe: str, overrides: dict[str, Any], steps: int) -> Iterator[ScopeResult]:
    """Yield scope `all` after `steps`, then `response` after equal steps and after equal time."""
    all_config, response_config = (
        load_config(recipe, overrides | {"lora.scope": scope, "front.route": "grid"})
        for scope in ("all", "response")
    )
    _create_trainer(response_config)  # fail before training if this scope rejects the prompts
    (baseline,) = _train_adapter(all_config, steps, [0.0])
    yield baseline
    time_budgets = [0.0, baseline.seconds]
    yield from _train_adapter(response_config, steps, time_budgets, baseline.reward_normalizer)


def _create_trainer(config: Config) -> Trainer:
    splits = load_splits(config.data)
    distributed = DistributedContext.require_single_process(config.runtime.threads)
    return Trainer(config, splits, distributed)


def _train_adapter(
    config: Config,
    min_steps: int,
    time_budgets: list[float],
    normalizer: RewardNormalizer | None = None,
) -> Iterator[ScopeResult]:
    """For each budget, in seconds, train until it and `min_steps` are reached, then evaluate."""
    trainer = _create_trainer(config)
    normalizer = normalizer or trainer.calibrate_rewards()[0]
    preferences_SK = np.full((1, len(config.objectives)), 1 / len(config.objectives))
    bounds = ObjectiveBounds.from_points(np.zeros_like(preferences_SK), normalizer, config)
    batch_size = config.ppo.batch_size
    step_seconds: list[float] = []
    seconds = 0.0
    for budget in time_budgets:
        while (step := len(step_seconds)) < min_steps or seconds < budget:
            prompts = trainer.get_prompt_batch(step * batch_size, batch_size)
            metrics = trainer.train_step(step, prompts, preferences_SK, normalizer, bounds).metrics
            step_seconds.append(metrics.seconds)
            seconds = len(step_seconds) * median(step_seconds)  # on a GPU, the first steps compile
        results = _score_heldout(trainer, preferences_SK)
        rewards_B = results.compute_objective_values(normalizer, config.ppo)[0].mean(axis=1)
        yield ScopeResult(config.lora.scope, step, seconds, results, rewards_B, normalizer)


@torch.no_grad()
def _score_heldout(trainer: Trainer, preferences_SK: NDArray) -> RolloutResults:
    return score_points(
        trainer.policy,
        trainer.actor_critic.build_adapters(trainer.to_device(preferences_SK)),
        trainer.heldout_prompts,
        trainer.reward_manager,
        trainer.config,
        trainer.distributed,
        with_reference=False,
    )


def print_table(results: list[ScopeResult]) -> None:
    rewards_NS = bootstrap_means(np.array([result.rewards_B for result in results]))
    print("| Scope | Steps | Seconds | Scores | KL | Mean J | Minus all |\n" + "|---" * 7 + "|")
    for (scope, steps, seconds, heldout, *_), rewards_N in zip(results, rewards_NS.T, strict=True):
        scores = " / ".join(map(format_number, heldout.compute_mean(heldout.scores_SBK)[0]))
        kl = heldout.compute_mean(heldout.kl_SB)[0]
        difference = compute_confidence_interval(rewards_N - rewards_NS[:, 0])
        print(
            f"| {scope} | {steps} | {seconds:.0f} | {scores} | {format_number(kl)} | "
            f"{format_number(rewards_N[0])} | "
            f"{format_number(difference['value'])} ({format_interval(difference)}) |"
        )


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=formatter, allow_abbrev=False
    )
    add_config_argument(parser)
    add_number_argument(parser, "--steps", 8, "steps of the adapter with scope all")
    arguments, unknown = parser.parse_known_args()
    disable_library_logging()

    def run_comparison() -> None:
        print_table([*compare_scopes(arguments.config, parse_overrides(unknown), arguments.steps)])

    sys.exit(run_with_exit_status(run_comparison))


if __name__ == "__main__":
    main()
