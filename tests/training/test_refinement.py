"""`front.init_from` starts a run at a finished run's front."""

import shutil

import numpy as np
import pytest
import torch

from align.run.trained_front import TrainedFront
from tests.exact_model import save_initial_adapter
from tests.utils import read_front, run_failing_command, run_training

PPO = {"batch_size": 8, "minibatch_size": 8, "calibration_size": 16, "learning_rate": 1e-2}
# At this rate, the weights stay where they start.
FROZEN_FLAGS = "--ppo.learning_rate", 1e-12, "--front.rounds", 1, "--seed", 1


def compute_deltas(front, preference_K):
    layers = sorted(front.build_adapter(preference_K).items())
    return torch.cat([(lora_b @ lora_a).flatten() for _, (lora_a, lora_b) in layers])


def assert_same_deltas(actual, expected, preferences_SK):
    for preference_K in preferences_SK:
        expected_deltas = compute_deltas(expected, preference_K)
        assert expected_deltas.abs().max() > 1e-2
        torch.testing.assert_close(
            compute_deltas(actual, preference_K), expected_deltas, atol=1e-4, rtol=0
        )


def test_grid_gains_slots_and_keeps_reference_policy_and_calibration(
    config_file, exact_model_directory, tmp_path, capsys
):
    adapter = save_initial_adapter(tmp_path / "adapter", exact_model_directory)
    path = config_file(ppo=PPO, front={"slots": 3, "wait_for_ends": False, "damping": 1.0})
    source_path = tmp_path / "source"
    constraint = "--constraints.length.at_most", 1.5
    run_training(path, "--output_dir", source_path, "--model.adapter", adapter, *constraint)
    shutil.rmtree(source_path / "checkpoints")
    init_flags = "--front.init_from", source_path, "--front.slots", 5, *constraint
    run = run_training(path, *init_flags, *FROZEN_FLAGS)
    source, refined = TrainedFront(source_path), TrainedFront(run)

    assert source.slots_SK[1, 0] != pytest.approx(0.5, abs=1e-2)
    assert refined.slots_SK[::2] == pytest.approx(source.slots_SK, abs=1e-4)
    assert_same_deltas(refined, source, source.slots_SK)
    assert (refined.config.model.adapter, refined.front.steps) == (adapter, 2)
    assert refined.front.means == source.front.means
    multipliers = (np.array(f.front.multipliers["length.at_most"]) for f in (source, refined))
    assert (next(multipliers) < next(multipliers)[::2]).all()  # it is still violated

    for flags, message in [
        (("--lora.rank", 4), "was trained with lora.rank=8, not 4"),
        (("--front.route", "hyper"), "front.route=grid, not hyper"),
        (("--front.warmup_steps", 3), "which front.init_from replaces"),
        (("--front.init_from", tmp_path), "is not a finished run"),
        (("--output_dir", source_path), "Choose another output_dir"),
    ]:
        arguments = *init_flags, "--output_dir", tmp_path / "other", *flags
        assert message in run_failing_command(capsys, path, *arguments)

    shutil.rmtree(source_path)  # a resumed run does not read it
    run_training(path, *init_flags, *FROZEN_FLAGS, "--front.rounds", 2)
    assert read_front(run)["steps"] == 4


def test_hyper_run_continues_on_either_route(config_file, tmp_path):
    path = config_file(ppo=PPO)
    source_path = tmp_path / "source"
    run_training(path, "--output_dir", source_path, "--front.route", "hyper")
    source = TrainedFront(source_path)

    for route, flags in [
        ("hyper", ("--front.route", "hyper", "--ppo.hyper_learning_rate", 1e-12)),
        ("grid", ("--front.route", "grid")),
    ]:
        flags = *flags, "--front.init_from", source_path, "--output_dir", tmp_path / route
        run_training(path, *flags, *FROZEN_FLAGS)
        refined = TrainedFront(tmp_path / route)
        assert refined.config.front.route == route
        assert_same_deltas(refined, source, refined.slots_SK)
