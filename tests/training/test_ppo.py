import numpy as np
import pytest
import torch

from align.rollout.scalarization import ObjectiveBounds
from align.training.advantages import (
    compute_gae,
    compute_token_rewards,
    estimate_rloo_advantages,
    whiten_advantages,
)
from align.training.constraints import apply_constraints
from align.training.losses import compute_policy_loss, compute_value_loss
from align.training.ppo import compute_advantages, run_ppo_epochs
from align.utils.timer import PhaseTimer
from reward_models.normalizer import RewardNormalizer
from tests.exact_model import EOS
from tests.utils import make_trainer

IDENTITY_NORMALIZER = RewardNormalizer(np.zeros(2), np.ones(2), np.ones(2))


def collect_rollout(trainer, preferences, prompt_count=16):
    trainer.actor_critic.replicate_slots(len(preferences))
    with torch.no_grad():
        adapters = trainer.actor_critic.build_adapters(preferences)
    prompts = trainer.get_prompt_batch(0, prompt_count)
    timer = PhaseTimer(trainer.distributed.device)
    return trainer.collector.collect_rollouts(adapters, prompts, np.arange(prompt_count), timer)


def compute_linear_advantages(trainer, rollout, preferences):
    lagrangian, _ = apply_constraints(
        trainer.config, rollout.results, [], preferences.numpy(), {}, IDENTITY_NORMALIZER, 1
    )
    return compute_advantages(
        trainer.actor_critic,
        rollout,
        IDENTITY_NORMALIZER,
        preferences,
        lagrangian,
        trainer.distributed,
    )


def run_update(trainer, rollout, preferences):
    advantages = compute_linear_advantages(trainer, rollout, preferences)
    minibatches = [slice(0, 8), slice(8, 16)]
    run_ppo_epochs(
        trainer.actor_critic, rollout, advantages, preferences, minibatches, trainer.distributed
    )
    return trainer.actor_critic.get_checkpoint_tensors()


def test_gae_matches_recursive_definition():
    torch.manual_seed(0)
    rewards = torch.randn(1, 1, 5, 1)
    values = torch.randn(1, 1, 5, 1)
    gae_lambda = 0.9
    expected = []
    advantage = 0.0
    next_value = 0.0
    for reward, value in zip(rewards.flatten().flip(0), values.flatten().flip(0), strict=True):
        advantage = reward + next_value - value + gae_lambda * advantage
        next_value = value
        expected.insert(0, advantage)

    actual = compute_gae(rewards, values, torch.ones(1, 1, 5, dtype=torch.bool), gae_lambda)
    assert actual.flatten() == pytest.approx(torch.stack(expected), abs=1e-6)


@pytest.mark.parametrize("padded_length", [3, 7])
def test_returns_ignore_padding(padded_length):
    mask = (torch.arange(padded_length) < 3)[None, None]
    rewards = compute_token_rewards(
        torch.tensor([[[2.0, -1.0]]]), torch.tensor([[1.0]]), torch.full(mask.shape, 0.1), mask
    )
    values = torch.randn(1, 1, padded_length, 3)
    returns = compute_gae(rewards, values, mask, gae_lambda=1.0) + values

    expected = torch.tensor([[2, -1, -1.3], [2, -1, -1.2], [2, -1, -1.1]])
    torch.testing.assert_close(returns[0, 0, :3], expected)


def test_rloo_baseline_is_mean_of_other_scored_completions():
    """In the second group only one completion has a score, so it has no baseline."""
    scores = torch.tensor([[[1.0], [3.0], [np.nan], [8.0], [5.0], *[[np.nan]] * 3]])
    lengths = torch.tensor([[2, 1, 0, 1, 2, 0, 0, 0]])
    mask = torch.arange(2) < lengths[..., None]
    rewards = compute_token_rewards(scores, torch.zeros(1, 8), torch.full(mask.shape, 0.5), mask)
    actual = estimate_rloo_advantages(rewards, mask, torch.ones(1, 1), 4, lambda x: x)

    # The returns are 0, 2.5 and 7.5.
    expected = torch.tensor([-5, -5, -1.25, 6.25])
    assert actual.mask_SBT.sum(dim=2).tolist() == [[2, 1, 0, 1, 0, 0, 0, 0]]
    torch.testing.assert_close(
        actual.advantages_SBT[actual.mask_SBT], expected / expected.square().mean().sqrt()
    )
    assert not actual.advantages_SBT[~actual.mask_SBT].any()


@pytest.mark.parametrize("advantage", ["gae", "rloo"])
def test_step_scores_each_prompts_group_and_only_gae_has_a_critic(config_file, advantage):
    ppo = {"num_generations": 3, "advantage": advantage, "batch_size": 8, "minibatch_size": 4}
    trainer = make_trainer(config_file(ppo=ppo))
    prompts = trainer.get_prompt_batch(0, 8)
    bounds = ObjectiveBounds(np.ones(2), -np.ones(2))
    results, j_SBK, metrics = trainer.train_step(
        0, prompts, np.array([[0.5, 0.5]]), IDENTITY_NORMALIZER, bounds
    )
    keys = trainer.actor_critic.get_checkpoint_tensors()

    scored_sources = [item.source for item in trainer.reward_manager.first_batches[0]]
    assert scored_sources == [prompt.source for prompt in prompts for _ in range(3)]
    assert any(len(set(group)) == 3 for group in results.completions_SB.reshape(8, 3))
    assert j_SBK[0] == pytest.approx(results.scores_SBK.reshape(8, 3, 2).mean(axis=1), abs=1e-4)
    assert any(key.startswith("critic.") for key in keys) == (advantage == "gae")
    assert ("value_loss" in metrics.to_dict()) == (advantage == "gae")


