import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

from align.cli import main
from align.lora.interpolation import compute_interpolation_weights, interpolate_adapters
from align.lora.weights import LoRAWeights
from align.pareto.rays import lattice
from align.run.trained_front import TrainedFront
from tests import exact_model
from tests.utils import read_front, run_export, run_training


def compute_peft_deltas(model, adapter):
    """Return all of an adapter's ΔW, as stock PEFT computes them."""
    peft_model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(model), adapter
    )
    layers = [layer for layer in peft_model.modules() if isinstance(layer, peft.tuners.lora.Linear)]
    return torch.cat([layer.get_delta_weight("default").flatten() for layer in layers])


@pytest.fixture(scope="module")
def grid_run(tmp_path_factory, exact_model_directory):
    directory = tmp_path_factory.mktemp("grid")
    return run_training(
        exact_model.write_config(directory, exact_model_directory, front={"steps_per_round": 5})
    )


def test_interpolation_averages_deltas_not_factors():
    lora_a = torch.randn(1, 2, 5)
    lora_b = torch.randn(1, 3, 2)
    interpolated = interpolate_adapters(
        [{"layer": LoRAWeights(lora_a, lora_b)}, {"layer": LoRAWeights(-lora_a, -lora_b)}],
        [0.5, 0.5],
    )["layer"]

    torch.testing.assert_close(interpolated.lora_b_SOR @ interpolated.lora_a_SRI, lora_b @ lora_a)


@pytest.mark.parametrize(("objective_count", "slot_count", "step"), [(2, 5, 1 / 4), (3, 10, 1 / 3)])
def test_interpolation_weights_use_neighboring_slots(objective_count, slot_count, step):
    grid = lattice(objective_count, slot_count)
    for preference in np.random.default_rng(0).dirichlet(np.ones(objective_count), 20):
        weights_S = compute_interpolation_weights(grid, preference)

        assert weights_S @ grid == pytest.approx(preference)
        assert np.abs(grid[weights_S > 0] - preference).max() <= step
    assert compute_interpolation_weights(grid, grid[2]).tolist() == np.eye(slot_count)[2].tolist()


def test_grid_export_interpolates_neighbors_exactly(grid_run, exact_model_directory):
    left, right = read_front(grid_run)["points"][1:3]
    deltas = [
        compute_peft_deltas(exact_model_directory, grid_run / point["adapter"])
        for point in (left, right)
    ]
    weight = 0.75 * left["preference"]["count_b"] + 0.25 * right["preference"]["count_b"]
    by_preference = run_export(
        grid_run, "--preference", f"count_b={10 * weight}, count_a={10 - 10 * weight}"
    )
    by_position = run_export(
        grid_run, "--position", 0.75 * left["position"] + 0.25 * right["position"]
    )

    assert (deltas[0] - deltas[1]).abs().max() > 1e-3
    for directory in (by_preference, by_position):
        torch.testing.assert_close(
            compute_peft_deltas(exact_model_directory, directory),
            0.75 * deltas[0] + 0.25 * deltas[1],
        )
        assert json.loads((directory / "adapter_config.json").read_text())["r"] == 16


def test_merged_export_matches_adapter_export(grid_run, exact_model_directory):
    adapter, merged = (run_export(grid_run, "--position", 0.1, *flag) for flag in ([], ["--merge"]))
    expected = exact_model.compute_exact_logprobs(exact_model_directory, ["abc"], adapter)

    assert exact_model.compute_exact_logprobs(merged, ["abc"]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("scope", ["all", "response"])
def test_moved_hyper_run_exports_its_listed_points(
    config_file, exact_model_directory, tmp_path, scope
):
    overrides = {"lora": {"scope": scope}}
    if scope == "all":
        overrides["model"] = {
            "adapter": exact_model.save_initial_adapter(tmp_path / "start", exact_model_directory)
        }
    run = run_training(config_file(front={"route": "hyper", "steps_per_round": 5}, **overrides))
    exact_evaluator = exact_model.ExactEvaluator(shutil.move(run, tmp_path / "moved"))
    shutil.rmtree(tmp_path / "start", ignore_errors=True)
    point = exact_evaluator.front["points"][1]
    listed = exact_evaluator.compute_adapter_logprobs(point["adapter"])

    assert TrainedFront(exact_evaluator.run).get_preference_at(1 / 3) == pytest.approx(
        list(point["preference"].values())
    )
    assert exact_evaluator.compute_adapter_logprobs(
        run_export(exact_evaluator.run, "--position", 1 / 3)
    ) == pytest.approx(listed, abs=1e-4)
    assert (
        exact_model.compute_kl(exact_evaluator.compute_adapter_logprobs("adapters/slot-3"), listed)
        > 0.01
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--preference count=1", "Did you mean count_"),
        ("--preference count_a=-1,count_b=2", "count_a=-1.0 is not a valid weight"),
        ("--preference count_a=nan", "is not a valid weight"),
        ("--preference count_a=0", "a weight above 0"),
        ("--preference count_a=1,count_a=2", "repeats an objective"),
        ("--preference 0.3,0.7", "Write it like"),
        ("--position 1.5", "from 0 to 1"),
        ("--position 0.5 --to {run}", "is not empty"),
    ],
)
def test_export_rejects_invalid_flags_and_writes_nothing(
    grid_run, tmp_path, capsys, flags, message
):
    arguments = ["export", str(grid_run), "--to", str(tmp_path / "out")]

    assert main(arguments + flags.format(run=grid_run).split()) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
