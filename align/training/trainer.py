"""One training step, and the models and prompts that it needs."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from align.config.schema import Config
from align.data.hashes import hash_source
from align.data.lazy_prompts import LazyPrompts
from align.data.prompts import Prompt, PromptEncoder
from align.data.splits import DataSplits
from align.errors import UserError
from align.models.backends import create_policy
from align.models.device import DeviceConfig, count_compilations
from align.models.loader import get_max_prompt_length
from align.models.sharding import load_training_base
from align.rollout.collector import Rollout, RolloutCollector
from align.rollout.results import RolloutResults
from align.rollout.scalarization import ObjectiveBounds, compute_scalarization_weights
from align.run.fingerprint import ScoredCompletion
from align.run.layout import count_prompts
from align.training.constraints import MultiplierState, apply_constraints
from align.training.metrics import StepMetrics
from align.training.ppo import compute_advantages, run_ppo_epochs
from align.training.routes import create_route
from align.utils.distributed import DistributedContext
from align.utils.seeding import RandomStream, get_prompt_indices, make_noise_seeds
from align.utils.statistics import average_groups
from align.utils.timer import PhaseTimer
from reward_models.interface import RewardInput
from reward_models.manager import RewardManager
from reward_models.normalizer import RewardNormalizer

MIN_RECORDED_COMPLETIONS = 64


class StepResult(NamedTuple):
    rollout_results: RolloutResults  # of all processes
    j_SBK: NDArray  # each prompt's mean over its completions, which are not independent
    metrics: StepMetrics


class RecordingRewardManager(RewardManager):
    """Keeps the inputs of its first calls. A score may depend on the rest of its batch."""

    first_batches: tuple[Sequence[RewardInput], ...] = ()

    def submit_scoring(self, inputs: Sequence[RewardInput]) -> Callable[[], NDArray]:
        if sum(map(len, self.first_batches)) < MIN_RECORDED_COMPLETIONS:
            self.first_batches += (inputs,)
        return super().submit_scoring(inputs)


class Trainer:
    """Loads the models and checks the prompts. It writes no files."""

    def __init__(
        self,
        config: Config,
        splits: DataSplits,
        distributed: DistributedContext,
        saved_invocation: Sequence[int] = (),
    ) -> None:
        """`saved_invocation` is that of the run to resume."""
        if config.ppo.minibatch_size < distributed.world_size:
            raise UserError(
                f"ppo.minibatch_size={config.ppo.minibatch_size} is less than the number of "
                f"processes, {distributed.world_size}. Raise it, or launch fewer processes."
            )
        self.config = config
        self.distributed = distributed
        device = distributed.device
        self.reward_manager = RecordingRewardManager(
            config.objectives, device, dtype=config.runtime.dtype
        )
        self.reward_manager.set_progress(0, config.total_steps)
        self.base = load_training_base(config, distributed)
        self.prompt_encoder = PromptEncoder(
            self.base.tokenizer, config.data, get_max_prompt_length(self.base, config)
        )
        self.train_prompts = LazyPrompts(self.prompt_encoder, splits.train)
        self.heldout_prompts = self.prompt_encoder.encode(splits.heldout)
        sources = (row[config.data.source_column] for row in splits.heldout)
        self.heldout_source_count = len(set(map(hash_source, sources)))
        self.data_counts = count_prompts(self.train_prompts, self.heldout_prompts)
        invocation = self._find_invocation(list(saved_invocation))
        device_config = DeviceConfig.from_device(device, self.base.model, config, trains=True)
        self.policy = create_policy(
            self.base, device_config, invocation, self.prompt_encoder.renderer
        )
        self.collector = RolloutCollector(
            self.policy, self.reward_manager, config.training_sampling_params
        )
        self.route = create_route(config, self.policy)
        self.actor_critic = self.route.actor_critic

    def calibrate_rewards(self) -> tuple[RewardNormalizer, RolloutResults]:
        """Fit the normalizer to the reference policy's scores on the first training prompts."""
        config = self.config
        prompts = self.get_prompt_batch(0, config.ppo.calibration_size)
        seeds_B = make_noise_seeds(config.seed, RandomStream.CALIBRATION, len(prompts))
        batch_size = config.ppo.batch_size * config.ppo.num_generations
        results = self.collector.evaluate_prompts(
            {}, prompts, seeds_B, self.distributed, batch_size
        )
        self.collector.validate_reasoning_length(results)
        return RewardNormalizer.fit(results.scores_SBK[0], config.objectives), results

    def get_calibration_batches(self, results: RolloutResults) -> list[list[ScoredCompletion]]:
        """Return this process's first batches, given the result of `calibrate_rewards`."""
        size = self.config.ppo.calibration_size
        rows = [index for index, _ in self._draw_prompts(0, size)]
        indices = iter(self.distributed.get_local_indices(size))
        return [
            [
                ScoredCompletion(
                    row=rows[index],
                    prompt=item.prompt,
                    source=item.source,
                    completion=item.completion,
                    completion_ids=item.completion_ids,
                    scores=results.scores_SBK[0, index].tolist(),
                    messages=list(item.messages) if item.messages else None,
                    is_conversational=item.is_conversational,
                )
                for item, index in zip(batch, indices, strict=False)
            ]
            for batch in self.reward_manager.first_batches
        ]

    def get_prompt_batch(self, start: int, count: int) -> list[Prompt]:
        return [prompt for _, prompt in self._draw_prompts(start, count)]

    def train_step(
        self,
        step: int,
        prompts: Sequence[Prompt],
        preferences_SK: NDArray,
        reward_normalizer: RewardNormalizer,
        objective_bounds: ObjectiveBounds,
        multiplier_state: MultiplierState | None = None,
    ) -> StepResult:
        """Update every slot for its own preference on one batch of prompts."""
        actor_critic = self.actor_critic
        distributed = self.distributed
        start_time = time.perf_counter()
        self.reward_manager.set_progress(step, self.config.total_steps)
        timer = PhaseTimer(distributed.device)
        local_indices, minibatches = self._shard_batch()
        preferences = self.to_device(preferences_SK)

        rollout = self._collect_rollout(step, prompts, local_indices, preferences, timer)
        shards = distributed.all_gather_objects([(local_indices, rollout.results)])
        results = RolloutResults.concatenate(shards)
        j_SBK = results.compute_objective_values(reward_normalizer, self.config.ppo)
        j_SK = results.compute_mean(j_SBK)
        prompt_indices = [i // self.config.ppo.num_generations for i in range(j_SBK.shape[1])]
        lagrangian, bound_statuses = apply_constraints(
            self.config,
            results,
            [prompts[index].row[self.config.data.source_column] for index in prompt_indices],
            compute_scalarization_weights(self.config, objective_bounds, j_SK, preferences_SK),
            multiplier_state.interpolate_integrals(preferences_SK) if multiplier_state else {},
            reward_normalizer,
            self.heldout_source_count,
        )
        lagrangian = lagrangian._replace(penalties_SB=lagrangian.penalties_SB[:, local_indices])
        # Outliers are defined on the scores of all processes.
        scores_SBK = reward_normalizer.clip_outliers(results.scores_SBK)[:, local_indices]
        rollout = rollout._replace(results=rollout.results._replace(scores_SBK=scores_SBK))
        with timer("update"):
            advantages = compute_advantages(
                actor_critic, rollout, reward_normalizer, preferences, lagrangian, distributed
            )
            update_metrics = run_ppo_epochs(
                actor_critic, rollout, advantages, preferences, minibatches, distributed
            )

        metrics = StepMetrics(
            objective_names=list(self.config.objectives),
            seconds=time.perf_counter() - start_time,
            phase_seconds=timer.seconds,
            compilation_count=count_compilations(),
            gpu_memory_gib=self.policy.device_config.get_reserved_gib(),
            preferences_SK=preferences_SK,
            scores_SK=results.compute_mean(results.scores_SBK),
            missing_score_counts_SK=np.isnan(results.scores_SBK).sum(axis=1),
            reward_S=(j_SK * preferences_SK).sum(axis=1),
            kl_S=results.compute_mean(results.kl_SB),
            length_S=results.lengths_SB.mean(axis=1),
            truncation_rate_S=results.is_truncated_SB.mean(axis=1),
            clip_fraction_S=update_metrics.clip_fraction_S.cpu().numpy(),
            explained_variance_S=advantages.explained_variance_S.cpu().numpy(),
            policy_loss_S=update_metrics.policy_loss_S.cpu().numpy(),
            value_loss_S=update_metrics.value_loss_S.cpu().numpy() if actor_critic.critic else None,
            reward_metrics=self.reward_manager.get_logged_metrics(),
            bound_statuses=bound_statuses,
        )
        return StepResult(results, average_groups(j_SBK, prompt_indices), metrics)

    def to_device(self, values: NDArray) -> Tensor:
        return self.policy.device_config.to_device(values.astype(np.float32))

    def _find_invocation(self, saved_invocation: list[int]) -> list[int]:
        if self.config.lora.scope != "response":
            return []
        prompts = self.train_prompts.checked_prompts + self.heldout_prompts
        invocation = self.prompt_encoder.find_invocation_tokens(prompts)
        # A run that started by checking other rows may have found a shorter common suffix.
        is_suffix = invocation[-len(saved_invocation) :] == saved_invocation
        return saved_invocation if is_suffix else invocation

    def _draw_prompts(self, start: int, count: int) -> list[tuple[int, Prompt]]:
        indices = get_prompt_indices(self.config.seed, len(self.train_prompts), start, count)
        return self.train_prompts.draw_prompts(indices, self.policy.require_invocation)

    def _shard_batch(self) -> tuple[list[int], list[slice]]:
        """Return this process's completion indices, and each minibatch as a slice of them.

        A prompt's completions are consecutive, and stay on one process.
        """
        ppo = self.config.ppo
        offsets = self.distributed.get_local_indices(ppo.minibatch_size)
        starts = range(0, ppo.batch_size, ppo.minibatch_size)
        indices_BG = np.arange(ppo.batch_size * ppo.num_generations).reshape(ppo.batch_size, -1)
        prompt_indices = [start + offset for start in starts for offset in offsets]
        indices = indices_BG[prompt_indices].ravel().tolist()
        size = len(offsets) * ppo.num_generations
        return indices, [slice(start, start + size) for start in range(0, len(indices), size)]

    def _collect_rollout(
        self,
        step: int,
        prompts: Sequence[Prompt],
        local_indices: list[int],
        preferences_SK: Tensor,
        timer: PhaseTimer,
    ) -> Rollout:
        group_size = self.config.ppo.num_generations
        completion_count = len(prompts) * group_size
        seeds_B = make_noise_seeds(self.config.seed, RandomStream.ROLLOUT, completion_count, step)
        local_prompts = [prompts[index // group_size] for index in local_indices[::group_size]]
        with torch.no_grad():
            adapters = self.actor_critic.build_adapters(preferences_SK)
        return self.collector.collect_rollouts(
            adapters,
            local_prompts,
            seeds_B[local_indices],
            timer,
            hidden_states="offload" if self.actor_critic.critic else "discard",
        )
