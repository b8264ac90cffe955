"""The KV cache of the running sequences, one row each, and the prefix cache of recent prompts.

Axes: N rows, H heads, M columns (cache positions), D head width.
"""

import math
import mmap
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from align.engine.request import GenerationRequest, SequenceState
from align.models.packed import PackedPolicy
from align.models.packing import round_up
from align.models.policy import Policy

COLUMN_MULTIPLE = 128
MAX_PREFIX_COUNT = 64
MAX_PREFIX_BYTES = 2**28


class PrefixCache:
    """An LRU cache of prompts' keys and values, so that one prefill serves several requests."""

    def __init__(self) -> None:
        self.entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()  # with its bytes
        self.hit_count = 0

    def get(self, key: Hashable) -> Any:
        if key not in self.entries:
            return None
        self.entries.move_to_end(key)
        return self.entries[key][0]

    def put(self, key: Hashable, prefix: Any, byte_count: int) -> None:
        if byte_count <= MAX_PREFIX_BYTES:
            self.entries[key] = prefix, byte_count
        while (
            len(self.entries) > MAX_PREFIX_COUNT
            or sum(byte_count for _, byte_count in self.entries.values()) > MAX_PREFIX_BYTES
        ):
            self.entries.popitem(last=False)


@dataclass
class PartialPrefix:
    """The states of a prompt that is prefilled in chunks. It has no row until it is complete."""

    key: Hashable
    length: int = 0
    states: Any = None  # in the format of the prefix cache's entries
    byte_count: int = 0


class KVCacheManager(ABC):
    """Row i of the cache belongs to `sequences[i]`, so the running rows are contiguous."""

    sequences: list[SequenceState]

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.device_config = policy.device_config
        self.prefix_cache = PrefixCache()
        self.partial_prefix: PartialPrefix | None = None
        self.free_all()

    @abstractmethod
    def can_allocate(self, requests: Sequence[GenerationRequest]) -> bool: ...

    @abstractmethod
    def free_finished(self) -> None:
        """Free the rows of finished and aborted requests."""

    @abstractmethod
    def free_all(self) -> None: ...

    def get_uncached_positions(
        self, request: GenerationRequest, scheduled: Sequence[GenerationRequest]
    ) -> range:
        """Return the positions that `request` would add to the prefill of the `scheduled` ones."""
        key = self.get_prefix_key(request)
        if key in self.prefix_cache.entries or key in map(self.get_prefix_key, scheduled):
            return range(0)
        partial = self.partial_prefix
        start = partial.length if partial and partial.key == key else 0
        return range(start, len(request.prompt_token_ids) - self.policy.suffix_length)

    def free_partial_prefix(self, next_request: GenerationRequest | None) -> None:
        """Keep the partial prefix only if the request at the head of the queue continues it."""
        partial = self.partial_prefix
        if partial and not (next_request and self.get_prefix_key(next_request) == partial.key):
            self.partial_prefix = None

    def find_prefixes(
        self, requests: Sequence[GenerationRequest]
    ) -> tuple[dict[Hashable, Any], list[GenerationRequest]]:
        """Return the computed prefixes by key, and one request for each key that missed."""
        by_key = {self.get_prefix_key(request): request for request in requests}
        prefixes = {key: self.prefix_cache.get(key) for key in by_key}
        self.prefix_cache.hit_count += len(requests) - sum(p is None for p in prefixes.values())
        if (partial := self.partial_prefix) and partial.key in prefixes:  # so it is complete
            prefixes[partial.key] = partial.states
            self.prefix_cache.put(partial.key, partial.states, partial.byte_count)
        return prefixes, [request for key, request in by_key.items() if prefixes[key] is None]

    def get_prefix_key(self, request: GenerationRequest) -> Hashable:
        """A prefix also depends on the preference, unless adapters skip the prompt."""
        preference_K = None if self.policy.invocation else request.preference_K
        preference = None if preference_K is None else preference_K.tobytes()
        return request.prompt_token_ids.tobytes(), preference

    def _get_required_shape(self, requests: Sequence[GenerationRequest]) -> tuple[int, int]:
        """Return the row and column counts for the running sequences plus `requests`."""
        requests = [*(sequence.request for sequence in self.sequences), *requests]
        length = max(len(r.prompt_token_ids) + r.sampling_params.max_new_tokens for r in requests)
        column_count = round_up(length + self.policy.suffix_length, COLUMN_MULTIPLE)
        return round_up_to_power_of_two(len(requests)), column_count


