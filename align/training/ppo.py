"""PPO on one rollout: every slot is updated for its own preference."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from align.models.logprobs import make_micro_batches
from align.models.out_of_memory import Phase, retry_on_out_of_memory
from align.models.packing import split_by_token_budget
from align.rollout.collector import Rollout, make_completion_mask
from align.training.actor_critic import ActorCritic, PolicyMicroBatch
from align.training.advantages import (
    AdvantageBatch,
    compute_token_rewards,
    estimate_gae_advantages,
    estimate_rloo_advantages,
)
from align.training.constraints import Lagrangian
from align.training.losses import compute_value_loss
from align.utils.distributed import DistributedContext
from reward_models.normalizer import RewardNormalizer

MAX_CRITIC_INPUT_SIZE = 2**26  # values in one pass, which makes float32 copies of them


class UpdateMetrics(NamedTuple):
    """Means over a step's optimizer steps."""

    policy_loss_S: Tensor
    clip_fraction_S: Tensor
    value_loss_S: Tensor  # 0 without a critic


@torch.no_grad()
def compute_advantages(
    actor_critic: ActorCritic,
    rollout: Rollout,
    reward_normalizer: RewardNormalizer,
    preferences_SK: Tensor,
    lagrangian: Lagrangian,
    distributed: DistributedContext,
) -> AdvantageBatch:
    """Without constraints, a linear scalarization's `lagrangian.weights_SK` are the preferences."""
    config = actor_critic.config
    results = rollout.results
    to_device = actor_critic.policy.device_config.to_device
    weights_SK, kl_coefs_S, penalties_SB = (to_device(x.astype(np.float32)) for x in lagrangian)
    scored_lengths_SB = results.lengths_SB * results.scored_SB
    mask_SBT = to_device(make_completion_mask(scored_lengths_SB, rollout.tokens_SBT.shape[2]))
    rewards_SBTC = compute_token_rewards(
        to_device(reward_normalizer.standardize_scores(results.scores_SBK).astype(np.float32)),
        penalties_SB,
        kl_coefs_S[:, None, None] * rollout.log_ratios_SBT,
        mask_SBT,
    )
    all_reduce_sum = distributed.all_reduce_sum
    if actor_critic.critic is None:
        return estimate_rloo_advantages(
            rewards_SBTC, mask_SBT, weights_SK, config.num_generations, all_reduce_sum
        )
    chunks = _iterate_values(actor_critic, rollout, preferences_SK, slice(0, mask_SBT.shape[1]))
    values_SBTC = torch.cat([values_SBTC for _, values_SBTC in chunks], dim=1)
    return estimate_gae_advantages(
        rewards_SBTC, values_SBTC, mask_SBT, weights_SK, config.gae_lambda, all_reduce_sum
    )


def run_ppo_epochs(
    actor_critic: ActorCritic,
    rollout: Rollout,
    advantages: AdvantageBatch,
    preferences_SK: Tensor,
    minibatches: Sequence[slice],
    distributed: DistributedContext,
) -> UpdateMetrics:
    """Take one optimizer step for each epoch and minibatch, a slice of whole groups on axis B."""
    epochs = actor_critic.config.epochs
    loss_weights_SBT = advantages.mask_SBT.float()
    for minibatch in minibatches:
        token_counts_S = distributed.all_reduce_sum(loss_weights_SBT[:, minibatch].sum(dim=(1, 2)))
        loss_weights_SBT[:, minibatch] /= token_counts_S.clamp(min=1)[:, None, None]
    inputs = actor_critic, rollout, advantages, preferences_SK, loss_weights_SBT
    # Only a minibatch of one pass is kept for later epochs: each holds masks and cached prompts.
    single_passes: dict[int, list[PolicyMicroBatch]] = {}

    def compute_gradients(index: int) -> Tensor:
        """Return the minibatch's values of UpdateMetrics' fields."""
        actor_critic.optimizer.zero_grad(set_to_none=False)
        metrics_3S = loss_weights_SBT.new_zeros(3, len(loss_weights_SBT))
        kept = single_passes.pop(index, None)  # so that a retry uses the new budget
        micro_batches = kept or _iterate_micro_batches(*inputs, minibatches[index])
        for pass_index, micro_batch in enumerate(micro_batches):
            slots = slice(*micro_batch.slot_range)
            metrics_3S[:2, slots] += actor_critic.accumulate_policy_gradient(micro_batch)
            kept = None if pass_index else [micro_batch]
        metrics_3S[2] = _accumulate_critic_gradient(*inputs, minibatches[index])
        single_passes[index] = kept or []
        return metrics_3S

    run_minibatch = retry_on_out_of_memory(actor_critic.policy, Phase.UPDATE, compute_gradients)
    sums_3S = loss_weights_SBT.new_zeros(3, len(loss_weights_SBT))
    for _ in range(epochs):
        for index in range(len(minibatches)):
            sums_3S += run_minibatch(index)
            actor_critic.apply_gradients(distributed)
    return UpdateMetrics(*distributed.all_reduce_sum(sums_3S) / (epochs * len(minibatches)))


