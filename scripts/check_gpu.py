"""Check an install on one GPU: the GPU tests, the benchmarks, kernel profiles and the tldr recipe.

It needs `pip install -e '.[test]'` and downloads nothing. Each part is a process. Parts warm up
concurrently, and the others are suspended while one is timed. The output directory gets
results.json, which is rewritten after each result, profile-SCOPE.txt and logs/PART.log.
The exit status is 1 if a part other than TRL's fails or times out.
"""

import argparse
import os
import platform
import signal
import sys
import tempfile
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from align.recipe import RECIPE_DIRECTORY
from scripts.benchmark.report import PEERS, Report
from scripts.benchmark.scheduler import Part, Scheduler
from scripts.benchmark.worker import get_active_seconds
from scripts.benchmark.workload import MODEL_NAMES, Workload
from scripts.random_models import POLICIES

# In order of admission: the longest first.
PART_NAMES = (
    *("recipe", "all", "grpo-compiled", "tests", "response"),
    *("precision", "serving", "grpo", "all-16gib", "grpo-continuous"),
)
TINY_SIZES = {"slots": 3, "batch_size": 4, "minibatch_size": 2, "answer_tokens": 8}


def has_bytecode(package: str) -> bool:
    spec = find_spec(package)
    return bool(spec and spec.cached and Path(spec.cached).exists())


def make_environment(name: str, scratch: Path, core_count: int) -> dict[str, str]:
    thread_count = max(1, core_count // 4)  # about four parts compile at a time
    environment = {
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": str(thread_count),
        "TORCHINDUCTOR_COMPILE_THREADS": str(thread_count),
    }
    # Cold caches. A shared cache would also let a suspended part hold another part's file lock.
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "HF_DATASETS_CACHE"):
        environment[variable] = str(scratch / "caches" / name / variable.lower())
    if not (has_bytecode("torch") and has_bytecode("transformers")):
        # In a read-only install without .pyc files, every process would compile them for 20 s.
        environment["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
        environment["PYTHONDONTWRITEBYTECODE"] = ""
    return environment


def make_parts(
    arguments: argparse.Namespace, workload: Workload, scratch: Path, core_count: int
) -> list[Part]:
    """Return the selected parts, after those that write the models and time a matrix product."""
    model_directory = scratch / "models"
    is_gpu = workload.model != "tiny"

    def make_part(name: str, target: str, memory_gib: float = 0, **values: Any) -> Part:
        environment = make_environment(name, scratch, core_count)
        return Part(name, f"scripts.benchmark.{target}", values, memory_gib, (), environment)

    setup = [
        make_part(name, "workload:write_model", workload=workload, path=model_directory / name)
        for name in MODEL_NAMES
    ]
    setup.append(make_part("matmul", "flops:measure_matmul", 1))
    setup_names = [part.name for part in setup]

    def make_benchmark(name: str, target: str, memory_gib: float, **values: Any) -> Part:
        inputs = {"model_directory": model_directory, "directory": scratch / name}
        part = make_part(name, target, memory_gib, **{"workload": workload} | inputs | values)
        return replace(part, after=setup_names)

    def resize_workload(warmup: int, steps: int) -> Workload:
        return workload.model_copy(update={"warmup": warmup, "steps": steps})

    def make_training(name: str, memory_gib: float, scope: str, **values: Any) -> Part:
        profile = arguments.output / f"profile-{scope}.txt" if name == scope else None
        values |= {"scope": scope, "profile": profile}
        return make_benchmark(name, "parts:check_training", memory_gib, **values)

    def make_grpo(name: str, memory_gib: float, warmup: int) -> Part:
        values = {"variant": name, "workload": resize_workload(warmup, 2)}
        return make_benchmark(name, "peers:check_grpo", memory_gib, **values)

    uncapped = make_training("all", 40, "all")
    capped = make_training("all-16gib", 16, "all", workload=resize_workload(2, 2))
    recipe = make_benchmark("recipe", "recipe:check_recipe", 16, data_path=arguments.data)
    tests = {"directory": scratch / "tests", "worker_count": min(8, core_count), "is_gpu": is_gpu}
    parts = [
        replace(recipe, exclusive_timeout=60),
        uncapped,
        make_training("response", 16, "response"),
        replace(capped, after=[*setup_names, "all"], environment=uncapped.environment),
        make_grpo("grpo", 18, warmup=1),
        replace(make_grpo("grpo-compiled", 17, warmup=2), timeout=280, exclusive_timeout=30),
        make_grpo("grpo-continuous", 18, warmup=1),
        make_part("tests", "gpu_tests:run_tests", 6, fused_kernels=workload.fused_kernels, **tests),
        make_benchmark("precision", "parts:check_precision", 10),
        make_benchmark("serving", "parts:check_serving", 10),
    ]
    selected = [part for part in parts if part.name in arguments.parts]
    selected.sort(key=lambda part: PART_NAMES.index(part.name))
    return (setup if any(part.after for part in selected) else []) + selected


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--output", type=Path, default="runs/check-gpu", help="output directory")
    parser.add_argument(
        "--parts", nargs="+", choices=PART_NAMES, default=PART_NAMES, help="the parts to run"
    )
    parser.add_argument(
        "--model", choices=POLICIES, default=Workload().model, help="tiny runs on the CPU"
    )
    parser.add_argument(
        "--data",
        type=Path,
        default=RECIPE_DIRECTORY / "quickstart_posts.jsonl",
        help="for the recipe part: JSONL with a post column, and optionally a title column",
    )
    parser.add_argument("--fused-kernels", action="store_true", help="set runtime.fused_kernels")
    parser.add_argument(
        "--timeout", type=float, default=465, help="seconds until unfinished parts are killed"
    )
    arguments = parser.parse_args()
    if not arguments.data.is_file():
        parser.error(f"--data {arguments.data} is not a file.")
    if arguments.model == "tiny":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        parser.error(f"--model {arguments.model} needs a CUDA GPU. Use --model tiny on a CPU.")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    is_gpu = arguments.model != "tiny"
    workload = Workload.model_validate(
        {"model": arguments.model, "fused_kernels": arguments.fused_kernels}
        | ({} if is_gpu else TINY_SIZES)
    )
    gpu_gib = torch.cuda.get_device_properties(0).total_memory / 2**30 if is_gpu else None
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    packages = ("pareto-align", "torch", "transformers", "peft", "trl")
    header = {
        "device": torch.cuda.get_device_name(0) if is_gpu else platform.machine(),
        "gpu_gib": gpu_gib,
        "core_count": core_count,
        "versions": {"python": platform.python_version()} | {n: version(n) for n in packages},
        "workload": workload.model_dump(),
    }
    report = Report(arguments.output / "results.json", header)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the parts are killed too
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        parts = make_parts(arguments, workload, Path(scratch), core_count)
        log_directory = arguments.output / "logs"
        scheduler = Scheduler(parts, log_directory, report.update_part, gpu_gib, max(2, core_count))
        scheduler.run(arguments.timeout - get_active_seconds())
    print(report.format_summary())
    return any(r["status"] != "passed" for n, r in report.parts.items() if n not in PEERS)


if __name__ == "__main__":
    sys.exit(main())
