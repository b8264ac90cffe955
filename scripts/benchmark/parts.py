"""The standalone benchmarks as parts of `scripts/check_gpu.py`, with shared models."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from scripts import bench_precision, bench_serve
from scripts.benchmark.flops import count_step_flops
from scripts.benchmark.kernel_profile import profile_step
from scripts.benchmark.ours import StepTimer
from scripts.benchmark.steps import summarize_steps
from scripts.benchmark.workload import Workload

Results = Iterator[dict[str, Any]]
PEFT_PROMPT_COUNT = 8  # PEFT decodes each prompt alone: padding would change its rounding


def check_training(
    workload: Workload, model_directory: Path, directory: Path, scope: str, profile: Path | None
) -> Results:
    workload.link_inputs(directory, model_directory)
    timer = StepTimer(workload, directory, scope, "grid", workload.slots)
    steps = timer.time_steps()
    result = summarize_steps(steps, workload, workload.slots)
    flops = count_step_flops(workload, directory, scope, result["medians"]["prompt_tokens"])
    yield result | {"step_tflops": flops / 1e12}
    if profile:
        yield {"profile": profile_step(partial(timer.time_step, len(steps) - 1), profile)}


def check_precision(workload: Workload, model_directory: Path, directory: Path) -> Results:
    workload.link_inputs(directory, model_directory)
    for scope in ("all", "response"):
        gaps = bench_precision.measure_logprob_gaps(workload, directory, scope, PEFT_PROMPT_COUNT)
        yield {scope: gaps}


def check_serving(workload: Workload, model_directory: Path, directory: Path) -> Results:
    flags = (
        f"--model {workload.model} --callers {workload.batch_size} "
        "--waves 8 --peft-waves 1 --singles 0"
    )
    arguments = bench_serve.parse_arguments(flags.split())
    bench_serve.make_workload(arguments).link_inputs(directory, model_directory)
    yield {"workload": vars(arguments)}
    yield from bench_serve.run_benchmarks(arguments, directory)
