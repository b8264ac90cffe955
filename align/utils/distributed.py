"""The processes of a run. Each takes a shard of the prompts; all hold the same adapters."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Self

import torch
from accelerate import PartialState
from accelerate.utils import disable_fsdp_ram_efficient_loading, gather_object, parse_flag_from_env
from torch import Tensor
lazy import psutil

from align.errors import CommunicationError, UserError
from align.utils.launcher import is_fsdp_requested, validate_launch_options


class DistributedContext:
    def __init__(self, thread_count: int | None = None, timeout_minutes: float = 60) -> None:
        """`timeout_minutes` limits each collective operation, in place of NCCL's 10 minutes."""
        validate_launch_options()
        self.timeout = timedelta(minutes=timeout_minutes)
        # accelerate would select Apple's MPS, which lacks float64 and is untested.
        use_cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or torch.backends.mps.is_available()
        with self.wrap_communication_errors(torch.distributed.DistError):
            self.state = PartialState(cpu=use_cpu, timeout=self.timeout)
        self.device: torch.device = self.state.device
        self.world_size: int = self.state.num_processes
        self.rank: int = self.state.process_index
        self.is_main_process: bool = self.state.is_main_process
        if (launched_count := int(os.environ.get("WORLD_SIZE", 1))) != self.world_size:
            raise UserError(
                f"WORLD_SIZE={launched_count} processes were launched, but they did not connect. "
                "Without GPUs, set ACCELERATE_USE_CPU=true."
            )
        self.is_sharded = is_fsdp_requested() and self.world_size > 1
        # With a sharded base model, this serves the processes that are still running it.
        self.before_collective: Callable[[], None] = lambda: None
        if is_fsdp_requested():
            # Otherwise transformers loads weights, also a reward model's, only on local rank 0.
            disable_fsdp_ram_efficient_loading()
        is_accelerate_launch = "ACCELERATE_DYNAMO_MODE" in os.environ
        if thread_count is None and self.device.type == "cpu" and is_accelerate_launch:
            # `accelerate launch` assumes a GPU, and limits each process to one thread.
            core_count = min(psutil.cpu_count(logical=False) or 1, _count_usable_cpus())
            thread_count = max(1, core_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        if thread_count:
            torch.set_num_threads(thread_count)

    @classmethod
    def require_single_process(cls, thread_count: int | None = None) -> Self:
        distributed = cls(thread_count)
        if distributed.world_size > 1:
            raise UserError("this command runs in one process. Start it without a launcher.")
        return distributed

    def get_local_indices(self, count: int) -> range:
        return range(self.rank, count, self.world_size)

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum over the processes, in place."""
        if self.world_size > 1:
            with self._join_collective():
                torch.distributed.all_reduce(tensor)
        return tensor

    def all_gather_objects[Item](self, items: list[Item]) -> list[Item]:
        with self._join_collective():
            return gather_object(items)

    def barrier(self) -> None:
        with self._join_collective():
            self.state.wait_for_everyone()

    @contextmanager
    def wrap_communication_errors(
        self, error_type: type[Exception] = RuntimeError
    ) -> Iterator[None]:
        """Gloo reports a closed connection and a timeout as a plain RuntimeError."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except error_type as error:
            raise CommunicationError(
                "another process exited, is unreachable, or did not respond within "
                f"runtime.collective_timeout_minutes={self.timeout / timedelta(minutes=1):g}. "
                "Check the other processes' output and the network, then run the same command to "
                f"resume. torch reported: {str(error).partition('\n')[0]}"
            ) from error

    @contextmanager
    def _join_collective(self) -> Iterator[None]:
        self.before_collective()
        with self.wrap_communication_errors():
            yield


def _count_usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