def test_whitening_is_per_slot_and_ignores_padding():
    advantages = torch.tensor([[[1.0, 3.0, 99.0]], [[-1000.0, 1000.0, 5.0]]])
    mask = torch.tensor([True, True, False]).expand(2, 1, 3)

    assert whiten_advantages(advantages, mask, lambda x: x).tolist() == [[[-1, 1, 0]], [[-1, 1, 0]]]


def test_losses_clip_only_improvements_beyond_clip_range():
    ratios = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1])
    advantages = torch.tensor([1.0, -1, 1, -1, 1])
    losses, clipped = compute_policy_loss(ratios.log(), advantages, clip=0.2)

    assert losses == pytest.approx([-1.2, 1.5, -0.5, 0.8, -1.1])
    assert clipped.tolist() == [True, False, False, True, False]
    values = compute_value_loss(
        torch.tensor([0.1, 0.9, -0.9]), torch.zeros(3), torch.ones(3), clip=0.2
    )
    assert values == pytest.approx([0.9**2 / 2, 0.8**2 / 2, 1.9**2 / 2])


def test_eos_is_trained_on_and_only_truncated_completions_are_penalized(config_file):
    """The pad token is EOS here, and every prompt contains one."""
    trainer = make_trainer(config_file(ppo={"missing_eos_penalty": 7.0, "gae_lambda": 1.0}))
    preferences = torch.tensor([[0.5, 0.5]])
    rollout = collect_rollout(trainer, preferences, prompt_count=64)
    advantages = compute_linear_advantages(trainer, rollout, preferences)
    lengths = rollout.results.lengths_SB[0]
    has_eos = rollout.tokens_SBT[0, range(64), lengths - 1] == EOS

    assert all(EOS in prompt for prompt in rollout.prompt_token_ids)
    assert 0 < has_eos.sum() < 64
    assert advantages.mask_SBT[0].sum(dim=1).tolist() == lengths.tolist()
    assert (advantages.advantages_SBT[0, range(64), lengths - 1] != 0).all()
    returns_SBTC = advantages.critic_targets.returns_SBTC
    assert returns_SBTC[0, :, 0, -1] == pytest.approx(-7.0 * ~has_eos, abs=1e-4)
    assert returns_SBTC[0, :, 0, :2].numpy() == pytest.approx(
        rollout.results.scores_SBK[0], abs=1e-6
    )
    assert len(np.unique(rollout.results.scores_SBK[0], axis=0)) > 1


@pytest.mark.parametrize("scope", ["all", "response"])
def test_slot_update_is_independent_of_other_slots_score_scale(config_file, scope):
    path = config_file(lora={"scope": scope}, ppo={"epochs": 2, "max_grad_norm": 0.01})
    two_slot_trainer = make_trainer(path)
    one_slot_trainer = make_trainer(path)
    preferences = torch.tensor([[0.7, 0.3], [0.2, 0.8]])
    two_slot_rollout = collect_rollout(two_slot_trainer, preferences)
    one_slot_rollout = collect_rollout(one_slot_trainer, preferences[:1])
    two_slot_rollout.results.scores_SBK[1] *= 1000
    assert (
        two_slot_rollout.results.completions_SB[0] == one_slot_rollout.results.completions_SB[0]
    ).all()

    actual = run_update(two_slot_trainer, two_slot_rollout, preferences)
    expected = run_update(one_slot_trainer, one_slot_rollout, preferences[:1])
    assert expected["route.ups_SP"].abs().max() > 1e-3
    for name, tensor in expected.items():
        torch.testing.assert_close(
            actual[name][:1] if tensor.ndim else actual[name], tensor, atol=2e-5, rtol=1e-3
        )


def test_zero_weight_objective_does_not_affect_policy(config_file):
    preferences = torch.tensor([[1.0, 0.0]])
    updated_weights = []
    for factor in (1, -50):
        trainer = make_trainer(config_file())
        rollout = collect_rollout(trainer, preferences)
        rollout.results.scores_SBK[..., 1] *= factor
        updated_weights.append(run_update(trainer, rollout, preferences)["route.ups_SP"])

    assert torch.equal(*updated_weights)


@pytest.mark.parametrize("scope", ["all", "response"])
def test_micro_batch_size_changes_only_rounding(config_file, scope):
    preferences = torch.tensor([[0.7, 0.3], [0.2, 0.8], [0.0, 1.0]])
    moments = []
    for tokens in (7, 40, 10_000):
        path = config_file(lora={"scope": scope}, runtime={"micro_batch_tokens": tokens})
        trainer = make_trainer(path)
        moments.append(
            run_update(trainer, collect_rollout(trainer, preferences), preferences)[
                "route.ups_SP/exp_avg"
            ]
        )

    for moment in moments[:2]:
        torch.testing.assert_close(moment, moments[2], atol=1e-5, rtol=1e-3)


def test_interpolate_slots_mixes_adapter_critic_and_optimizer_state(config_file):
    trainer = make_trainer(config_file())
    preferences = torch.eye(2)[[0, 1, 1]]
    before = run_update(trainer, collect_rollout(trainer, preferences), preferences)
    before = {name: tensor.clone() for name, tensor in before.items()}
    trainer.actor_critic.interpolate_slots(np.array([[0, 1, 0], [0.25, 0, 0.75], [1, 0, 0]]))
    after = trainer.actor_critic.get_checkpoint_tensors()

    assert {"route.ups_SP/exp_avg_sq", "critic.last_SHC/exp_avg"} <= after.keys() == before.keys()
    for name, old in before.items():
        expected = torch.stack([old[1], (old[0] + 3 * old[2]) / 4, old[0]]) if old.ndim else old
        torch.testing.assert_close(after[name], expected, rtol=1e-5, atol=1e-6 * old.abs().max())
