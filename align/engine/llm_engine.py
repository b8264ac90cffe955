"""Continuous batching: each step prefills some prompts or a chunk of one, then decodes a token."""

import logging

import torch

from align.engine.kv_cache import KVCacheManager, PackedKVCacheManager
from align.engine.model_runner import ModelRunner
from align.engine.packed_runner import PackedModelRunner
from align.engine.padded_runner import PaddedKVCacheManager, PaddedModelRunner
from align.engine.scheduler import Scheduler
from align.lora.per_request import AdapterProvider
from align.models.policy import Policy

BACKENDS: dict[str, tuple[type[KVCacheManager], type[ModelRunner]]] = {
    "packed": (PackedKVCacheManager, PackedModelRunner),
    "padded": (PaddedKVCacheManager, PaddedModelRunner),
}


class LLMEngine:
    """Any thread may add and abort requests on `scheduler`. One thread at a time may `step`."""

    def __init__(self, policy: Policy, adapter_provider: AdapterProvider) -> None:
        manager_class, runner_class = BACKENDS[policy.backend_name]
        self.kv_cache_manager = manager_class(policy)
        self.scheduler = Scheduler(self.kv_cache_manager)
        self.model_runner = runner_class(policy, adapter_provider, self.kv_cache_manager)

    @torch.inference_mode()
    def step(self) -> None:
        with self.model_runner.device_config.activate_device():
            self.kv_cache_manager.free_finished()
            if chunk := self.scheduler.schedule():
                self.model_runner.run_prefill_chunk(chunk)
            if requests := self.scheduler.prefilling:
                self.model_runner.run_prefill(requests)
                self.scheduler.prefilling = []
            if self.kv_cache_manager.sequences:
                self.model_runner.run_decode()
                self.kv_cache_manager.free_finished()

    def reset_batch(self) -> None:
        """Fail the requests of a step that raised, and free their memory."""
        self.scheduler.fail_running_requests()
        self.model_runner.reset_cuda_graphs()

    def run_busy_loop(self) -> None:
        """Step until the scheduler is closed and has no unfinished request."""
        while self.scheduler.wait_for_requests():
            try:
                self.step()
            except Exception:  # such as out of memory, which need not recur for later requests
                logging.getLogger(__name__).exception("An engine step failed.")
                self.reset_batch()