def _iterate_micro_batches(
    actor_critic: ActorCritic,
    rollout: Rollout,
    advantages: AdvantageBatch,
    preferences_SK: Tensor,
    loss_weights_SBT: Tensor,
    minibatch: slice,
) -> Iterator[PolicyMicroBatch]:
    policy = actor_critic.policy
    group_size = rollout.tokens_SBT.shape[1] // len(rollout.prompt_token_ids)
    prompts = slice(minibatch.start // group_size, minibatch.stop // group_size)
    context = (
        rollout.reference_kv_cache.select_prompts(prompts)
        if policy.invocation
        else rollout.prompt_token_ids[prompts]
    )
    tokens_SBT = rollout.tokens_SBT[:, minibatch]
    lengths_SB = rollout.results.lengths_SB[:, minibatch]
    per_token_tensors = rollout.logprobs_SBT, advantages.advantages_SBT, loss_weights_SBT
    for slots, rows, model_input in make_micro_batches(policy, context, tokens_SBT, lengths_SB):
        yield PolicyMicroBatch(
            (slots.start, slots.stop),
            preferences_SK,
            model_input,
            *(tensor[:, minibatch][slots, rows] for tensor in per_token_tensors),
        )


def _iterate_values(
    actor_critic: ActorCritic, rollout: Rollout, preferences_SK: Tensor, rows: slice
) -> Iterator[tuple[slice, Tensor]]:
    """Yield chunks of `rows`, each with the critic's `values_SBTC`."""
    assert actor_critic.critic
    slot_count, _, length, width = rollout.hidden_SBTW.shape
    costs = [slot_count * length * width] * (rows.stop - rows.start)
    for part in split_by_token_budget(costs, MAX_CRITIC_INPUT_SIZE):
        chunk = slice(rows.start + part.start, rows.start + part.stop)
        hidden_SBTW = rollout.hidden_SBTW[:, chunk].to(preferences_SK.device)
        yield chunk, actor_critic.critic(hidden_SBTW, preferences_SK)


def _accumulate_critic_gradient(
    actor_critic: ActorCritic,
    rollout: Rollout,
    advantages: AdvantageBatch,
    preferences_SK: Tensor,
    loss_weights_SBT: Tensor,
    minibatch: slice,
) -> Tensor | float:
    """Return each slot's value loss."""
    losses_S: Tensor | float = 0.0
    if advantages.critic_targets is None:
        return losses_S
    for rows, values_SBTC in _iterate_values(actor_critic, rollout, preferences_SK, minibatch):
        old_values_SBTC, returns_SBTC = (tensor[:, rows] for tensor in advantages.critic_targets)
        losses_SBTC = compute_value_loss(
            values_SBTC, old_values_SBTC, returns_SBTC, actor_critic.config.value_clip
        )
        chunk_losses_S = (losses_SBTC.sum(dim=3) * loss_weights_SBT[:, rows]).sum(dim=(1, 2))
        chunk_losses_S.sum().backward()
        losses_S += chunk_losses_S.detach()
    return losses_S
