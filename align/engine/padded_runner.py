"""Continuous batching on the padded back end, whose stock cache is merged and sliced by row."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from align.engine.kv_cache import KVCacheManager, PartialPrefix
from align.engine.model_runner import ModelRunner
from align.engine.request import GenerationRequest, PrefillChunk, SequenceState
from align.lora.weights import LoRAUpdate
from align.models.padded import PaddedPolicy
from align.models.stock_cache import StockCache


class PaddedKVCacheManager(KVCacheManager):
    """Row i of `cache` belongs to `sequences[i]`."""

    cache: StockCache | None

    def can_allocate(self, requests: Sequence[GenerationRequest]) -> bool:
        if self.cache is None:
            return True  # the scheduler's limit on prefill tokens applies
        row_count, column_count = self._get_required_shape(requests)
        token_bytes = self.cache.count_bytes() / (len(self.sequences) * self.cache.width)
        return 2 * row_count * column_count * token_bytes <= self.device_config.cache_bytes

    def add_rows(self, sequences: Sequence[SequenceState], cache: StockCache) -> None:
        self.cache = StockCache.concatenate([self.cache, cache]) if self.cache else cache
        self.sequences += sequences

    def free_finished(self) -> None:
        rows = [row for row, sequence in enumerate(self.sequences) if sequence.request.is_running]
        if len(rows) < len(self.sequences):
            self.cache = self.cache.select_rows(np.array(rows)) if self.cache and rows else None
            self.sequences = [self.sequences[row] for row in rows]

    def free_all(self) -> None:
        self.sequences = []
        self.cache = None


class PaddedModelRunner(ModelRunner):
    policy: PaddedPolicy
    kv_cache_manager: PaddedKVCacheManager

    def run_prefill(self, requests: Sequence[GenerationRequest]) -> None:
        """All rows take one token a step, so a new row also runs its suffix but the last token."""
        manager = self.kv_cache_manager
        sequences = {request: self._create_sequence(request) for request in requests}
        prefixes, uncached = manager.find_prefixes(requests)
        if uncached:
            cores = [sequences[request].core for request in uncached]
            prefix_ids, _ = self.policy.split_prompts([r.prompt_token_ids for r in uncached])
            cache = self._prefill_rows(prefix_ids, cores)
            for row, key in enumerate(map(manager.get_prefix_key, uncached)):
                prefixes[key] = prefix = cache.select_rows(np.array([row]))
                manager.prefix_cache.put(key, prefix, prefix.count_bytes())
        cache = StockCache.concatenate([prefixes[manager.get_prefix_key(r)] for r in requests])
        cache = cache.select_rows(np.arange(len(requests)))  # a copy, since it is extended in place
        new_sequences = list(sequences.values())
        if self.policy.suffix_length > 1:
            self._extend_rows(new_sequences, cache, slice(-1))
        for sequence in new_sequences:
            sequence.input_ids_Q = sequence.input_ids_Q[-1:]
        manager.add_rows(new_sequences, cache)

    def _extend_prefix(self, partial: PartialPrefix, chunk: PrefillChunk) -> None:
        cores = [self._compute_core(chunk.request)]
        if partial.states is None:
            partial.states = self._prefill_rows([chunk.token_ids], cores)
        else:
            updates = self._make_prefix_updates(cores, len(chunk.positions))
            tokens_1Q = self.device_config.to_device(chunk.token_ids[None].astype(np.int64))
            self.policy.extend_cache(updates, partial.states, tokens_1Q)
        partial.byte_count = partial.states.count_bytes()

    def _prefill_rows(self, token_ids: Sequence[NDArray], cores: list[Tensor]) -> StockCache:
        def make_updates(indices: NDArray, length: int) -> Mapping[str, LoRAUpdate]:
            return self._make_prefix_updates([cores[index] for index in indices], length)

        return self.policy.prefill_rows(token_ids, 1, make_updates)

    def _compute_next_logits(self, sequences: Sequence[SequenceState]) -> Tensor:
        assert self.kv_cache_manager.cache
        hidden_NQW = self._extend_rows(sequences, self.kv_cache_manager.cache, slice(None))
        return self.policy.head.compute_logits(hidden_NQW[:, -1]).float()

    def _extend_rows(
        self, sequences: Sequence[SequenceState], cache: StockCache, columns: slice
    ) -> Tensor:
        tokens_NQ = np.stack([sequence.input_ids_Q[columns] for sequence in sequences], dtype=int)
        updates = self._make_updates([sequence.core for sequence in sequences], tokens_NQ.shape[1])
        return self.policy.extend_cache(updates, cache, self.device_config.to_device(tokens_NQ))

    def _make_prefix_updates(self, cores: list[Tensor], length: int) -> Mapping[str, LoRAUpdate]:
        return {} if self.policy.invocation else self._make_updates(cores, length)

    def _make_updates(self, cores: list[Tensor], length: int) -> Mapping[str, LoRAUpdate]:
        stacked_cores = torch.stack(cores)
        rows_T = self.device_config.to_device(np.arange(len(cores)).repeat(length))
        rank_range = self.adapter_provider.get_rank_range(stacked_cores)
        return self.adapter_provider.make_updates(stacked_cores, rows_T, rank_range)
