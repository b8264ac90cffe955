"""Recovering from a GPU that runs out of memory, by halving the token budgets."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from typing import Any, cast

import torch

from align.errors import UserError
from align.models.policy import Policy
from align.models.sharding import is_sharded

logger = logging.getLogger(__name__)

MAX_RETRIES = 6


class Phase(Enum):
    """The fields of `DeviceConfig` that bound a phase's memory."""

    ROLLOUT = "forward_tokens", "cache_bytes"
    UPDATE = "backward_tokens", "saved_tokens", "checkpointed_tokens"


def retry_on_out_of_memory[Function: Callable[..., Any]](
    policy: Policy, phase: Phase, function: Function
) -> Function:
    """Wrap `function`, which must be repeatable and use no collective. Halved budgets persist."""
    if is_sharded(policy.model.model):  # an interrupted all-gather cannot be repeated
        return function

    def call_with_retries(*arguments: Any) -> Any:
        retry_count = 0
        while True:
            try:
                return function(*arguments)
            except torch.OutOfMemoryError as error:
                if retry_count == MAX_RETRIES:
                    raise UserError(
                        f"the GPU is out of memory in the {phase.name.lower()}, even with 1/"
                        f"{2**MAX_RETRIES} of the token budget. Free GPU memory and run the same "
                        "command to resume, or run `align check` for the settings that would fit."
                    ) from error
            # Outside the handler, whose traceback keeps the failed pass's tensors.
            _halve_budgets(policy, phase)
            retry_count += 1

    return cast(Function, call_with_retries)


def _halve_budgets(policy: Policy, phase: Phase) -> None:
    logger.info(f"Out of GPU memory in the {phase.name.lower()}; retrying with half the budget")
    config = policy.device_config
    changes: dict[str, Any] = {name: max(1, getattr(config, name) // 2) for name in phase.value}
    # Captured graphs hold memory that the allocator cannot reuse.
    policy.device_config = replace(config.disable_cuda_graphs(), **changes)
    gc.collect()
    torch.cuda.empty_cache()
