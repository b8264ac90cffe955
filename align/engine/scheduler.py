"""The first-come, first-served queue that admits requests to the batch between decode steps."""

import math
import threading
from collections import deque
from collections.abc import Sequence

from align.engine.kv_cache import KVCacheManager
from align.engine.request import GenerationRequest, PrefillChunk
from align.lora.linear import BLOCK_ROWS

DEFAULT_MAX_BATCH_SIZE = 64
CPU_MAX_PREFILL_TOKENS = 512  # a larger prefill is no faster per token, and delays decoding
CPU_CHUNK_TOKENS = 48  # about as long as four decode steps of one row
GPU_CHUNK_TOKENS = 2048
DOUBLE_COST_POSITION = 3072  # where attention costs as much as the rest of a 135M model
COPY_COST = 1 / 256  # of a cached token, relative to its prefill


class Scheduler:
    """A request is `waiting`, then `prefilling`, then one of the KVCacheManager's `sequences`.

    While its prompt is prefilled in chunks, it stays at the head of `waiting`.
    """

    def __init__(self, kv_cache_manager: KVCacheManager) -> None:
        self.kv_cache_manager = kv_cache_manager
        self.max_batch_size = DEFAULT_MAX_BATCH_SIZE
        device_config = kv_cache_manager.device_config
        is_cpu = device_config.device.type == "cpu"
        self.max_prefill_tokens = (
            device_config.forward_tokens if device_config.static_shapes else CPU_MAX_PREFILL_TOKENS
        )
        self.chunk_tokens = CPU_CHUNK_TOKENS if is_cpu else GPU_CHUNK_TOKENS
        self.waiting: deque[GenerationRequest] = deque()
        self.prefilling: list[GenerationRequest] = []
        self._condition = threading.Condition()
        self._is_closed = False

    def get_num_unfinished_requests(self) -> int:
        """Count each request once, until it finishes, even in the middle of an engine step."""
        with self._condition:
            requests = {*self.waiting, *self.prefilling}
        requests.update(sequence.request for sequence in self.kv_cache_manager.sequences)
        return sum(not request.finish_reason for request in requests)

    def add_requests(self, requests: Sequence[GenerationRequest]) -> None:
        with self._condition:
            self.waiting.extend(requests)
            self._condition.notify()

    def abort_requests(self, requests: Sequence[GenerationRequest]) -> None:
        with self._condition:
            for request in requests:
                request.is_aborted = True
            if not all(request.output_token_ids for request in requests):
                self.waiting = deque(request for request in self.waiting if not request.is_aborted)

    def schedule(self) -> PrefillChunk | None:
        """Move the waiting requests that fit into `prefilling`. Return a chunk to run before them.

        A prompt is split only while a stream is running, since one pass has more throughput.
        """
        manager = self.kv_cache_manager
        has_stream = any(sequence.request.stream for sequence in manager.sequences)
        budget = self._compute_stream_budget() if has_stream else self.max_prefill_tokens
        chunk = None
        total_cost = 0.0
        with self._condition:
            manager.free_partial_prefix(self.waiting[0] if self.waiting else None)
            while self.waiting and self._has_free_row(request := self.waiting[0]):
                positions = manager.get_uncached_positions(request, self.prefilling)
                cost = _estimate_cost(request, positions) if has_stream else len(positions)
                total_cost += cost
                is_over_budget = cost > 0 and total_cost > budget
                if self.prefilling:
                    if is_over_budget:
                        break
                elif positions and (positions.start or (has_stream and is_over_budget)):
                    chunk = PrefillChunk(request, _fit_chunk(positions, budget))
                    if is_over_budget or chunk.positions != positions:
                        break
                self.prefilling.append(self.waiting.popleft())
        return chunk

    def _compute_stream_budget(self) -> int:
        """On a CPU, a decode step's time grows about as the square root of its row count."""
        growth = math.sqrt(len(self.kv_cache_manager.sequences))
        return min(self.max_prefill_tokens, int(self.chunk_tokens * growth))

    def _has_free_row(self, request: GenerationRequest) -> bool:
        manager = self.kv_cache_manager
        row_count = len(manager.sequences) + len(self.prefilling)
        if row_count >= self.max_batch_size:
            return False
        return row_count == 0 or manager.can_allocate([*self.prefilling, request])

    def fail_running_requests(self) -> None:
        running = [sequence.request for sequence in self.kv_cache_manager.sequences]
        for request in [*self.prefilling, *running]:
            if not request.finish_reason:
                request.mark_failed()
        self.prefilling = []
        self.kv_cache_manager.free_partial_prefix(None)
        self.kv_cache_manager.free_all()

    def wait_for_requests(self) -> bool:
        """Block until a request is unfinished. Return False once closed with none left."""
        manager = self.kv_cache_manager
        with self._condition:
            self._condition.wait_for(lambda: self.waiting or manager.sequences or self._is_closed)
            return bool(self.waiting or manager.sequences)

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()


def _estimate_token_cost(position: int) -> float:
    """The unit of cost is the prefill of one token at position 0."""
    return 1 + position / DOUBLE_COST_POSITION


def _estimate_cost(request: GenerationRequest, positions: range) -> float:
    """Return the cost of prefilling `positions`, and of copying the whole prefix to a row."""
    copy_cost = len(request.prompt_token_ids) * COPY_COST
    return len(positions) * _estimate_token_cost(positions.start) + copy_cost


def _fit_chunk(positions: range, budget: int) -> range:
    """Return the first positions whose cost is within `budget`, and at least one."""
    length = max(1, int(budget / _estimate_token_cost(positions.start)))
    return positions[: length - length % BLOCK_ROWS or length]
