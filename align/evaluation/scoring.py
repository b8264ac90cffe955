"""Held-out scoring. All points share prompts and sampling noise, so differences are paired."""

import logging
from collections.abc import Sequence

import torch

from align.config.schema import Config
from align.data.prompts import Prompt
from align.lora.weights import Adapters, LoRAWeights, slice_adapters, stack_adapters
from align.models.policy import Policy
from align.rollout.collector import RolloutCollector
from align.rollout.results import RolloutResults
from align.utils.distributed import DistributedContext
from align.utils.seeding import RandomStream, make_noise_seeds
from reward_models.manager import RewardManager

logger = logging.getLogger(__name__)


def score_points(
    policy: Policy,
    adapters: Adapters,
    prompts: Sequence[Prompt],
    reward_manager: RewardManager,
    config: Config,
    distributed: DistributedContext,
    with_reference: bool = True,
) -> RolloutResults:
    """Return each adapter's results, preceded by the reference policy's if `with_reference`."""
    if with_reference:  # as a zero adapter, it shares each prompt's prefill with the others
        zero_adapter = {
            name: LoRAWeights(lora_a_1RI, torch.zeros_like(lora_b_1OR))
            for name, (lora_a_1RI, lora_b_1OR) in slice_adapters(adapters, slice(1)).items()
        }
        adapters = stack_adapters([zero_adapter, adapters])
    seeds_B = make_noise_seeds(config.seed, RandomStream.HELD_OUT, len(prompts))
    batch_size = config.ppo.batch_size * config.ppo.num_generations  # a step's completions
    arguments = (adapters, prompts, seeds_B, distributed, batch_size)
    collector = RolloutCollector(policy, reward_manager, config.evaluation_sampling_params)
    results = collector.evaluate_prompts(*arguments)
    for notice in reward_manager.pop_length_notices():
        logger.info(notice)
    if config.evaluation_sampling_params != config.training_sampling_params:
        # The log-ratio estimates the KL only on samples from the training distribution.
        collector = RolloutCollector(policy, None, config.training_sampling_params)
        results = results._replace(kl_SB=collector.evaluate_prompts(*arguments).kl_SB)
    if with_reference:
        results.kl_SB[0] = 0  # remove the rounding error
    return results