class PackedKVCacheManager(KVCacheManager):
    """`cache` has a preallocated `[2, N, H, M, D]` for each layer, of `shape` (N, M)."""

    policy: PackedPolicy

    def can_allocate(self, requests: Sequence[GenerationRequest]) -> bool:
        return self._is_within_budget(*self._get_required_shape(requests))

    def reserve_rows(self, requests: Sequence[GenerationRequest]) -> bool:
        """Make the cache large enough to add `requests`. Return whether it was reallocated."""
        shape = self._get_required_shape(requests)
        grown_shape = max(shape[0], self.shape[0]), max(shape[1], self.shape[1])
        if grown_shape == self.shape:
            return False
        # Reallocation invalidates CUDA graphs, so with static shapes no axis shrinks needlessly.
        if self.device_config.static_shapes and self._is_within_budget(*grown_shape):
            shape = grown_shape
        max_length = max((sequence.num_computed_tokens for sequence in self.sequences), default=0)
        used = self.view_rows(slice(len(self.sequences)), max_length)
        self._allocate_cache(*shape)
        _copy_layers(self.view_rows(slice(len(self.sequences)), max_length), used)
        return True

    def commit_columns(self, positions: range) -> None:
        """Write to these columns of the running rows and the next, without changing them.

        Otherwise the step that admits a long prompt would take all of their page faults.
        """
        for layer in self.view_rows(slice(len(self.sequences) + 1)):
            if layer.is_cpu:
                layer[:, :, :, positions.start : positions.stop].add_(0)

    def view_rows(self, rows: slice | int, column_count: int | None = None) -> list[Tensor]:
        return [layer[:, rows, :, :column_count] for layer in self.cache]

    def add_sequence(self, sequence: SequenceState, prefixes: dict[Hashable, Any]) -> None:
        """Give `sequence` the next row, and copy its entry of `prefixes` there.

        If the entry is None, the row was just prefilled, and the entry is set from it.
        """
        key = self.get_prefix_key(sequence.request)
        row = self.view_rows(len(self.sequences), sequence.num_computed_tokens)
        if (prefix := prefixes[key]) is None:
            prefixes[key] = prefix = [layer.clone() for layer in row]
            self.prefix_cache.put(key, prefix, sum(layer.nbytes for layer in prefix))
        else:
            _copy_layers(row, prefix)
        self.sequences.append(sequence)

    def free_finished(self) -> None:
        """The last row moves into each gap."""
        for index in reversed(range(len(self.sequences))):
            if not self.sequences[index].request.is_running:
                last = self.sequences.pop()
                if index < len(self.sequences):
                    self.sequences[index] = last
                    last_row = self.view_rows(len(self.sequences), last.num_computed_tokens)
                    _copy_layers(self.view_rows(index, last.num_computed_tokens), last_row)

    def free_all(self) -> None:
        self.sequences = []
        self._allocate_cache(1, 1)

    def _is_within_budget(self, row_count: int, column_count: int) -> bool:
        token_bytes = sum(layer.nbytes for layer in self.view_rows(0, 1))
        return row_count * column_count * token_bytes <= self.device_config.cache_bytes

    def _allocate_cache(self, row_count: int, column_count: int) -> None:
        self.shape = row_count, column_count
        self.cache = self.policy.allocate_kv_cache(row_count, column_count, _make_lazy_zeros)


def _make_lazy_zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    """On a CPU, leave zeroing to the first use of each page. It takes about a second a GiB."""
    if not like.is_cpu:
        return like.new_zeros(shape)
    pages = mmap.mmap(-1, math.prod(shape) * like.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=like.dtype).view(*shape)


def _copy_layers(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
