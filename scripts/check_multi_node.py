"""Trains a tiny sharded model in two network namespaces, as on two machines, and injects faults.

    python -m scripts.check_multi_node [--timeout SECONDS]

It needs Linux, root and iproute2. The namespaces are linked only to each other, and are removed.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from safetensors.torch import load_file

from align.cli import run_with_exit_status
from align.cli.options import disable_library_logging
from align.errors import UserError
from align.recipe import load_config
from align.run.directory import RunDirectory
from align.training.loop import train
from align.utils.files import to_json, write_jsonl
from scripts.random_models import read_sample_sources, save_policy

ADDRESSES = "192.0.2.1", "192.0.2.2"  # reserved for documentation
INTERFACE = "veth0"
LAUNCH_TIMEOUT_SECONDS = 600
EXIT_SECONDS = 15  # for the checkpoint, and for the process and its launcher to exit
STEPS_BEFORE_FAULT = 2
TOLERANCE = 1e-4
EXPECTED_MESSAGE = "error: another process exited, is unreachable, or did not respond"


class Node(NamedTuple):
    launcher: psutil.Popen
    log_path: Path


def hash_text(completions: list[str], **_: Any) -> list[float]:
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]


def count_characters(completions: list[str], **_: Any) -> list[float]:
    return [len(text) for text in completions]


def write_config(directory: Path, timeout_seconds: float) -> Path:
    """The ranks get 3 and 2 prompts of uneven length, whose completions stop at different steps."""
    sources = enumerate(read_sample_sources()[:60])
    write_jsonl(directory / "posts.jsonl", ({"prompt": s[: 30 + 4 * i]} for i, s in sources))
    sizes = {"batch_size": 5, "minibatch_size": 5, "calibration_size": 9, "max_new_tokens": 8}
    settings = {
        "output_dir": str(directory / "run"),
        "model": {"name": save_policy(directory / "model", "tiny", initializer_range=0.2)},
        "data": {"train": "posts.jsonl", "eval_size": 7},
        "objectives": {
            name: {"type": "python", "function": f"{Path(__file__).resolve()}:{name}"}
            for name in ("hash_text", "count_characters")
        },
        "ppo": sizes | {"stop": ["o"], "epochs": 1},
        "front": {"slots": 2, "warmup_steps": 4, "rounds": 3, "steps_per_round": 4},
        "runtime": {"collective_timeout_minutes": timeout_seconds / 60, "micro_batch_tokens": 256},
    }
    (directory / "front.yaml").write_text(to_json(settings))
    return directory / "front.yaml"


def run_ip(arguments: str) -> None:
    result = subprocess.run(["ip", *arguments.split()], capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"`ip {arguments}` failed: {result.stderr.strip()}. Run this as root.")


@contextmanager
def create_namespaces() -> Iterator[list[str]]:
    names = [f"align-{os.getpid()}-{rank}" for rank in range(2)]
    with ExitStack() as stack:
        for name in names:
            run_ip(f"netns add {name}")
            stack.callback(run_ip, f"netns delete {name}")
        run_ip(f"-n {names[0]} link add {INTERFACE} type veth peer {INTERFACE} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            run_ip(f"-n {name} address add {address}/30 dev {INTERFACE}")
            run_ip(f"-n {name} link set lo up")
            run_ip(f"-n {name} link set {INTERFACE} up")
        yield names


@contextmanager
def launch_nodes(namespaces: list[str], config_path: Path) -> Iterator[list[Node]]:
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": INTERFACE}
    flags = (
        "--use_fsdp --fsdp_version 2 --num_machines 2 --num_processes 2 --same_network "
        f"--main_process_ip {ADDRESSES[0]} --main_process_port 29500"
    )
    with ExitStack() as stack:
        nodes = []
        for rank, namespace in enumerate(namespaces):
            command = ["ip", "netns", "exec", namespace, sys.executable, "-m"]
            command += ["accelerate.commands.launch", f"--machine_rank={rank}", *flags.split()]
            command += ["-m", "align", "train", str(config_path)]
            log_path = config_path.with_name(f"rank-{rank}.log")
            with log_path.open("w") as log:
                launcher = psutil.Popen(command, env=environment, stdout=log, stderr=log)
            nodes.append(Node(launcher, log_path))
            stack.callback(kill_node, nodes[-1])
        yield nodes


def kill_node(node: Node) -> None:
    if node.launcher.poll() is None:
        for process in (*node.launcher.children(recursive=True), node.launcher):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        node.launcher.wait()


def require_condition(condition: bool, description: str, nodes: list[Node]) -> None:
    if not condition:
        logs = (f"{node.log_path.name}:\n{node.log_path.read_text()}" for node in nodes)
        raise UserError("\n".join([f"expected {description}.", *logs]))


def wait_until(is_done: Callable[[], bool], timeout_seconds: float) -> bool:
    deadline = time.monotonic() + timeout_seconds
    while not is_done() and time.monotonic() < deadline:
        time.sleep(0.05)
    return is_done()


def count_running(nodes: list[Node]) -> int:
    return sum(node.launcher.poll() is None for node in nodes)


def wait_for_steps(nodes: list[Node]) -> None:
    def has_trained() -> bool:
        return nodes[0].log_path.read_text().count("\nstep ") >= STEPS_BEFORE_FAULT

    wait_until(lambda: has_trained() or count_running(nodes) < len(nodes), LAUNCH_TIMEOUT_SECONDS)
    require_condition(has_trained(), f"{STEPS_BEFORE_FAULT} training steps", nodes)


def check_failure(nodes: list[Node], fault: str, timeout: float) -> None:
    start_time = time.monotonic()
    has_exited = wait_until(lambda: not count_running(nodes), timeout + EXIT_SECONDS)
    require_condition(has_exited, f"every launcher to exit after {fault}", nodes)
    for node in nodes:
        has_message = EXPECTED_MESSAGE in node.log_path.read_text()
        require_condition(
            has_message and node.launcher.poll() != 0, f"an error after {fault}", nodes
        )
    print(f"After {fault}: exited with the error message in {time.monotonic() - start_time:.1f} s")


def read_adapters(run: RunDirectory) -> torch.Tensor:
    paths = sorted(run.adapters_directory.glob("*/adapter_model.safetensors"))
    return torch.cat([tensor.flatten() for path in paths for tensor in load_file(path).values()])


def check_multi_node(directory: Path, timeout: float) -> None:
    config_path = write_config(directory, timeout)
    with create_namespaces() as namespaces:
        for rank in (1, 0):
            with launch_nodes(namespaces, config_path) as nodes:
                wait_for_steps(nodes)
                kill_node(nodes[rank])
                check_failure([nodes[1 - rank]], f"SIGKILL of rank {rank}", timeout)
            step_count = RunDirectory(directory / "run").count_saved_steps()
            require_condition(step_count >= STEPS_BEFORE_FAULT, "a checkpoint", nodes)
        with launch_nodes(namespaces, config_path) as nodes:
            wait_for_steps(nodes)
            run_ip(f"-n {namespaces[1]} link set {INTERFACE} down")
            check_failure(nodes, "a link failure", timeout)
        run_ip(f"-n {namespaces[1]} link set {INTERFACE} up")
        with launch_nodes(namespaces, config_path) as nodes:
            wait_until(lambda: not count_running(nodes), LAUNCH_TIMEOUT_SECONDS)
            require_condition(
                all(node.launcher.poll() == 0 for node in nodes), "exit status 0", nodes
            )
    require_condition(
        "Resuming after step" in nodes[0].log_path.read_text(), "a resumed run", nodes
    )
    with redirect_stdout(io.StringIO()):
        train(load_config(config_path, {"output_dir": str(directory / "single")}))
    actual, expected = (read_adapters(RunDirectory(directory / n)) for n in ("run", "single"))
    difference = float((actual - expected).abs().max())
    require_condition(
        difference <= TOLERANCE, f"equal adapters, but they differ by {difference:.1e}", []
    )
    print(f"Resumed to the end: the adapters differ from one process's by at most {difference:.1e}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--timeout", type=float, default=30, help="of a collective, in seconds")
    arguments = parser.parse_args()
    disable_library_logging()
    with tempfile.TemporaryDirectory() as directory:
        return run_with_exit_status(lambda: check_multi_node(Path(directory), arguments.timeout))


if __name__ == "__main__":
    sys.exit(main())
