"""The metrics of one trainer, from its warm-up steps and timed steps."""

import resource
import statistics
import sys
from typing import Any

import torch

from scripts.benchmark.workload import Workload


def get_memory_metrics() -> dict[str, float]:
    if not torch.cuda.is_available():
        unit_bytes = 1 if sys.platform == "darwin" else 1024
        return {"peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 2**30}
    total_bytes = torch.cuda.get_device_properties(0).total_memory
    return {
        "peak_gib": torch.cuda.max_memory_reserved(0) / 2**30,
        "peak_allocated_gib": torch.cuda.max_memory_allocated(0) / 2**30,
        "cap_gib": torch.cuda.get_per_process_memory_fraction(0) * total_bytes / 2**30,
    }


def summarize_steps(
    steps: list[dict[str, Any]], workload: Workload, adapter_count: int
) -> dict[str, Any]:
    """A step's `end_time` is in active seconds, and its `compilations` is cumulative."""
    timed = steps[workload.warmup :]
    keys = [key for key in timed[0] if key not in ("end_time", "compilations")]
    medians = {key: statistics.median(step[key] for step in timed) for key in keys}
    scale = workload.slots / adapter_count
    result = {
        "seconds_for_all_slots": scale * medians["seconds"],
        "medians": medians,
        "every_step": [step["seconds"] for step in steps],
        "compilations": [step["compilations"] for step in steps],
        "startup_seconds": steps[0]["end_time"],
        "startup_and_warmup_seconds": timed[0]["end_time"] - timed[0]["seconds"],
    }
    if "answer_tokens" in medians:
        token_count = sum(step["answer_tokens"] for step in timed) * workload.batch_size
        seconds = sum(step["seconds"] for step in timed)
        result["ms_per_completion_token"] = 1000 * seconds / (token_count * adapter_count)
    if "generation_seconds" in medians:
        other_seconds = [step["seconds"] - step["generation_seconds"] for step in timed]
        result["seconds_without_generation"] = scale * statistics.median(other_seconds)
    return result | get_memory_metrics()
