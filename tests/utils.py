"""Test helpers that build small policies and run the commands."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from align.cli import main
from align.config.schema import ModelConfig, SamplingParams
from align.data.splits import load_splits
from align.engine.generator import BatchGenerator
from align.lora.weights import LoRAWeights, slice_adapters
from align.models.backends import create_policy
from align.models.device import DeviceConfig
from align.models.loader import load_base_model
from align.models.logprobs import compute_completion_logprobs, make_micro_batches
from align.recipe import load_config
from align.training.trainer import Trainer
from align.utils.distributed import DistributedContext

ROOT = Path(__file__).parents[1]
CPU = DeviceConfig(torch.device("cpu"), torch.float32)
INVOCATION = [1, 17, 18]
DESKTOP = {"width": 1280, "height": 800}
PHONE = {"width": 360, "height": 640}


def make_policy(model, scope="all", quantization=None, **device_config):
    device_config = replace(CPU, **device_config)
    base = load_base_model(ModelConfig(name=model, quantization=quantization), device_config.dtype)
    return create_policy(base, device_config, INVOCATION if scope == "response" else [])


def make_random_adapters(policy, slots, rank=2, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def make_factor(*shape):
        return (0.2 * torch.randn(slots, *shape, generator=generator)).to(
            policy.device_config.dtype
        )

    return {
        name: LoRAWeights(make_factor(rank, i), make_factor(o, rank))
        for name, (i, o) in policy.layer_sizes.items()
    }


def make_random_prompts(*lengths, seed=0):
    """Return prompts that share a prefix, like a system prompt, and end in the invocation."""
    rng = np.random.default_rng(seed)
    bodies = [np.append([7, 2, 9], rng.integers(20, 400, n))[: n - 3] for n in lengths]
    return [np.append(body, INVOCATION).astype(np.int32) for body in bodies]


def generate_completions(policy, adapters, prompts, seeds=None, paired=False, **sampling_params):
    seeds = np.arange(len(prompts)) if seeds is None else np.array(seeds)
    generator = BatchGenerator(policy, SamplingParams(**sampling_params))
    return generator.generate(adapters, prompts, policy.prefill({}, prompts), seeds, paired)


def get_completion_mask(output):
    return torch.arange(output.tokens_SBT.shape[2]) < output.lengths_SB[..., None]


def recompute_logprobs(policy, adapters, prompts, output, temperature=1.0, budget=10_000):
    """Return the sampled tokens' log-probabilities as the update computes them."""
    context = policy.prefill({}, prompts) if policy.invocation else prompts
    completions = output.tokens_SBT.numpy(), output.lengths_SB.numpy()
    logprobs = torch.zeros(output.tokens_SBT.shape)
    for slots, rows, batch in make_micro_batches(policy, context, *completions, budget):
        logprobs[slots, rows] = compute_completion_logprobs(
            policy, slice_adapters(adapters, slots), batch, temperature
        )
    return logprobs


def make_trainer(path, **overrides):
    config = load_config(path, overrides)
    return Trainer(config, load_splits(config.data), DistributedContext())


def run_training(path, *arguments):
    """Run `align train`, and return the run directory that `write_config` sets."""
    assert main(["train", str(path), *map(str, arguments)]) == 0
    return path.parent / "run"


def run_export(run, *arguments):
    """Run `align export`, and return the adapter directory."""
    directory = Path(tempfile.mkdtemp(dir=run.parent))
    assert main(["export", str(run), "--to", str(directory), *map(str, arguments)]) == 0
    return directory


def run_failing_command(capsys, path, *arguments):
    """Run `align train`, which must exit with status 2, and return its error message."""
    return run_command(capsys, "train", path, *arguments, status=2)


def run_command(capsys, *arguments, status=0):
    """Run a command, and return its stdout or, for a nonzero `status`, its stderr."""
    capsys.readouterr()
    assert main(list(map(str, arguments))) == status, capsys.readouterr().err
    captured = capsys.readouterr()
    return captured.err if status else captured.out


def read_front(run):
    return json.loads((run / "front.json").read_text())


def read_exported_weights(run):
    files = sorted(run.glob("adapters/slot-*/adapter_model.safetensors"))
    assert files
    return torch.cat([tensor.flatten() for file in files for tensor in load_file(file).values()])


def start_module(directory, *arguments, **environment):
    """Start a module in a subprocess."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | environment
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.Popen(command, cwd=directory, env=environment, **pipes)


def run_module(directory, *arguments, **environment):
    with start_module(directory, *arguments, **environment) as process:
        try:
            captured = process.communicate(timeout=300)
        finally:
            process.kill()
    return subprocess.CompletedProcess(arguments, process.returncode, *captured)


def run_two_processes(path, *arguments):
    return launch_two_processes(
        path.parent, "--multi_gpu", "-m", "align", "train", path, *arguments
    )


def launch_two_processes(directory, *arguments):
    """Run `accelerate launch` with `arguments`, on the CPU."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}"
    return run_module(
        directory,
        *["accelerate.commands.launch", *flags.split(), *arguments],
        ACCELERATE_USE_CPU="true",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )


def make_reward_overrides(function, objective="count_b"):
    """Return the flags that set `objective` to a function of tests/training/rewards.py."""
    return f"--objectives.{objective}.function", f"{ROOT}/tests/training/rewards.py:{function}"
