"""Time one training step of all slots in our trainer and in TRL's, and print the result as JSON.

It needs `pip install -e '.[bench]'`. Each trainer runs in its own process. The time of a
single-adapter trainer is multiplied by --slots.
"""

import json
import os
import platform
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from scripts.benchmark.steps import summarize_steps
from scripts.benchmark.workload import Workload

OURS = ("all", "response", "all-one-slot", "response-one-slot", "all-hyper", "response-hyper")
PEERS = ("grpo", "grpo-compiled", "grpo-continuous", "ppo")


def time_trainer(
    name: str, workload: Workload, directory: Path, ppo_site: str | None
) -> dict[str, Any]:
    os.dup2(2, 1)  # standard output is for the result
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if name == "ppo" and ppo_site:
        sys.path.insert(0, ppo_site)
    if torch.cuda.is_available() and workload.memory_gib:
        total_bytes = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(workload.memory_gib * 2**30 / total_bytes)
    from scripts.benchmark import ours, peers

    adapter_count = 1 if name in PEERS or name.endswith("one-slot") else workload.slots
    if name in OURS:
        scope = name.partition("-")[0]
        route = "hyper" if name.endswith("hyper") else "grid"
        steps = ours.StepTimer(workload, directory, scope, route, adapter_count).time_steps()
    elif name == "ppo":
        steps = peers.time_ppo(workload, directory)
    else:
        steps = peers.time_grpo(workload, directory, name)
    result = summarize_steps(steps, workload, adapter_count)
    return result | ({"trl": version("trl")} if name in PEERS else {})


def compare_trainers(workload: Workload, names: list[str], ppo_site: str | None) -> dict[str, Any]:
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as directory:
        workload.write_inputs(Path(directory))
        for name in names:
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                future = pool.submit(time_trainer, name, workload, Path(directory), ppo_site)
                try:
                    results[name] = future.result()
                except Exception as error:  # a peer may be missing, or run out of memory
                    results[name] = {"error": f"{type(error).__name__}: {error}"}
            print(name, results[name], file=sys.stderr)
    seconds = {n: r["seconds_for_all_slots"] for n, r in results.items() if "error" not in r}
    fastest = min(seconds.keys() & PEERS, key=seconds.__getitem__, default=None)
    return {
        "workload": workload.model_dump(),
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else platform.machine(),
        "threads": torch.get_num_threads(),
        "versions": {
            name: version(name) for name in ("pareto-align", "torch", "transformers", "peft")
        },
        "trainers": results,
        "fastest_peer": fastest,
        "speedups": {n: seconds[fastest] / s for n, s in seconds.items() if fastest and n in OURS},
    }


def main() -> int:
    parser = Workload.make_parser(__doc__)
    parser.add_argument(
        "--trainers",
        nargs="+",
        choices=OURS + PEERS,
        default=OURS + PEERS,
        help="Trainers to time.",
    )
    parser.add_argument(
        "--ppo-site", help="A directory from `pip install --no-deps --target DIR trl==1.12.0`."
    )
    arguments = parser.parse_args()
    workload = Workload.model_validate(vars(arguments))
    result = compare_trainers(workload, arguments.trainers, arguments.ppo_site)
    print(json.dumps(result, indent=1))
    return any("error" in result["trainers"].get(name, {}) for name in OURS)


if __name__ == "__main__":
    sys.exit(main())
