"""The packed back end, for models whose only token mixing is attention.

Each slot's sequences are one row, so the linear layers do no work on padding. Our attention
function separates them again, and keeps the KV cache: `[2, N, H, M, D]` for each attention call.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from align.lora.weights import Adapters, LoRAUpdate, count_slots
from align.models.adapted import UnsupportedModelError
from align.models.attention import (
    IMPLEMENTATION_NAME,
    AttentionCall,
    AttentionMetadata,
    BiasBuilder,
    Biases,
    SharedPrefix,
)
from align.models.compilation import optimize_layers
from align.models.device import DeviceConfig
from align.models.flash_attention import make_varlen_metadata
from align.models.lm_head import select_logprobs
from align.models.packed_decoder import PackedDecoder
from align.models.packing import (
    MAX_SHORT_COMPLETION,
    PackedBatch,
    merge_group_rows,
    pack_sequences,
    pad_sequences,
    separate_slot_rows,
    split_by_token_budget,
)
from align.models.policy import DecodeShape, ModelInput, Policy, PromptKVCache

MAX_SHARED_ROW_LENGTH = 1024  # padded attention costs the square of a row's length
CAUSAL_COST = 0.75  # of attention with a mask, since a causal kernel skips blocks
HOST_OPERATIONS = ("_local_scalar_dense", "nonzero", "lift_fresh", "masked_select", "bincount")


@dataclass(frozen=True)
class PackedKVCache(PromptKVCache):
    def select_prompts(self, prompts: slice | NDArray) -> Self:
        cache = [layer[:, prompts] for layer in self.cache]
        return type(self)(cache, self.lengths_B[prompts], self.suffix_ids_BL[prompts])

    def count_token_bytes(self) -> int:
        return sum(layer[:, 0, :, 0].nbytes for layer in self.cache)


class HostReadDetector(TorchDispatchMode):
    """Finds operations that a CUDA graph cannot capture, such as a loop over the active experts."""

    reads_host = False

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.reads_host |= operation.overloadpacket.__name__ in HOST_OPERATIONS
        return operation(*args, **kwargs or {})


class PackedPolicy(Policy):
    backend_name = "packed"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.model.model.set_attn_implementation(IMPLEMENTATION_NAME)
        self.attention_calls: list[AttentionCall] = []
        self.model.run_probe(use_cache=False, attention_metadata=self.attention_calls)
        calls = self.attention_calls
        if not calls or len({call.module for call in calls}) < len(calls):
            raise UnsupportedModelError("needs each attention module to call our function once")
        self.bias_builder = BiasBuilder(
            sorted({(call.query_groups, call.window or 0) for call in calls}),
            self.device_config.dtype,
        )

    def optimize_for_device(self, device_config: DeviceConfig) -> None:
        """Fuse and compile the layers, as `device_config` says. Call it after verification."""
        if device_config.graph_capturer and self._reads_host():
            device_config = replace(device_config, graph_capturer=None, compiler=None)
        self.device_config = device_config
        self.select_logprobs = device_config.compile_function(select_logprobs)
        optimize_layers(self.model.model, device_config)

    @torch.no_grad()
    def _reads_host(self) -> bool:
        model_input, _ = self.prepare_input(np.full((1, 2, 4), 2), np.array([[4, 3]]), None)
        with HostReadDetector() as detector:
            self.compute_hidden_states({}, model_input)
        return detector.reads_host

    def compute_hidden_states(
        self, adapters: Mapping[str, LoRAUpdate], model_input: ModelInput
    ) -> Tensor:
        tokens_ST, positions_ST, metadata, cache = model_input
        if self.device_config.compiler:
            # Compiled code guards on the shape of a view's base, which a detached view lacks.
            metadata, cache = tree_map_only(Tensor, Tensor.detach, (metadata, cache))
        self._bind_cache(cache)
        try:
            # The reference policy's passes are too few to amortize compiling.
            with (
                torch.compiler.set_stance("default" if adapters else "force_eager"),
                self.limit_saved_activations(tokens_ST.numel()),
            ):
                return self.model.run_forward(
                    adapters, tokens_ST, positions_ST, use_cache=False, attention_metadata=metadata
                )[0]
        finally:
            self._bind_cache(())

    def _bind_cache(self, cache: Sequence[Tensor]) -> None:
        for index, call in enumerate(self.attention_calls):
            vars(call.module)["kv_cache"] = cache[index] if cache else None

    def allocate_kv_cache(
        self,
        row_count: int,
        column_count: int,
        make_zeros: Callable[..., Tensor] = Tensor.new_zeros,
    ) -> list[Tensor]:
        column_count = self.device_config.get_padded_length(column_count)
        # With an unused row, all rows have the strides of a slice of them, and share its graph.
        shapes = [
            (2, row_count + 1, call.key_heads, column_count, call.head_width)
            for call in self.attention_calls
        ]
        return [make_zeros(self.head_VW, shape)[:, :row_count] for shape in shapes]

    @torch.no_grad()
    def prefill(
        self, adapters: Adapters, prompts: Sequence[NDArray], extra_columns: int = 0
    ) -> PackedKVCache:
        """The cache has `extra_columns` free columns after the longest prompt."""
        to_device = self.device_config.to_device
        slot_count = count_slots(adapters)
        prefixes, suffix_ids_BL = self.split_prompts(prompts)
        lengths_B = np.array([len(prefix) for prefix in prefixes])
        column_count = int(lengths_B.max()) + extra_columns
        cache = self.allocate_kv_cache(len(prompts) * slot_count, column_count)
        budget = self.device_config.forward_tokens
        for part in split_by_token_budget(slot_count * lengths_B, budget):
            tokens_BL = pad_sequences(prefixes[part], max(1, lengths_B[part].max()))
            lengths_SB = np.stack([lengths_B[part]] * slot_count)
            packed = pack_sequences(np.stack([tokens_BL] * slot_count), lengths_SB)
            metadata = AttentionMetadata(
                to_device(packed.gather_index_NQ),
                to_device(packed.scatter_index_ST),
                cache_positions_NQ=to_device(np.arange(tokens_BL.shape[1])[None]),
            )
            if self.device_config.fused_kernels:
                varlen = make_varlen_metadata(packed, lengths_SB, None, to_device)
                metadata = metadata._replace(varlen=varlen)
            rows = [layer[:, part.start * slot_count : part.stop * slot_count] for layer in cache]
            inputs = to_device(packed.tokens_ST), to_device(packed.positions_ST)
            self.compute_hidden_states(adapters, ModelInput(*inputs, metadata, rows))
        return PackedKVCache(cache, lengths_B, suffix_ids_BL)

    def split_batch(
        self, lengths_SB: NDArray, has_prefix: bool, budget: int
    ) -> Iterator[tuple[slice, slice]]:
        shares_rows = has_prefix and not self.device_config.fused_kernels
        row_budget = min(budget, MAX_SHARED_ROW_LENGTH) if shares_rows else budget
        for slots in split_by_token_budget(lengths_SB.max(axis=1), row_budget):
            for prompts in split_by_token_budget(lengths_SB[slots].sum(axis=0), budget):
                yield slots, prompts

    def prepare_input(
        self,
        tokens_SBL: NDArray,
        lengths_SB: NDArray,
        prefix: PackedKVCache | None,
        group_prefix_lengths: NDArray | None = None,
    ) -> tuple[ModelInput, NDArray]:
        device_config, to_device = self.device_config, self.device_config.to_device
        packed = pack_sequences(
            tokens_SBL,
            lengths_SB,
            prefix.lengths_B if prefix else None,
            device_config.get_padded_length,
        )
        if device_config.fused_kernels:
            metadata, cache = self._prepare_varlen(packed, lengths_SB, prefix)
        elif group_prefix_lengths is not None:
            metadata, cache = self._prepare_groups(packed, lengths_SB, group_prefix_lengths), ()
        else:
            metadata, cache = self._prepare_rows(packed, prefix)
        tokens_ST, positions_ST = to_device(packed.tokens_ST), to_device(packed.positions_ST)
        return ModelInput(tokens_ST, positions_ST, metadata, cache), packed.index_SBL

    def _prepare_varlen(
        self, packed: PackedBatch, lengths_SB: NDArray, prefix: PackedKVCache | None
    ) -> tuple[Any, Sequence[Tensor]]:
        to_device = self.device_config.to_device
        metadata = make_varlen_metadata(
            packed, lengths_SB, prefix.lengths_B if prefix else None, to_device
        )
        if prefix is None:
            return metadata, ()
        index_2M = np.nonzero(np.arange(prefix.lengths_B.max()) < prefix.lengths_B[:, None])
        capacity = 2 ** (len(index_2M[0]) - 1).bit_length()  # few sizes, so few CUDA graphs
        rows_M, columns_M = to_device(pad_sequences(index_2M, max(2, capacity)))
        return metadata, [layer.transpose(2, 3)[:, rows_M, columns_M] for layer in prefix.cache]

    def _prepare_groups(
        self, packed: PackedBatch, lengths_SB: NDArray, prefix_lengths: NDArray
    ) -> AttentionMetadata:
        """A group attends in one row, unless that costs more than a row for each completion."""
        slot_count, sequence_count, width = packed.index_SBL.shape
        group_size = sequence_count // len(prefix_lengths)
        rest_lengths_SB = lengths_SB - prefix_lengths.repeat(group_size)
        prefix_width, rest_width = (
            self.device_config.get_padded_length(int(lengths.max()))
            for lengths in (prefix_lengths, rest_lengths_SB)
        )
        row_length = prefix_width + group_size * rest_width
        if row_length > min(MAX_SHARED_ROW_LENGTH, (CAUSAL_COST * group_size) ** 0.5 * width):
            return self._prepare_rows(packed, None)[0]
        packed = merge_group_rows(packed, lengths_SB, prefix_lengths, (prefix_width, rest_width))
        biases = self._make_row_biases(
            prefix_lengths.repeat(slot_count), prefix_width, group_size, rest_width, is_cached=False
        )
        return self._prepare_rows(packed, None)[0]._replace(biases=biases)

    def _make_row_biases(
        self, lengths_N: NDArray, start: int, count: int, width: int, is_cached: bool
    ) -> Biases:
        """From column `start` on, a row has `count` sequences of `width` columns each."""
        to_device = self.device_config.to_device
        sequence_index_M = np.concatenate([np.full(start, -1), np.arange(count).repeat(width)])
        builder = self.bias_builder
        if not is_cached:
            builder = builder._replace(kinds=sorted({(1, window) for _, window in builder.kinds}))
        return builder.make_causal_biases(
            to_device(np.arange(start * is_cached, len(sequence_index_M))[None]),
            len(sequence_index_M),
            SharedPrefix(to_device(lengths_N), to_device(sequence_index_M)),
        )

    def _prepare_rows(
        self, packed: PackedBatch, prefix: PackedKVCache | None
    ) -> tuple[Any, Sequence[Tensor]]:
        to_device = self.device_config.to_device
        indices = to_device(packed.gather_index_NQ), to_device(packed.scatter_index_ST)
        if prefix is None:
            return AttentionMetadata(*indices), ()
        used_columns = None if self.device_config.static_shapes else prefix.lengths_B.max()
        cache = [layer[:, :, :, :used_columns] for layer in prefix.cache]
        start, (slot_count, _, width) = cache[0].shape[3], packed.index_SBL.shape
        if width > max(MAX_SHORT_COMPLETION, prefix.lengths_B.max()):
            # A causal kernel needs no mask, which saves more than the prefix's unused queries cost.
            packed = separate_slot_rows(packed, prefix.lengths_B, start)
            is_cached_NM = np.arange(start) < prefix.lengths_B.repeat(slot_count)[:, None]
            metadata = self._prepare_rows(packed, None)[0]
            return metadata._replace(is_cached_NM=to_device(is_cached_NM)), cache
        biases = self._make_row_biases(prefix.lengths_B, start, slot_count, width, is_cached=True)
        return AttentionMetadata(*indices, biases), cache

    def count_cache_tokens(self, prompt_length: int, shape: DecodeShape) -> int:
        sequence_count = shape.slot_count * shape.group_size
        row_count = sequence_count // self._count_row_sequences(prompt_length, shape)
        # The prefilled rows are live while they are copied.
        is_copied = not self.invocation and row_count > shape.slot_count
        row_count += shape.slot_count * is_copied
        return row_count * prompt_length + sequence_count * (shape.max_new_tokens + 1)

    def _count_row_sequences(self, prompt_length: int, shape: DecodeShape) -> int:
        """Return how many completions share one copy of a prompt.

        Each attends over the others' columns too, so those are limited to a multiple of the prompt.
        """
        slot_count, group_size, max_new_tokens = shape
        counts = [slot_count * group_size] * bool(self.invocation) + [group_size]
        max_columns = max(MAX_SHARED_ROW_LENGTH // 4, 3 * prompt_length)
        return next((count for count in counts if count * max_new_tokens <= max_columns), 1)

    def start_decoding(
        self,
        adapters: Adapters,
        prompts: Sequence[NDArray],
        reference: PackedKVCache,
        shape: DecodeShape,
    ) -> PackedDecoder:
        row_sequences = self._count_row_sequences(max(map(len, prompts)), shape)
        row_count = len(prompts) * shape.slot_count * shape.group_size // row_sequences
        extra_columns = row_sequences * (self.suffix_length + shape.max_new_tokens)
        prefix = reference
        if adapters and not self.invocation:
            is_final = row_sequences == shape.group_size
            prefix = self.prefill(adapters, prompts, extra_columns * is_final)
            if is_final:
                return PackedDecoder(self, self.bias_builder, adapters, prefix, shape)
        length = prefix.lengths_B.max()
        cache = self.allocate_kv_cache(row_count, length + extra_columns)
        for target, source in zip(cache, prefix.cache, strict=True):
            copies = target.unflatten(1, (source.shape[1], -1))
            copies[..., :length, :] = source[:, :, None, :, :length]
        return PackedDecoder(self, self.bias_builder, adapters, replace(prefix, cache=cache), shape)
