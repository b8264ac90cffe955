"""A hook raises torch's error for a pass above a token limit, as a GPU's allocator would."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from align.errors import UserError
from align.models.out_of_memory import Phase, retry_on_out_of_memory
from align.rollout.scalarization import ObjectiveBounds
from tests.fake_cuda_graph import FakeCUDAGraph
from tests.utils import make_policy, make_trainer


def train_one_step(path, max_tokens):
    trainer = make_trainer(path)
    normalizer, _ = trainer.calibrate_rewards()
    failures = []

    def limit_tokens(_, inputs):
        if inputs[0].shape[:2].numel() > max_tokens:
            failures.append(torch.is_grad_enabled())
            raise torch.OutOfMemoryError

    *_, last_linear = trainer.policy.model.linears.values()
    last_linear.register_forward_pre_hook(limit_tokens)
    preferences = np.array([[0.5, 0.5]])
    bounds = ObjectiveBounds.from_points(np.zeros((1, 2)), normalizer, trainer.config)
    prompts = trainer.get_prompt_batch(0, trainer.config.ppo.batch_size)
    trainer.train_step(0, prompts, preferences, normalizer, bounds)
    return trainer.actor_critic.get_checkpoint_tensors(), failures


def test_a_step_that_runs_out_of_memory_is_retried_with_the_same_result(config_file):
    path = config_file(ppo={"epochs": 2, "learning_rate": 1e-4})
    expected, _ = train_one_step(path, max_tokens=10**6)
    actual, failures = train_one_step(path, max_tokens=70)

    assert set(failures) == {False, True}
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def test_a_retry_releases_the_graphs_of_the_other_phase(tiny_model):
    policy = make_policy(tiny_model, graph_capturer=FakeCUDAGraph)
    run_update = policy.device_config.wrap_cuda_graph(torch.neg)
    for _ in range(2):
        run_update(torch.ones(1))

    def run_rollout():
        if run_update.graphs:
            raise torch.OutOfMemoryError

    retry_on_out_of_memory(policy, Phase.ROLLOUT, run_rollout)()

    assert policy.device_config.forward_tokens == 1024
    assert [run_update(torch.ones(1)).item() for _ in range(2)] == [-1, -1]
    assert not run_update.graphs


def test_scoring_batches_keep_the_prompts_cache_within_the_budget(config_file):
    trainer = make_trainer(config_file(ppo={"num_generations": 4}))
    _, expected = trainer.calibrate_rewards()
    policy = trainer.policy
    prompts = trainer.get_prompt_batch(0, trainer.config.ppo.calibration_size)
    token_ids = [prompt.token_ids_T for prompt in prompts]
    budget = 5 * max(map(len, token_ids)) * policy.prefill({}, token_ids).count_token_bytes()
    policy.device_config = replace(policy.device_config, cache_bytes=budget)
    trainer.reward_manager.first_batches = ()
    _, actual = trainer.calibrate_rewards()

    assert max(map(len, trainer.reward_manager.first_batches)) == 5
    assert (actual.completions_SB == expected.completions_SB).all()


def test_a_step_that_never_fits_names_the_fix(config_file):
    with pytest.raises(UserError, match=r"out of memory in the rollout.*align check"):
        train_one_step(config_file(), max_tokens=0)
