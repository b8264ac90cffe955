"""Two CPU processes with an FSDP2-sharded base model, under `accelerate launch`."""

import json
import re

import pytest
import torch
import yaml
from safetensors.torch import load_file

from scripts.tiny_architectures import save_tiny_architecture
from tests import letter_count_task
from tests.utils import (
    launch_two_processes,
    make_reward_overrides,
    read_exported_weights,
    read_front,
    run_export,
    run_failing_command,
    run_training,
)

# What `accelerate config` writes for FSDP2 with its default answers.
ACCELERATE_CONFIG = {
    "compute_environment": "LOCAL_MACHINE",
    "distributed_type": "FSDP",
    "mixed_precision": "no",
    "num_machines": 1,
    "fsdp_config": {
        "fsdp_version": 2,
        "fsdp_activation_checkpointing": False,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_cpu_ram_efficient_loading": True,
        "fsdp_offload_params": False,
        "fsdp_reshard_after_forward": True,
        "fsdp_state_dict_type": "SHARDED_STATE_DICT",
    },
}
# The processes get 2 and 1 prompts of different lengths, whose completions stop at different steps.
UNEVEN_SETTINGS = (
    "ppo.batch_size=3 ppo.minibatch_size=3 ppo.calibration_size=7 ppo.max_new_tokens=5 "
    'ppo.stop=["o","a"] ppo.epochs=1 ppo.learning_rate=1e-3 runtime.micro_batch_tokens=100 '
    "front.slots=2 front.steps_per_round=1 data.eval_size=7 "
    "objectives.count_e.scale=1 objectives.count_t.scale=1"
)
GROUPS = "ppo.num_generations=2 ppo.advantage=rloo"
CHECKPOINTING = "runtime.activation_checkpointing=true"
ONE_HELDOUT_PROMPT = "data.eval_size=1"  # so the second process has none
# The model type, route, scope and further settings.
CASES = {
    "packed-all": ("qwen3", "grid", "all", f"{GROUPS} {CHECKPOINTING}"),
    "packed-response": ("gpt2", "hyper", "response", ""),
    "padded-all": ("qwen3", "hyper", "all", f"{GROUPS} runtime.backend=padded"),
    "padded-response": ("lfm2", "grid", "response", f"{CHECKPOINTING} {ONE_HELDOUT_PROMPT}"),
}
RESUMED_ON_ONE, RESUMED_ON_TWO = "packed-response", "padded-all"
REFUSED_SETTINGS = "runtime.compile=true", "runtime.fused_kernels=true", "model.quantization=nf4"


@pytest.fixture(scope="module")
def sharded_runs(tmp_path_factory):
    """Return each case's config path and flags, and each command's exit status and output."""
    root = tmp_path_factory.mktemp("sharded")
    arguments = {}
    for name, (model_type, route, scope, settings) in CASES.items():
        model = save_tiny_architecture(root / name / "model", model_type)
        path = letter_count_task.write_config(root / name, model, route, scope)
        flags = [f"--{setting}" for setting in f"{UNEVEN_SETTINGS} {settings}".split()]
        arguments[name] = [path, *flags, *make_reward_overrides("hash_text", "count_t")]
    run_training(*arguments[RESUMED_ON_TWO], "--front.rounds=1")
    commands = {name: ["train", *map(str, values)] for name, values in arguments.items()}
    commands[RESUMED_ON_ONE].append("--front.rounds=1")
    for setting in REFUSED_SETTINGS:
        commands[setting] = [*commands["packed-all"], f"--{setting}", f"--output_dir={setting}"]
    (root / "commands.json").write_text(json.dumps(commands))
    (root / "accelerate.yaml").write_text(yaml.safe_dump(ACCELERATE_CONFIG))

    result = launch_two_processes(
        root,
        "--config_file=accelerate.yaml",
        "-m",
        "tests.training.sharded_worker",
        "commands.json",
    )

    assert result.returncode == 0, result.stderr
    return arguments, json.loads((root / "results-0.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_sharded_run_gives_the_adapters_of_one_process(sharded_runs, tmp_path, name):
    arguments, results = sharded_runs
    status, output = results[name]
    assert status == 0, output
    assert f"with the {name.split('-')[0]} back end" in output
    assert ("Resuming after step 2" in output) == (name == RESUMED_ON_TWO)
    run = run_training(*arguments[name])  # only RESUMED_ON_ONE has a round left
    run_training(*arguments[name], "--output_dir", tmp_path)

    actual, expected = read_exported_weights(run), read_exported_weights(tmp_path)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    scores = [[point["scores"] for point in read_front(r)["points"]] for r in (run, tmp_path)]
    assert scores[0] == scores[1]


def test_each_process_holds_half_of_the_layers(sharded_runs):
    arguments, results = sharded_runs
    weights = load_file(arguments["packed-all"][0].parent / "model/model.safetensors")
    layer_bytes = sum(w.nbytes for key, w in weights.items() if ".layers." in key and w.ndim > 1)
    expected = 1 - layer_bytes / 2 / sum(weight.nbytes for weight in weights.values())

    assert re.search(rf"this process holds .* \({expected:.0%}\)", results["packed-all"][1])


def test_sharded_run_exports_on_one_process(sharded_runs):
    """The export checks PEFT's log-probabilities against those of the sharded model."""
    run = sharded_runs[0]["packed-all"][0].parent / "run"

    assert (run_export(run, "--position", 0) / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("setting", REFUSED_SETTINGS)
def test_unimplemented_setting_is_refused_when_sharded(sharded_runs, setting):
    status, output = sharded_runs[1][setting]

    assert status == 2
    assert f"{setting} is not implemented for a sharded base model" in output


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("FSDP_VERSION", "1", "--fsdp_version 2"),
        ("ACCELERATE_USE_DEEPSPEED", "true", "use_deepspeed is not implemented"),
        ("ACCELERATE_USE_PARALLELISM_CONFIG", "true", "use_parallelism_config is not implemented"),
        ("ACCELERATE_DYNAMO_BACKEND", "INDUCTOR", "dynamo_backend=INDUCTOR is not implemented"),
        ("FSDP_OFFLOAD_PARAMS", "true", "fsdp_offload_params=true is not implemented"),
        ("FSDP_RESHARD_AFTER_FORWARD", "false", "fsdp_reshard_after_forward=false"),
        ("FSDP_AUTO_WRAP_POLICY", "SIZE_BASED_WRAP", "fsdp_auto_wrap_policy=SIZE_BASED_WRAP"),
        ("FSDP_ACTIVATION_CHECKPOINTING", "true", "set runtime.activation_checkpointing=true"),
    ],
)
def test_unimplemented_launch_option_is_refused(
    config_file, capsys, monkeypatch, variable, value, expected
):
    environment = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"} | {variable: value}
    for item in environment.items():
        monkeypatch.setenv(*item)

    assert expected in run_failing_command(capsys, config_file())
