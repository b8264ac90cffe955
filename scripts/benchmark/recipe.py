"""The shipped `tldr` recipe through the real commands: train, kill, resume, export and serve."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from align.run.directory import RunDirectory
from align.utils.files import read_jsonl, write_jsonl
from scripts import bench_serve
from scripts.benchmark.processes import kill_tree
from scripts.benchmark.worker import exclusive, get_active_seconds
from scripts.benchmark.workload import MODEL_NAMES, Workload

WARMUP_STEPS = 18  # of one slot, so they are cheap
ROUND_COUNT = 3
STEPS_PER_ROUND = 4
TOTAL_STEPS = WARMUP_STEPS + ROUND_COUNT * STEPS_PER_ROUND
FIRST_ROUND_END = WARMUP_STEPS + STEPS_PER_ROUND
CHECKPOINT_STEP = TOTAL_STEPS - STEPS_PER_ROUND
POLL_SECONDS = 0.02


def write_tldr_rows(data_path: Path, output_path: Path) -> None:
    """Rewrite rows with `post`, and optionally `title`, in the layout of trl-lib/tldr."""
    rows = [
        {
            "prompt": f"SUBREDDIT: r/{row.get('subreddit', 'all')}\n\n"
            f"TITLE: {row.get('title', 'Untitled')}\n\nPOST: {row['post']}\n\nTL;DR:",
            "completion": f" {row.get('summary', 'No target summary.')}",
        }
        for row in read_jsonl(data_path)
    ]
    write_jsonl(output_path, rows)


def make_train_command(workload: Workload, model_directory: Path, run: RunDirectory) -> list[str]:
    policy, quality, faithfulness = (model_directory / name for name in MODEL_NAMES)
    overrides = {
        "output_dir": run.path,
        "model.name": policy,
        "objectives.quality.model": quality,
        "objectives.faithfulness.model": faithfulness,
        "data.train": run.path.with_name("tldr.jsonl"),
        "data.eval_size": workload.minibatch_size,
        "ppo.batch_size": workload.batch_size,
        "ppo.minibatch_size": workload.minibatch_size,
        "ppo.calibration_size": workload.batch_size,
        "runtime.fused_kernels": workload.fused_kernels,
        "front.slots": workload.slots,
        "front.warmup_steps": WARMUP_STEPS,
        "front.rounds": ROUND_COUNT,
        "front.steps_per_round": STEPS_PER_ROUND,
        "runtime.threads": torch.get_num_threads(),  # the default would take every core of a CPU
    }
    launcher = "-m accelerate.commands.launch --num_processes 1 -m align train tldr"
    return [sys.executable, *launcher.split(), *(f"--{k}={v}" for k, v in overrides.items())]


def read_logged_steps(run: RunDirectory) -> list[dict[str, Any]]:
    """Return the complete lines of a metrics file that another process is appending to."""
    text = run.metrics_path.read_text() if run.metrics_path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def wait_for_step(
    process: subprocess.Popen,
    run: RunDirectory,
    step: int,
    stale_metrics: dict[str, Any] | None = None,
) -> None:
    """Wait until `step` is logged. `stale_metrics` is its record from a killed process, if any."""
    while True:
        status = process.poll()
        steps = read_logged_steps(run)
        if len(steps) >= step and steps[step - 1] != stale_metrics:
            return
        if status is not None:
            raise RuntimeError(f"align train exited with status {status} before step {step}.")
        time.sleep(POLL_SECONDS)


def wait_for_success(process: subprocess.Popen, name: str) -> None:
    if status := process.wait():
        raise RuntimeError(f"{name} exited with status {status}.")


def get_series(steps: list[dict[str, Any]]) -> dict[str, list[Any]]:
    keys = ("step", "seconds", "compilations", "memory_gib")
    return {key: [step[key] for step in steps] for key in keys}


def check_recipe(
    workload: Workload, model_directory: Path, directory: Path, data_path: Path
) -> Iterator[dict[str, Any]]:
    run = RunDirectory(directory / "run")
    write_tldr_rows(data_path, directory / "tldr.jsonl")
    command = make_train_command(workload, model_directory, run)

    start = get_active_seconds()
    process = subprocess.Popen(command)
    wait_for_step(process, run, 1)
    yield {"cold_startup_seconds": get_active_seconds() - start}
    wait_for_step(process, run, CHECKPOINT_STEP + 1)
    kill_tree(process.pid)
    process.wait()
    pre_kill = read_logged_steps(run)
    if run.count_saved_steps() != CHECKPOINT_STEP:
        raise RuntimeError(
            f"Expected checkpoint {CHECKPOINT_STEP}, found {run.count_saved_steps()}."
        )
    new_count = pre_kill[-1]["compilations"] - pre_kill[FIRST_ROUND_END - 1]["compilations"]
    yield {"compilations_after_first_round": new_count, "before_kill": get_series(pre_kill)}

    with exclusive():
        start = get_active_seconds()
        process = subprocess.Popen(command)
        wait_for_step(process, run, CHECKPOINT_STEP + 1, pre_kill[CHECKPOINT_STEP])
        warm_startup_seconds = get_active_seconds() - start
    yield {"warm_startup_seconds": warm_startup_seconds}
    wait_for_success(process, "The resumed align train")
    steps = read_logged_steps(run)
    if len(steps) != TOTAL_STEPS or steps[:CHECKPOINT_STEP] != pre_kill[:CHECKPOINT_STEP]:
        raise RuntimeError(f"The run did not resume from step {CHECKPOINT_STEP} to {TOTAL_STEPS}.")
    resumed = steps[CHECKPOINT_STEP:]
    new_count = resumed[-1]["compilations"] - resumed[0]["compilations"]
    yield {
        "compilations_after_first_resumed_step": new_count,
        "after_resume": get_series(resumed),
        "report_bytes": run.report_path.stat().st_size,
    }

    adapter = directory / "adapter"
    flags = [str(run.path), "--position=0.5", f"--to={adapter}"]
    process = subprocess.Popen([sys.executable, "-m", "align", "export", *flags])
    with bench_serve.start_server(run.path) as (client, _):
        request = bench_serve.Request(read_jsonl(run.heldout_path)[0]["post"], 16, 0.5)
        _, token_count = bench_serve.time_request(client, request)
    yield {"served_tokens": token_count}
    wait_for_success(process, "align export")
    yield {"exported_bytes": (adapter / "adapter_model.safetensors").stat().st_size}
