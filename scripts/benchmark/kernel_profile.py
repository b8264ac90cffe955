"""A kernel-level profile of one training step, as a text table for the step and for each phase."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from scripts.benchmark.worker import exclusive

STEP = "step"
STEP_ROW_COUNT = 45
PHASE_ROW_COUNT = 25
NAME_WIDTH = 110
NAME_PREFIXES = re.compile(r"^void |at::native::|\(anonymous namespace\)::|c10::|std::")


class Interval(NamedTuple):
    start_ms: float
    end_ms: float
    name: str


def compute_busy_ms(kernels: Sequence[Interval]) -> float:
    """Return the length of the union of the intervals: kernels on different streams overlap."""
    busy_ms = 0.0
    covered_ms = -float("inf")
    for kernel in sorted(kernels):
        busy_ms += max(0, kernel.end_ms - max(kernel.start_ms, covered_ms))
        covered_ms = max(covered_ms, kernel.end_ms)
    return busy_ms


def format_table(kernels: Sequence[Interval], row_count: int) -> list[str]:
    durations_ms = defaultdict(list)
    for kernel in kernels:
        durations_ms[kernel.name].append(kernel.end_ms - kernel.start_ms)
    lines = [f"{'total ms':>9} {'calls':>7} {'mean us':>9}  kernel"]
    for name, values in sorted(durations_ms.items(), key=lambda item: -sum(item[1]))[:row_count]:
        mean_us = 1000 * sum(values) / len(values)
        short_name = NAME_PREFIXES.sub("", name)[:NAME_WIDTH]
        lines.append(f"{sum(values):9.2f} {len(values):7d} {mean_us:9.1f}  {short_name}")
    return lines


def profile_step(run_step: Callable[[], dict[str, Any]], path: Path) -> dict[str, Any]:
    """Write the tables to `path` and return their totals. On a CPU, operators replace kernels."""
    is_gpu = torch.cuda.is_available()
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * is_gpu]
    with exclusive(), profile(activities=activities) as profiler, record_function(STEP):
        step = run_step()
    phases = [STEP, *(key.removesuffix("_seconds") for key in step if key.endswith("_seconds"))]

    # The raw events: building `profiler.events()` takes far longer than the step does.
    assert profiler.profiler
    assert profiler.profiler.kineto_results
    results = profiler.profiler.kineto_results
    origin_ns = results.trace_start_ns()
    kernels = []
    annotations = []
    for event in results.events():
        start_ms = (event.start_ns() - origin_ns) / 1e6
        interval = Interval(start_ms, start_ms + event.duration_ns() / 1e6, event.name())
        is_on_gpu = event.device_type() == DeviceType.CUDA
        if event.is_user_annotation() or interval.name in phases:
            if not is_on_gpu:
                annotations.append(interval)
        elif is_on_gpu == is_gpu:
            kernels.append(interval)
    if not kernels:
        raise RuntimeError("torch.profiler recorded no kernel. Check that CUPTI can be loaded.")

    totals = {}
    lines = []
    for phase in phases:
        # A phase ends with a synchronization, so its kernels lie inside its host interval.
        intervals = [i for i in annotations if i.name == phase]
        selected = [k for i in intervals for k in kernels if i.start_ms <= k.start_ms < i.end_ms]
        wall_ms = sum(i.end_ms - i.start_ms for i in intervals)
        busy_ms = compute_busy_ms(selected)
        totals[phase] = {"wall_ms": wall_ms, "busy_ms": busy_ms, "kernel_count": len(selected)}
        lines.append(
            f"== {phase}: {len(selected)} kernels, busy {busy_ms:.1f} ms of {wall_ms:.1f} ms "
            "(wall time includes the profiler's overhead)"
        )
        lines += [*format_table(selected, STEP_ROW_COUNT if phase == STEP else PHASE_ROW_COUNT), ""]
    path.write_text("\n".join(lines))
    return totals
