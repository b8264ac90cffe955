"""Our training step, from prompt text to updated weights and logged metrics."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from align.data.splits import load_splits
from align.engine.stop_checker import StopChecker
from align.models.policy import Policy
from align.rollout.collector import RolloutCollector
from align.rollout.scalarization import ObjectiveBounds
from align.run.directory import RunDirectory
from align.training.trainer import Trainer
from align.utils.distributed import DistributedContext
from align.utils.malloc import disable_malloc_trimming
from reward_models.normalizer import RewardNormalizer
from scripts.benchmark.worker import exclusive, get_active_seconds
from scripts.benchmark.workload import Workload


class RandomLengthChecker(StopChecker):
    """Ends a completion at a length that is a hash of its first tokens."""

    def __init__(self, policy: Policy, shortest: int, longest: int) -> None:
        super().__init__(policy, ())
        self.shortest = shortest
        self.length_count = longest - shortest + 1

    def check_stop(self, tokens_T: Tensor, last_1: Tensor) -> Tensor:
        hashes = tokens_T[..., : self.shortest].sum(dim=-1) * 7919
        return last_1 + 1 >= self.shortest + hashes % self.length_count


class StepTimer:
    def __init__(
        self, workload: Workload, directory: Path, scope: str, route: str, slot_count: int
    ) -> None:
        disable_malloc_trimming()  # as `align train` does
        config = workload.make_config(directory, scope, route)
        self.workload = workload
        self.splits = load_splits(config.data)
        self.run = RunDirectory(directory)
        self.trainer = Trainer(config, self.splits, DistributedContext())
        policy = self.trainer.policy
        policy.eos_ids = []  # random weights sample one by chance, and the peers suppress it
        self.trainer.collector = RolloutCollector(
            policy, self.trainer.reward_manager, config.training_sampling_params
        )
        if workload.shortest_answer:
            self.trainer.collector.generator.stop_checker = RandomLengthChecker(
                policy, workload.shortest_answer, workload.answer_tokens
            )
        if route == "grid":
            self.trainer.actor_critic.replicate_slots(slot_count)
        weights_S = np.linspace(0, 1, slot_count)
        self.preferences_SK = np.stack([1 - weights_S, weights_S], axis=1)
        self.reward_normalizer = RewardNormalizer(np.zeros(2), np.ones(2), np.ones(2))
        self.objective_bounds = ObjectiveBounds.from_points(
            np.zeros((1, 2)), self.reward_normalizer, config
        )

    def time_step(self, index: int) -> dict[str, Any]:
        batch_size = self.workload.batch_size
        start = time.perf_counter()
        rows = self.splits.train[index * batch_size : (index + 1) * batch_size]
        prompts = self.trainer.prompt_encoder.encode(rows[:: self.workload.num_generations])
        rollout_results, _, metrics = self.trainer.train_step(
            index, prompts, self.preferences_SK, self.reward_normalizer, self.objective_bounds
        )
        self.run.append_metrics(metrics.to_dict())
        step = {
            "seconds": time.perf_counter() - start,
            "prompt_tokens": float(np.mean([len(prompt.token_ids_T) for prompt in prompts])),
            "answer_tokens": float(rollout_results.lengths_SB.mean()),
            **{f"{phase}_seconds": s for phase, s in metrics.phase_seconds.items()},
            "compilations": metrics.compilation_count,
            "end_time": get_active_seconds(),
        }
        print(f"step {index}: {step}", flush=True)
        return step

    def time_steps(self) -> list[dict[str, Any]]:
        """Return the warm-up steps, and then the timed steps."""
        warmup = self.workload.warmup
        steps = [self.time_step(index) for index in range(warmup)]
        with exclusive():
            return steps + [self.time_step(warmup + index) for index in range(self.workload.steps)]
