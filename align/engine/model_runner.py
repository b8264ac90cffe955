"""The prefill and decode passes of continuous batching, which each model back end implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from align.engine.kv_cache import KVCacheManager, PartialPrefix
from align.engine.request import GenerationRequest, PrefillChunk, SequenceState
from align.engine.request_sampler import sample_request_tokens
from align.engine.sampler import iterate_noise_blocks
from align.engine.stop_rule import StopRule
from align.lora.per_request import AdapterProvider
from align.models.policy import Policy


class ModelRunner(ABC):
    def __init__(
        self, policy: Policy, adapter_provider: AdapterProvider, kv_cache_manager: KVCacheManager
    ) -> None:
        self.policy = policy
        self.stop_rule = StopRule(policy)
        self.device_config = policy.device_config
        self.adapter_provider = adapter_provider
        adapter_provider.load_shared_factors(policy.head_VW)
        self.kv_cache_manager = kv_cache_manager
        self.reset_cuda_graphs()

    def reset_cuda_graphs(self) -> None:  # noqa: B027
        """A captured graph holds the KV cache's address, so call this after a reallocation."""

    @abstractmethod
    def run_prefill(self, requests: Sequence[GenerationRequest]) -> None:
        """Give each request a row of the cache, with its prompt. Equal prefixes run once."""

    def run_prefill_chunk(self, chunk: PrefillChunk) -> None:
        """Add the chunk to the manager's `partial_prefix`, for a later `run_prefill`."""
        manager = self.kv_cache_manager
        partial = manager.partial_prefix or PartialPrefix(manager.get_prefix_key(chunk.request))
        self._extend_prefix(partial, chunk)
        partial.length = chunk.positions.stop
        manager.partial_prefix = partial

    @abstractmethod
    def _extend_prefix(self, partial: PartialPrefix, chunk: PrefillChunk) -> None:
        """Run the chunk behind `partial`, and update its `states` and `byte_count`."""

    @abstractmethod
    def _compute_next_logits(self, sequences: Sequence[SequenceState]) -> Tensor:
        """Run each sequence's `input_ids_Q`, and return `logits_NV` in float32."""

    def run_decode(self) -> None:
        """Sample the next token of every running sequence, and append it to the request."""
        sequences = self.kv_cache_manager.sequences
        logits_NV = self._compute_next_logits(sequences)
        token_ids, logprobs = sample_request_tokens(logits_NV, sequences, self.device_config)
        for row, token_logprobs in logprobs.items():
            sequences[row].request.output_logprobs.append(token_logprobs)
        for sequence, token_id in zip(sequences, token_ids, strict=True):
            sequence.num_computed_tokens += len(sequence.input_ids_Q)
            sequence.input_ids_Q = np.array([token_id])
            sequence.request.append_token(token_id, self.stop_rule)

    def _compute_core(self, request: GenerationRequest) -> Tensor:
        return self.adapter_provider.compute_core(request.preference_K).to(self.policy.head_VW)

    def _create_sequence(self, request: GenerationRequest) -> SequenceState:
        """The prompt's suffix (the invocation, or else its last token) is the first input."""
        core = self._compute_core(request)
        (prefix_ids,), (suffix_ids,) = self.policy.split_prompts([request.prompt_token_ids])
        max_new_tokens = request.sampling_params.max_new_tokens
        blocks = iterate_noise_blocks(self.policy, [request.seed], 1, max_new_tokens)
        noise_T2C = torch.cat([noise_11T2C[0, 0] for noise_11T2C in blocks])
        return SequenceState(request, core, len(prefix_ids), suffix_ids, noise_T2C)
