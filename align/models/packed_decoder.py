"""Decoding on the packed back end. Tensors are updated in place, so a step can be a CUDA graph."""

from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from align.lora.weights import Adapters
from align.models.attention import AttentionMetadata, BiasBuilder, SharedPrefix
from align.models.policy import Decoder, DecodeShape, ModelInput, Policy, PromptKVCache

MAX_CACHE_OVERSIZE = 1.5  # a captured graph is reused if its cache is at most this much too wide


class PackedDecoder(Decoder):
    """A cache row holds a prompt and one or more of its sequences, in order of slot and then group.

    After the longest prefix, token t of a row's sequence s is in column t · sequences_per_row + s.
    `sequences_SB` numbers the sequences over all rows. A finished one may have the next number.
    """

    def __init__(
        self,
        policy: Policy,
        bias_builder: BiasBuilder,
        adapters: Adapters,
        prefix: PromptKVCache,
        shape: DecodeShape,
    ) -> None:
        self.policy = policy
        self.bias_builder = bias_builder
        self.adapters = adapters
        self.cache = self.allocated_cache = prefix.cache
        self.prefix_width = int(prefix.lengths_B.max())
        to_device, device = policy.device_config.to_device, policy.device_config.device
        slot_count, group_size, _ = shape
        prompt_count = len(prefix.lengths_B)
        sequences_BSG = np.arange(prompt_count * slot_count * group_size).reshape(-1, *shape[:2])
        self.sequences_SB = to_device(sequences_BSG.swapaxes(0, 1).reshape(slot_count, -1))
        self.prefix_lengths_B = to_device(prefix.lengths_B.repeat(group_size))
        self.suffix_ids_BL = to_device(prefix.suffix_ids_BL.astype(np.int64).repeat(group_size, 0))
        self.computed_count = torch.zeros(1, dtype=torch.long, device=device)  # after the prefix
        _, self.row_count, _, self.column_count, _ = self.cache[0].shape
        self.sequences_per_row = sequences_BSG.size // self.row_count
        self.row_lengths_N = to_device(prefix.lengths_B.repeat(self.row_count // prompt_count))

    def resize_cache(self, is_active_SB: NDArray, token_count: int) -> None:
        get_padded_length = self.policy.device_config.get_padded_length
        sequences_SB = self.sequences_SB.cpu().numpy()
        active_rows = np.unique(sequences_SB[is_active_SB] // self.sequences_per_row)
        if (row_count := get_padded_length(len(active_rows))) < self.row_count:
            self._compact_rows(sequences_SB, is_active_SB, active_rows, row_count)
        column_count = get_padded_length(self.prefix_width + token_count * self.sequences_per_row)
        self.cache = [
            layer[:, : self.row_count, :, :column_count] for layer in self.allocated_cache
        ]
        self.column_count = self.cache[0].shape[3]

    def _compact_rows(
        self, sequences_SB: NDArray, is_active_SB: NDArray, active_rows: NDArray, row_count: int
    ) -> None:
        """Move the active rows from `row_count` on into finished rows before it, in place."""
        to_device, stride = self.policy.device_config.to_device, self.sequences_per_row
        sources = active_rows[active_rows >= row_count]
        targets = np.setdiff1d(np.arange(row_count), active_rows)[: len(sources)]
        source_index, target_index = to_device(sources), to_device(targets)
        for layer in self.cache:
            layer[:, target_index] = layer[:, source_index]
        self.row_lengths_N[target_index] = self.row_lengths_N[source_index]
        self.row_lengths_N = self.row_lengths_N[:row_count]
        shifts_N = np.zeros(self.row_count + 1, int)
        shifts_N[sources] = (targets - sources) * stride
        moved_SB = sequences_SB + shifts_N[sequences_SB // stride]
        self.sequences_SB = to_device(np.where(is_active_SB, moved_SB, row_count * stride))
        self.row_count = row_count

    def own_inputs(self) -> None:
        self.adapters = tree_map(torch.clone, self.adapters)

    def load_batch(self, other: Self) -> bool:
        targets, sources = self._list_tensors(), other._list_tensors()
        if not (
            list(self.adapters) == list(other.adapters)
            and [tensor.shape for tensor in targets] == [tensor.shape for tensor in sources]
            and other.column_count <= self.column_count <= MAX_CACHE_OVERSIZE * other.column_count
        ):
            return False
        targets += [layer[:, :, :, : other.column_count] for layer in self.cache]
        for target, source in zip(targets, [*sources, *other.cache], strict=True):
            target.copy_(source)
        return True

    def _list_tensors(self) -> list[Tensor]:
        inputs = self.prefix_lengths_B, self.row_lengths_N, self.suffix_ids_BL, self.sequences_SB
        return tree_leaves((self.adapters, inputs, self.computed_count))

    def run_step(self, active_SA: Tensor, tokens_SAL: Tensor) -> Tensor:
        length = tokens_SAL.shape[2]
        offsets_L = torch.arange(length, device=tokens_SAL.device)
        starts_SA1 = self.prefix_lengths_B[active_SA][..., None] + self.computed_count
        metadata = self._make_attention_metadata(active_SA, offsets_L)
        positions_ST = (starts_SA1 + offsets_L).flatten(1)
        model_input = ModelInput(tokens_SAL.flatten(1), positions_ST, metadata, self.cache)
        hidden_STW = self.policy.compute_hidden_states(self.adapters, model_input)
        self.computed_count.add_(length)
        return hidden_STW[:, length - 1 :: length]

    def _make_attention_metadata(self, active_SA: Tensor, offsets_L: Tensor) -> AttentionMetadata:
        device, stride = active_SA.device, self.sequences_per_row
        start = self.prefix_lengths_B.max()
        sequences_N1 = torch.arange(stride, device=device)[:, None]
        columns_1Q = (start + (self.computed_count + offsets_L) * stride + sequences_N1).view(1, -1)
        offsets_M = torch.arange(self.column_count, device=device) - start
        sequence_index_M = torch.where(offsets_M < 0, -1, offsets_M % stride)
        biases = self.bias_builder.make_causal_biases(
            columns_1Q, self.column_count, SharedPrefix(self.row_lengths_N, sequence_index_M)
        )
        sequences_SA1 = self.sequences_SB.gather(1, active_SA)[..., None]
        scatter_index_ST = (sequences_SA1 * len(offsets_L) + offsets_L).flatten(1)
        # The query of a finished sequence stays 0. Its output is not read.
        query_count = self.row_count * columns_1Q.shape[1]
        gather_index = scatter_index_ST.new_zeros(query_count + len(offsets_L))
        token_index = torch.arange(scatter_index_ST.numel(), device=device)
        gather_index[scatter_index_ST.flatten()] = token_index
        gather_index_NQ = gather_index[:query_count].view(self.row_count, -1)
        scatter_index_ST = scatter_index_ST.clamp(max=query_count - 1)
        return AttentionMetadata(gather_index_NQ, scatter_index_ST, biases, columns_1Q)
