"""Generates and scores completions, for calibration, training and held-out evaluation."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from align.config.schema import SamplingParams
from align.data.prompts import Prompt
from align.engine.generator import BatchGenerator, HiddenStateMode
from align.engine.stop_rule import Completion
from align.errors import UserError
from align.lora.weights import Adapters
from align.models.logprobs import compute_reference_logprobs
from align.models.out_of_memory import Phase, retry_on_out_of_memory
from align.models.policy import Policy, PromptKVCache
from align.rollout.results import RolloutResults
from align.utils.distributed import DistributedContext
from align.utils.timer import PhaseTimer
from reward_models.interface import RewardInput
from reward_models.manager import RewardManager

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 20


class Rollout(NamedTuple):
    prompt_token_ids: list[NDArray]
    reference_kv_cache: PromptKVCache
    tokens_SBT: NDArray
    logprobs_SBT: Tensor
    log_ratios_SBT: Tensor  # log π − log π_ref; 0 on padding
    hidden_SBTW: Tensor
    results: RolloutResults


class RolloutCollector:
    def __init__(
        self, policy: Policy, reward_manager: RewardManager | None, sampling_params: SamplingParams
    ) -> None:
        self.policy = policy
        self.reward_manager = reward_manager
        self.sampling_params = sampling_params
        self.generator = BatchGenerator(policy, sampling_params)
        self.stop_rule = self.generator.stop_checker.stop_rule

    def collect_rollouts(
        self,
        adapters: Adapters,
        prompts: Sequence[Prompt],
        seeds_B: NDArray,
        timer: PhaseTimer,
        paired: bool = False,
        hidden_states: HiddenStateMode = "keep",
    ) -> Rollout:
        """Generate one completion for each slot and seed, with its scores and KL.

        With G seeds per prompt, a prompt's G completions are consecutive on axis B.
        With `paired`, all slots use the same sampling noise for a seed.
        """
        group_size = len(seeds_B) // len(prompts)
        repeated_prompts = [prompt for prompt in prompts for _ in range(group_size)]
        prompt_token_ids = [prompt.token_ids_T for prompt in prompts]
        add_retries = partial(retry_on_out_of_memory, self.policy, Phase.ROLLOUT)
        with timer("prefill"):
            reference_kv_cache = add_retries(self.policy.prefill)({}, prompt_token_ids)
        with timer("sample"):
            output = add_retries(self.generator.generate)(
                adapters,
                prompt_token_ids,
                reference_kv_cache,
                seeds_B,
                paired,
                hidden_states,
            )
            tokens_SBT = output.tokens_SBT.cpu().numpy()
            lengths_SB = output.lengths_SB.cpu().numpy()
        with timer("reference"):
            completions = [
                self.stop_rule.finish_completion(tokens_SBT[i][:n].tolist(), self.sampling_params)
                for i, n in np.ndenumerate(lengths_SB)
            ]
            lengths_SB = np.reshape([len(c.token_ids) for c in completions], lengths_SB.shape)
            inputs = build_reward_inputs(repeated_prompts * len(tokens_SBT), completions)
            wait_for_scores = (
                self.reward_manager.submit_scoring(inputs) if self.reward_manager else None
            )
            log_ratios_SBT = torch.zeros_like(output.logprobs_SBT)
            if adapters:
                temperature = self.sampling_params.temperature or 1.0
                reference_logprobs_SBT = add_retries(compute_reference_logprobs)(
                    self.policy,
                    reference_kv_cache,
                    tokens_SBT,
                    lengths_SB,
                    temperature,
                )
                mask_SBT = self.policy.device_config.to_device(
                    make_completion_mask(lengths_SB, tokens_SBT.shape[2])
                )
                log_ratios_SBT = (output.logprobs_SBT - reference_logprobs_SBT) * mask_SBT
        with timer("score"):
            scores_NK = wait_for_scores() if wait_for_scores else np.zeros((len(inputs), 0))
        completions_N = np.array([item.completion for item in inputs], dtype=object)
        is_truncated_N = np.array([item.finish_reason == "length" for item in completions])
        # Under strip_leading_space, the early exit can match the space that the text excludes.
        is_finished_SB = output.is_finished_SB.cpu().numpy()
        results = RolloutResults(
            scores_SBK=scores_NK.reshape(*lengths_SB.shape, -1),
            kl_SB=log_ratios_SBT.sum(dim=2).cpu().numpy().astype(float),
            lengths_SB=lengths_SB,
            is_truncated_SB=is_truncated_N.reshape(lengths_SB.shape) & ~is_finished_SB,
            completions_SB=completions_N.reshape(lengths_SB.shape),
        )
        return Rollout(
            prompt_token_ids,
            reference_kv_cache,
            tokens_SBT,
            output.logprobs_SBT,
            log_ratios_SBT,
            output.hidden_SBTW,
            results,
        )

    def evaluate_prompts(
        self,
        adapters: Adapters,
        prompts: Sequence[Prompt],
        seeds_B: NDArray,
        distributed: DistributedContext,
        batch_size: int,
    ) -> RolloutResults:
        """Return paired results on any number of prompts, gathered from all processes."""
        local_indices = distributed.get_local_indices(len(prompts))
        batch_size = min(batch_size, self._count_cacheable_prompts(prompts))
        timer = PhaseTimer(distributed.device)
        shards = []
        last_log_time = time.monotonic()
        for start in range(0, len(local_indices), batch_size):
            indices = list(local_indices[start : start + batch_size])
            batch = [prompts[index] for index in indices]
            results = self.collect_rollouts(
                adapters, batch, seeds_B[indices], timer, paired=True, hidden_states="discard"
            ).results
            shards.append((indices, results))
            if time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
                logger.info(f"  {indices[-1] + 1} of {len(prompts)} prompts")
                last_log_time = time.monotonic()
        return RolloutResults.concatenate(distributed.all_gather_objects(shards))

    def _count_cacheable_prompts(self, prompts: Sequence[Prompt]) -> int:
        """Return how many prompts' KV cache fits the budget. A retry cannot shrink that cache."""
        longest_T = max((prompt.token_ids_T for prompt in prompts), key=len)
        prompt_bytes = len(longest_T) * self.policy.prefill({}, [longest_T]).count_token_bytes()
        return max(1, self.policy.device_config.cache_bytes // max(1, prompt_bytes))

    def validate_reasoning_length(self, results: RolloutResults) -> None:
        """Raise if most completions reach ppo.max_new_tokens before their answer begins."""
        is_unanswered_SB = results.is_truncated_SB & (results.completions_SB == "")
        if self.stop_rule.strips_reasoning() and is_unanswered_SB.mean() > 0.5:
            raise UserError(
                f"{is_unanswered_SB.sum()} of {is_unanswered_SB.size} completions reach "
                f"ppo.max_new_tokens={self.sampling_params.max_new_tokens} inside their reasoning, "
                "so the objectives would score empty text. Raise ppo.max_new_tokens, or set "
                "data.strip_reasoning=false to score the reasoning too."
            )

    def make_reward_inputs(
        self, prompts: Sequence[Prompt], completion_ids: list[list[int]]
    ) -> list[RewardInput]:
        """Return the inputs for given answers, which follow no open reasoning block."""
        completions = [
            self.stop_rule.finish_completion(ids, self.sampling_params, prompt_suffix="")
            for ids in completion_ids
        ]
        return build_reward_inputs(prompts, completions)


def build_reward_inputs(
    prompts: Sequence[Prompt], completions: Sequence[Completion]
) -> list[RewardInput]:
    return [
        RewardInput(
            prompt=prompt.text,
            source=prompt.source,
            completion=completion.text,
            completion_ids=completion.token_ids,
            columns=prompt.row,
            messages=prompt.messages,
            is_conversational=prompt.is_conversational,
        )
        for prompt, completion in zip(prompts, completions, strict=True)
    ]


def make_completion_mask(lengths_SB: NDArray, max_length: int) -> NDArray:
    """Return `mask_SBT`, which is False on padding."""
    return np.arange(max_length) < lengths_SB[..., None]
