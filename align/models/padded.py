"""The padded back end: the stock forward pass and the stock cache, on one row for each sequence.

It runs what the packed one cannot, such as hybrids with recurrent or convolution layers. Rows are
ordered by slot. Cached prompts are padded on the left, and new tokens on the right.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from align.lora.weights import Adapters, LoRAUpdate, LoRAWeights, count_slots
from align.models.adapted import TOLERANCES, UnsupportedModelError
from align.models.checkpointing import checkpoint_layers
from align.models.packing import pad_sequences, split_by_padded_budget
from align.models.policy import Decoder, DecodeShape, ModelInput, Policy, PromptKVCache
from align.models.sharding import is_sharded
from align.models.stock_cache import StockCache

PROBE_LENGTH = 10
MIN_GRADIENT_FRACTION = 0.01  # of the largest layer's; a smaller gradient is mostly rounding
# Recurrent layers ignore the mask of a one-token pass, which would be an empty prefix's padding.
MIN_PREFILL_WIDTH = 2


@dataclass(frozen=True)
class PaddedKVCache(PromptKVCache):
    cache: StockCache
    prefixes: list[NDArray]

    def select_prompts(self, prompts: slice | NDArray) -> Self:
        rows = np.arange(len(self.lengths_B))[prompts]
        is_whole = np.array_equal(rows, np.arange(len(self.lengths_B)))
        cache = self.cache if is_whole else self.cache.select_rows(rows)
        prefixes = [self.prefixes[row] for row in rows]
        return type(self)(cache, self.lengths_B[prompts], self.suffix_ids_BL[prompts], prefixes)

    def count_token_bytes(self) -> int:
        return self.cache.count_bytes() // (len(self.cache.lengths_N) * self.cache.width)

    def repeat_rows(self, slot_count: int) -> StockCache:
        return self.cache.select_rows(np.tile(np.arange(len(self.lengths_B)), slot_count))


class GroupPrefixes(NamedTuple):
    """The prompts that a pass runs once for each slot and group, with gradients."""

    prefixes: list[NDArray]
    slot_count: int


class MaskedUpdate(NamedTuple):
    """An update that applies only where `mask_T1` is 1."""

    update: LoRAUpdate
    mask_T1: Tensor

    @property
    def slot_count(self) -> int:
        return self.update.slot_count

    def add_to(self, outputs_STO: Tensor, inputs_STI: Tensor) -> None:
        self.update.add_to(outputs_STO, inputs_STI * self.mask_T1.to(inputs_STI))


class PaddedPolicy(Policy):
    backend_name = "padded"
    recomputes_prompts = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # The stock cache grows at every step, so no shape repeats.
        self.device_config = replace(
            self.device_config,
            static_shapes=False,
            fused_kernels=False,
            fused_mlp=False,
            compiler=None,
            graph_capturer=None,
        )

    def compute_hidden_states(
        self, adapters: Mapping[str, LoRAUpdate], model_input: ModelInput
    ) -> Tensor:
        tokens_NT, positions_NT, prefix, _ = model_input
        if prefix is None:  # causal layers never read the padding on the right
            with self.limit_saved_activations(tokens_NT.numel()):
                return self.model.run_forward(adapters, tokens_NT, positions_NT, use_cache=False)[0]
        prefix_tokens = 0
        if isinstance(prefix, GroupPrefixes):
            prefix_tokens = prefix.slot_count * sum(map(len, prefix.prefixes))
        if self.device_config.needs_checkpointing(prefix_tokens + tokens_NT.numel()):
            return self._run_checkpointed(adapters, tokens_NT, prefix)
        if isinstance(prefix, GroupPrefixes):
            cache = self._run_prefill(adapters, *prefix)
            group_size = len(tokens_NT) // len(cache.lengths_N)
            cache = cache.select_rows(np.arange(len(cache.lengths_N)).repeat(group_size))
        else:
            cache = prefix.repeat_rows(len(tokens_NT) // len(prefix.lengths_B))
        with cache.protect_saved_states() if torch.is_grad_enabled() else nullcontext():
            return self.extend_cache(adapters, cache, tokens_NT)

    def _run_checkpointed(
        self,
        adapters: Mapping[str, LoRAUpdate],
        tokens_NT: Tensor,
        prefix: PaddedKVCache | GroupPrefixes,
    ) -> Tensor:
        """Run each row with its prefix: a layer that runs twice would update a cache twice."""
        to_device, (row_count, length) = self.device_config.to_device, tokens_NT.shape
        is_group = isinstance(prefix, GroupPrefixes)
        slot_count = next(iter(adapters.values())).slot_count if adapters else 1
        prompt_count = len(prefix.prefixes)
        group_size = row_count // (slot_count * prompt_count) if is_group else 1
        prefixes = [prefix.prefixes[row // group_size % prompt_count] for row in range(row_count)]
        width = max(map(len, prefixes))
        prefix_ids_NM = pad_sequences([ids[::-1] for ids in prefixes], width)[:, ::-1]
        mask_NM = np.arange(width + length) >= width - np.array([[len(ids)] for ids in prefixes])
        if not is_group:
            is_new_T = np.tile(np.arange(width + length) >= width, row_count // slot_count)
            mask_T1 = to_device(is_new_T[:, None])
            adapters = {name: MaskedUpdate(update, mask_T1) for name, update in adapters.items()}
        with checkpoint_layers(self.model.model):
            hidden_NMW, _ = self.model.run_forward(
                adapters,
                torch.cat([to_device(prefix_ids_NM), tokens_NT], dim=1),
                to_device((mask_NM.cumsum(axis=1) - 1).clip(0)),
                attention_mask=to_device(mask_NM).long(),
                use_cache=False,
            )
        return hidden_NMW[:, width:]

    def extend_cache(
        self, adapters: Mapping[str, LoRAUpdate], cache: StockCache, tokens_NT: Tensor
    ) -> Tensor:
        """Append the tokens to the rows of `cache`, in place, and return their `hidden_NTW`."""
        to_device, length = self.device_config.to_device, tokens_NT.shape[1]
        # Recurrent layers have left the padding behind, and some take no mask of past tokens.
        mask_NM = to_device(cache.make_attention_mask(length)).long() if cache.has_keys else None
        hidden_NTW, output = self.model.run_forward(
            adapters,
            tokens_NT,
            to_device(cache.lengths_N[:, None] + np.arange(length)),
            attention_mask=mask_NM,
            cache=cache.cache,
            use_cache=True,
        )
        cache.cache = output.cache
        cache.lengths_N = cache.lengths_N + length
        cache.width += length
        return hidden_NTW

    @torch.no_grad()
    def prefill_rows(
        self,
        sequences: Sequence[NDArray],
        slot_count: int,
        make_updates: Callable[[NDArray, int], Mapping[str, LoRAUpdate]],
    ) -> StockCache:
        """Return the cache of each sequence for each slot. Similar lengths share a pass.

        `make_updates` takes the indices of a pass's sequences, and their padded length.
        """
        lengths_B = np.array([len(sequence) for sequence in sequences])
        order_B = lengths_B.argsort(kind="stable")
        budget = self.device_config.forward_tokens // slot_count
        caches, rows = [], []
        for part in split_by_padded_budget(lengths_B[order_B], budget):
            indices = order_B[part]
            width = max(MIN_PREFILL_WIDTH, int(lengths_B[indices].max()))
            updates = make_updates(indices, width)
            caches.append(self._run_prefill(updates, [sequences[i] for i in indices], slot_count))
            rows.append((indices + len(sequences) * np.arange(slot_count)[:, None]).ravel())
        return StockCache.concatenate(caches).select_rows(np.concatenate(rows).argsort())

    def _run_prefill(
        self, adapters: Mapping[str, LoRAUpdate], sequences: Sequence[NDArray], slot_count: int
    ) -> StockCache:
        to_device = self.device_config.to_device
        lengths_B = np.array([len(sequence) for sequence in sequences])
        width = max(MIN_PREFILL_WIDTH, int(lengths_B.max()))
        tokens_BT = pad_sequences([sequence[::-1] for sequence in sequences], width)[:, ::-1]
        cache = StockCache(None, np.tile(lengths_B, slot_count), width)
        mask_NT = cache.make_attention_mask(0)
        _, output = self.model.run_forward(
            adapters,
            to_device(np.tile(tokens_BT, (slot_count, 1))),
            to_device((mask_NT.cumsum(axis=1) - 1).clip(0)),
            attention_mask=to_device(mask_NT).long(),
            use_cache=True,
        )
        if getattr(output, "cache", None) is None:
            raise UnsupportedModelError("needs a model that returns a cache")
        return replace(cache, cache=output.cache)

    def prefill(self, adapters: Adapters, prompts: Sequence[NDArray]) -> PaddedKVCache:
        prefixes, suffix_ids_BL = self.split_prompts(prompts)
        cache = self.prefill_rows(prefixes, count_slots(adapters), lambda *_: adapters)
        return PaddedKVCache(cache, cache.lengths_N[: len(prompts)], suffix_ids_BL, prefixes)

    def split_batch(
        self, lengths_SB: NDArray, has_prefix: bool, budget: int
    ) -> Iterator[tuple[slice, slice]]:
        for slots in split_by_padded_budget(lengths_SB.max(axis=1), budget):
            slot_budget = budget // len(lengths_SB[slots])
            for prompts in split_by_padded_budget(lengths_SB[slots].max(axis=0), slot_budget):
                yield slots, prompts

    def prepare_input(
        self,
        tokens_SBL: NDArray,
        lengths_SB: NDArray,
        prefix: PaddedKVCache | GroupPrefixes | None,
        group_prefix_lengths: NDArray | None = None,
    ) -> tuple[ModelInput, NDArray]:
        slot_count, row_count, width = tokens_SBL.shape
        starts_B1 = np.zeros((row_count, 1), int)
        if group_prefix_lengths is not None:
            group_size = row_count // len(group_prefix_lengths)
            starts_B1 = group_prefix_lengths.repeat(group_size)[:, None]
            groups = zip(tokens_SBL[0, ::group_size], group_prefix_lengths, strict=True)
            prefix = GroupPrefixes([tokens_L[:length] for tokens_L, length in groups], slot_count)
        offsets_T = np.arange((lengths_SB - starts_B1.T).max())
        columns_1BT = (starts_B1 + offsets_T).clip(max=width - 1)[None]
        tokens_SBT = np.take_along_axis(tokens_SBL, columns_1BT, axis=2)
        tokens_NT = self.device_config.to_device(tokens_SBT.reshape(-1, len(offsets_T)))
        positions_NT = self.device_config.to_device(offsets_T).expand_as(tokens_NT)
        row_starts_SB1 = np.arange(0, tokens_SBT.size, len(offsets_T)).reshape(slot_count, -1, 1)
        index_SBL = row_starts_SB1 + (np.arange(width) - starts_B1).clip(0, len(offsets_T) - 1)
        return ModelInput(tokens_NT, positions_NT, prefix), index_SBL

    def can_share_prompts(self) -> bool:
        # FSDP gathers a layer for the gradient of its output, but not for that of its cache.
        return not is_sharded(self.model.model) and self._has_differentiable_cache

    @cached_property
    def _has_differentiable_cache(self) -> bool:
        """Some caches detach their states, or overwrite those that the backward pass needs."""
        generator = torch.Generator().manual_seed(0)
        adapters = {
            name: LoRAWeights(
                (torch.randn(1, 1, i, generator=generator) / i**0.5).to(self.head_VW),
                self.head_VW.new_zeros(1, o, 1, requires_grad=True),
            )
            for name, (i, o) in self.layer_sizes.items()
        }
        factors = [lora.lora_b_SOR for lora in adapters.values()]
        tokens_1BL = np.arange(2 * PROBE_LENGTH).reshape(1, 2, -1) % 3 + 2
        tokens_1BL[0, 1, :-2] = tokens_1BL[0, 0, :-2]
        direction_W = torch.randn(self.head_VW.shape[1], generator=generator).to(self.head_VW)

        @torch.enable_grad()
        def compute_gradients(group_prefix_lengths: NDArray | None) -> Sequence[Tensor]:
            lengths_1B = np.full((1, 2), PROBE_LENGTH)
            inputs, _ = self.prepare_input(tokens_1BL, lengths_1B, None, group_prefix_lengths)
            total = (self.compute_hidden_states(adapters, inputs)[:, -2:] @ direction_W).sum()
            return torch.autograd.grad(total, factors, materialize_grads=True)

        try:
            shared = compute_gradients(np.array([PROBE_LENGTH - 2]))
        except RuntimeError:
            return False
        tolerance = TOLERANCES[self.head_VW.dtype]
        expected = compute_gradients(None)
        floor = MIN_GRADIENT_FRACTION * max(gradient.norm() for gradient in expected)
        pairs = zip(shared, expected, strict=True)
        return all((a - b).norm() <= tolerance * max(b.norm(), floor) for a, b in pairs)

    def count_cache_tokens(self, prompt_length: int, shape: DecodeShape) -> int:
        row_count = 2 * shape.slot_count * shape.group_size  # selecting rows makes a copy
        return row_count * (prompt_length + shape.max_new_tokens)

    def start_decoding(
        self,
        adapters: Adapters,
        prompts: Sequence[NDArray],
        reference: PaddedKVCache,
        shape: DecodeShape,
    ) -> PaddedDecoder:
        is_adapted = adapters and not self.invocation
        cache = (self.prefill(adapters, prompts) if is_adapted else reference).cache
        rows_N = np.arange(shape.slot_count * len(prompts)).repeat(shape.group_size)
        cache = cache.select_rows(rows_N % len(cache.lengths_N))
        suffix_ids_BL = reference.suffix_ids_BL.repeat(shape.group_size, axis=0)
        return PaddedDecoder(self, adapters, cache, suffix_ids_BL)


class PaddedDecoder(Decoder):
    def __init__(
        self, policy: PaddedPolicy, adapters: Adapters, cache: StockCache, suffix_ids_BL: NDArray
    ) -> None:
        self.policy = policy
        self.adapters = adapters
        self.cache = cache
        self.suffix_ids_BL = policy.device_config.to_device(suffix_ids_BL.astype(np.int64))
        self.rows_SB = np.arange(len(cache.lengths_N)).reshape(-1, len(suffix_ids_BL))

    def run_step(self, active_SA: Tensor, tokens_SAL: Tensor) -> Tensor:
        prompts_SA = active_SA.cpu().numpy()
        rows_N = np.take_along_axis(self.rows_SB, prompts_SA, axis=1).ravel()
        identity_N = np.arange(len(rows_N))
        if len(rows_N) != len(self.cache.lengths_N) or (rows_N != identity_N).any():
            self.cache = self.cache.select_rows(rows_N)
            # A finished sequence may return to even out the slots. Its output is not read.
            self.rows_SB = np.zeros_like(self.rows_SB)
            np.put_along_axis(self.rows_SB, prompts_SA, identity_N.reshape(prompts_SA.shape), 1)
        hidden_NLW = self.policy.extend_cache(self.adapters, self.cache, tokens_SAL.flatten(0, 1))
        return hidden_NLW[:, -1].unflatten(0, active_SA.shape)
