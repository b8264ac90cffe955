"""Continuous batching on the packed back end.

Axes: N rows of the KV cache, Q input tokens of a row in one pass, M cache positions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from align.engine.kv_cache import PackedKVCacheManager, PartialPrefix, round_up_to_power_of_two
from align.engine.model_runner import ModelRunner
from align.engine.request import GenerationRequest, PrefillChunk, SequenceState
from align.lora.per_request import RankRange
from align.models.attention import AttentionMetadata
from align.models.packed import PackedPolicy
from align.models.packing import pack_sequences, pad_sequences
from align.models.policy import ModelInput


class RunnerInput(NamedTuple):
    """Packed tokens, and the cores of the adapters that apply to them."""

    tokens_1T: Tensor
    positions_1T: Tensor
    attention_metadata: AttentionMetadata
    cores: Tensor
    rank_range: RankRange


class PackedModelRunner(ModelRunner):
    policy: PackedPolicy
    kv_cache_manager: PackedKVCacheManager

    def reset_cuda_graphs(self) -> None:
        self._decode_graph = self.device_config.wrap_cuda_graph(self._compute_logits)

    def run_prefill(self, requests: Sequence[GenerationRequest]) -> None:
        manager = self.kv_cache_manager
        if manager.reserve_rows(requests):
            self.reset_cuda_graphs()
        sequences = {request: self._create_sequence(request) for request in requests}
        prefixes, uncached = manager.find_prefixes(requests)
        if uncached:
            self._prefill_next_rows(uncached, [sequences[request].core for request in uncached])
        for request in dict.fromkeys([*uncached, *requests]):  # in the order of the rows
            manager.add_sequence(sequences[request], prefixes)

    def _extend_prefix(self, partial: PartialPrefix, chunk: PrefillChunk) -> None:
        manager = self.kv_cache_manager
        request, positions = chunk
        if manager.reserve_rows([request]):
            self.reset_cuda_graphs()
        manager.commit_columns(positions)
        if partial.states is None:
            length = len(request.prompt_token_ids) - self.policy.suffix_length
            partial.states = [torch.empty_like(layer) for layer in manager.view_rows(0, length)]
            partial.byte_count = sum(layer.nbytes for layer in partial.states)
        model_input, _ = self._prepare_input(
            [self._compute_core(request)], [chunk.token_ids], np.array([positions.start])
        )
        cache = [layer[:, None, :, : positions.stop] for layer in partial.states]
        self._run_behind_cache(model_input, cache, use_adapters=not self.policy.invocation)

    def _compute_next_logits(self, sequences: Sequence[SequenceState]) -> Tensor:
        is_static = self.device_config.static_shapes
        row_count = round_up_to_power_of_two(len(sequences)) if is_static else len(sequences)
        # Padding repeats the first sequence, in cache rows that no sequence owns.
        padded = [*sequences, *[sequences[0]] * (row_count - len(sequences))]
        computed_N = np.array([sequence.num_computed_tokens for sequence in padded])
        input_ids = [sequence.input_ids_Q for sequence in padded]
        model_input, last_index_N = self._prepare_input(
            [sequence.core for sequence in padded], input_ids, computed_N
        )
        column_count = int(computed_N.max()) + max(map(len, input_ids))
        if is_static:
            column_count = round_up_to_power_of_two(column_count)
        return self._decode_graph(model_input, last_index_N, column_count)[: len(sequences)]

    def _prepare_input(
        self, cores: list[Tensor], input_ids: Sequence[NDArray], computed_N: NDArray | None
    ) -> tuple[RunnerInput, Tensor]:
        """Return the packed input, and the index in it of each row's last token."""
        to_device = self.device_config.to_device
        is_static = self.device_config.static_shapes
        lengths_N = np.array([len(ids) for ids in input_ids])
        tokens_NQ = pad_sequences(input_ids, max(1, int(lengths_N.max())))
        # Fewer distinct shapes need fewer CUDA graphs.
        is_padded = is_static and tokens_NQ.shape[1] <= self.policy.suffix_length
        packing = pack_sequences(
            tokens_NQ[None],
            lengths_N[None],
            computed_N,
            lambda length: tokens_NQ.size if is_padded else length,
        )
        starts_N = np.zeros_like(lengths_N) if computed_N is None else computed_N
        cache_positions_NQ = to_device(starts_N[:, None] + np.arange(tokens_NQ.shape[1]))
        tokens_1T, positions_1T, gather_index_NQ, scatter_index_1T = map(to_device, packing[:4])
        metadata = AttentionMetadata(
            gather_index_NQ, scatter_index_1T, cache_positions_NQ=cache_positions_NQ
        )
        stacked_cores = torch.stack(cores)
        rank_range = None if is_static else self.adapter_provider.get_rank_range(stacked_cores)
        model_input = RunnerInput(tokens_1T, positions_1T, metadata, stacked_cores, rank_range)
        last_index_N = packing.index_SBL[0, np.arange(len(input_ids)), lengths_N - 1]
        return model_input, to_device(last_index_N)

    def _run_model(
        self, model_input: RunnerInput, cache: list[Tensor], use_adapters: bool = True
    ) -> Tensor:
        tokens_1T, positions_1T, metadata, cores, rank_range = model_input
        rows_T = metadata.scatter_index_ST[0] // metadata.gather_index_NQ.shape[1]
        updates = (
            self.adapter_provider.make_updates(cores, rows_T, rank_range) if use_adapters else {}
        )
        packed_input = ModelInput(tokens_1T, positions_1T, metadata, cache)
        return self.policy.compute_hidden_states(updates, packed_input)[0]

    def _prefill_next_rows(
        self, requests: Sequence[GenerationRequest], cores: list[Tensor]
    ) -> None:
        manager = self.kv_cache_manager
        use_adapters = not self.policy.invocation
        prefix_ids, _ = self.policy.split_prompts([r.prompt_token_ids for r in requests])
        # None packs the prompts' common prefix once, which is exact only without adapters.
        computed_N = np.zeros(len(requests), int) if use_adapters else None
        model_input, _ = self._prepare_input(cores, prefix_ids, computed_N)
        rows = slice(len(manager.sequences), len(manager.sequences) + len(requests))
        self._run_model(model_input, manager.view_rows(rows), use_adapters)

    def _compute_logits(
        self, model_input: RunnerInput, last_index_N: Tensor, column_count: int
    ) -> Tensor:
        cache = self.kv_cache_manager.view_rows(slice(len(last_index_N)), column_count)
        hidden_NW = self._run_behind_cache(model_input, cache)[last_index_N]
        return self.policy.head.compute_logits(hidden_NW).float()

    def _run_behind_cache(
        self, model_input: RunnerInput, cache: list[Tensor], use_adapters: bool = True
    ) -> Tensor:
        """Each token attends to its row of `cache`, up to its own position."""
        metadata = model_input.attention_metadata
        assert metadata.cache_positions_NQ is not None
        biases = self.policy.bias_builder.make_causal_biases(
            metadata.cache_positions_NQ, cache[0].shape[3]
        )
        model_input = model_input._replace(attention_metadata=metadata._replace(biases=biases))
        return self._run_model(model_input, cache, use_adapters)
