import json

import pytest
import torch

import align
from scripts.tiny_architectures import save_tiny_architecture
from tests import letter_count_task
from tests.utils import read_exported_weights, run_command, run_export, run_training


@pytest.mark.parametrize("scope", ["all", "response"])
def test_both_backends_train_the_same_adapters(config_file, tmp_path, scope):
    path = config_file(lora={"scope": scope}, ppo={"batch_size": 16, "minibatch_size": 16})
    for backend in ("packed", "padded"):
        run_training(path, "--runtime.backend", backend, "--output_dir", tmp_path / backend)
    packed, padded = (read_exported_weights(tmp_path / name) for name in ("packed", "padded"))

    torch.testing.assert_close(padded, packed, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "route", "scope", "backend"),
    [
        ("lfm2", "hyper", "all", "padded"),
        ("qwen3_5_text", "grid", "response", "padded"),
        ("gpt2", "hyper", "response", "packed"),
    ],
)
def test_other_architectures_train_evaluate_export_and_generate(
    tmp_path, capsys, model_type, route, scope, backend
):
    model = save_tiny_architecture(tmp_path / "model", model_type)
    path = letter_count_task.write_config(tmp_path, model, route, scope)
    settings = "ppo.batch_size=2 ppo.minibatch_size=2 ppo.calibration_size=8 ppo.max_new_tokens=4"
    settings += " front.slots=2 front.steps_per_round=1 data.eval_size=4"
    settings += " objectives.count_e.scale=1 objectives.count_t.scale=1"
    flags = [f"--{setting}" for setting in settings.split()]
    assert f"with the {backend} back end" in run_command(capsys, "train", path, *flags)
    run = tmp_path / "run"
    run_command(capsys, "eval", run, "--position", 0.3)
    export = run_export(run, "--position", 0.3)
    sources = letter_count_task.SOURCES[:3]

    assert json.loads((export / "adapter_config.json").read_text())["target_modules"]
    assert align.load(run).generate(
        sources, position=0.3, temperature=0
    ) == letter_count_task.generate_with_peft(export, sources, 4)
