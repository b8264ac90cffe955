"""Multi-process training under `accelerate launch`."""

import pytest
import torch
from accelerate import PartialState

from align.utils.distributed import DistributedContext
from align.utils.loading import resolve_dtype
from tests.utils import (
    make_reward_overrides,
    read_exported_weights,
    run_failing_command,
    run_training,
    run_two_processes,
)

UNEVENLY_SHARDED_PPO = {"batch_size": 14, "minibatch_size": 7, "calibration_size": 9}


@pytest.mark.parametrize(
    ("route", "initial_world_size", "resumed_world_size"), [("grid", 2, 1), ("hyper", 1, 2)]
)
def test_adapters_are_independent_of_world_size_across_resume(
    config_file, tmp_path, route, initial_world_size, resumed_world_size
):
    groups = {"num_generations": 3, "advantage": "rloo"} if route == "hyper" else {}
    path = config_file(
        ppo=UNEVENLY_SHARDED_PPO | groups,
        front={"route": route, "rounds": 3},
        constraints={"count_b": {"at_least": 1}, "length": {"at_most": 2}} if groups else None,
    )
    run_training(path, "--output_dir", tmp_path / "single")
    initial_rounds = 2 if initial_world_size == 2 else 1
    for world_size, rounds in ((initial_world_size, initial_rounds), (resumed_world_size, 3)):
        if world_size == 1:
            run_training(path, "--front.rounds", rounds)
        else:
            result = run_two_processes(path, "--front.rounds", rounds)
            assert (result.returncode, result.stdout.count("Running on 2 × cpu")) == (0, 1), result

    actual = read_exported_weights(tmp_path / "run")
    expected = read_exported_weights(tmp_path / "single")
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_reward_exception_on_one_process_terminates_both(config_file):
    path = config_file(runtime={"collective_timeout_minutes": 120})
    result = run_two_processes(path, *make_reward_overrides("raise_timeout_on_second_process"))

    assert result.returncode != 0
    assert "the collective timeout is 2:00:00" in result.stderr


@pytest.mark.parametrize(("is_native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_emulated_bfloat16_is_not_the_default(monkeypatch, is_native, dtype):
    def is_supported(including_emulation=True):
        return is_native or including_emulation

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", is_supported)

    assert resolve_dtype(torch.device("cuda")) == dtype
    assert resolve_dtype(torch.device("cuda"), "bfloat16") == torch.bfloat16


def test_cpu_is_used_in_place_of_mps(monkeypatch):
    monkeypatch.setattr(PartialState, "_shared_state", {})
    monkeypatch.setattr(PartialState, "default_device", torch.device("mps"))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)

    assert DistributedContext().device.type == "cpu"


def test_unconnected_processes_are_an_error(config_file, capsys, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")

    assert "did not connect" in run_failing_command(capsys, config_file())
