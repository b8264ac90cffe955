import json
import re
import shutil

import peft
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

import align
from align.exporter import exporter
from align.lora import peft_files
from align.utils.files import read_jsonl
from tests import exact_model, letter_count_task
from tests.utils import read_front, run_command, run_export, run_training


@pytest.mark.parametrize(("scope", "flags"), [("all", []), ("all", ["--merge"]), ("response", [])])
def test_model_card_example_runs_and_export_has_no_local_paths(
    trained_run, monkeypatch, capsys, scope, flags
):
    run = trained_run("grid", "response") if scope == "response" else trained_run()
    directory = run_export(run, "--slot", 1, *flags)
    card = (directory / "README.md").read_text()
    record = (directory / "pareto_align.json").read_text()
    monkeypatch.chdir(directory)
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], namespace := {})

    assert namespace["prompt"] == letter_count_task.TEMPLATE.format(post="...")
    assert 0 < len(namespace["ids"]) <= 10
    assert json.loads(record)["measured"][1]["scores"] == read_front(run)["points"][1]["scores"]
    assert "not measured" not in card
    assert ("vLLM" in card) == (scope == "response")
    assert str(run.parents[1]) not in card + record
    generation = transformers.GenerationConfig.from_pretrained(directory)
    assert (generation.top_k, generation.do_sample, generation.max_new_tokens) == (0, True, 10)


def test_interpolated_point_is_marked_unmeasured(trained_run):
    slots = read_front(trained_run())["points"]
    directory = run_export(
        trained_run(), "--position", (slots[0]["position"] + slots[1]["position"]) / 2
    )
    record = json.loads((directory / "pareto_align.json").read_text())

    assert "This preference was not measured itself" in (directory / "README.md").read_text()
    assert [point["name"] for point in record["measured"]] == ["reference", "slot-0", "slot-1"]


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_export_with_keys_unknown_to_peft_is_discarded(trained_run, tmp_path, monkeypatch, capsys):
    def save_under_other_keys(directory, adapter, *rest):
        renamed = {name.replace("layers.", "layers.9"): lora for name, lora in adapter.items()}
        return peft_files.save_adapter(directory, renamed, *rest)

    monkeypatch.setattr(exporter, "save_adapter", save_under_other_keys)
    arguments = "export", trained_run(), "--slot", 0, "--to", tmp_path / "out"

    assert "log-probabilities differ from the reloaded policy's" in run_command(
        capsys, *arguments, status=2
    )
    assert not list(tmp_path.iterdir())


def test_corrupt_adapter_error_names_file(run_copy, tmp_path, capsys):
    (run_copy / "adapters/slot-0/adapter_model.safetensors").write_bytes(b"oops")
    message = run_command(
        capsys, "export", run_copy, "--slot", 0, "--to", tmp_path / "out", status=2
    )

    assert "slot-0/adapter_model.safetensors is missing or corrupt" in message


def test_export_includes_initial_adapter_from_earlier_run(
    config_file, exact_model_directory, tmp_path
):
    exact_model.save_initial_adapter(tmp_path / "start", exact_model_directory)
    path = config_file(model={"adapter": "start"})
    first = run_training(path)
    run_training(
        path, "--model.adapter", first / "adapters/slot-0", "--output_dir", tmp_path / "second"
    )
    exact = exact_model.ExactEvaluator(tmp_path / "second")
    (exact.run / "heldout.jsonl").unlink()
    directory = run_export(exact.run, "--slot", 3)

    assert exact.compute_adapter_logprobs(directory) == pytest.approx(
        exact.compute_adapter_logprobs("adapters/slot-3"), abs=1e-4
    )
    assert len({file.stat().st_mode for file in directory.iterdir()}) == 1

    convert_to_format_1(first)
    shutil.rmtree(tmp_path / "start")  # a plain LoRA is saved completely in any format
    run_export(first, "--slot", 0)


def test_bfloat16_run_learns_and_export_is_verified_in_float32(tmp_path, tiny_model, capsys):
    path = letter_count_task.write_config(tmp_path, tiny_model, "grid", "response")
    assert "in torch.bfloat16" in run_command(capsys, "train", path, "--runtime.dtype", "bfloat16")
    run = tmp_path / "run"
    first, *_, last = (point["scores"] for point in read_front(run)["points"])
    directory = run_export(run, "--slot", 0)
    record = json.loads((directory / "pareto_align.json").read_text())

    assert first["count_e"] > last["count_e"]
    assert first["count_t"] < last["count_t"]
    assert record["logit_gap"] < 1e-4 < record["trainer_gap"] < 1
    card = (directory / "README.md").read_text()
    assert f"within {record['trainer_gap']:.1g} nats of the trainer's" in card
    assert align.load(run).policy.head_VW.dtype == torch.bfloat16


def test_adapter_that_differs_from_trained_policy_is_not_exported(run_copy, tmp_path, capsys):
    shutil.copytree(run_copy / "adapters/slot-1", run_copy / "adapters/slot-0", dirs_exist_ok=True)
    arguments = "export", run_copy, "--slot", 0, "--to", tmp_path / "out"

    assert "slot 0 differs from the trained policy" in run_command(capsys, *arguments, status=2)


def test_changed_base_weights_are_not_exported(run_copy, tiny_model, tmp_path, capsys):
    weights_path = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    weights = load_file(weights_path)
    weights["model.norm.weight"] = weights["model.norm.weight"] * 1.1
    save_file(weights, weights_path, {"format": "pt"})
    settings = yaml.safe_load((run_copy / "config.yaml").read_text())
    settings["model"]["name"] = str(weights_path.parent)
    (run_copy / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    arguments = "export", run_copy, "--slot", 0, "--to", tmp_path / "out"

    assert "Restore the weights of model.name" in run_command(capsys, *arguments, status=2)


def test_error_on_longest_prompt_alone_is_not_exported(run_copy, tmp_path, capsys):
    record = load_file(run_copy / "verification.safetensors")
    record["logprobs"] = record["logprobs"] - torch.tensor([[0], [0.01]])
    save_file(record, run_copy / "verification.safetensors")
    prompts = align.load(run_copy).encode_examples(read_jsonl(run_copy / "heldout.jsonl"))
    arguments = "export", run_copy, "--slot", 0, "--to", tmp_path / "out"

    assert len(record["longest_prompt"]) >= max(len(prompt.token_ids_T) for prompt in prompts)
    assert "trained policy by 0.01 nats" in run_command(capsys, *arguments, status=2)


def convert_to_format_1(run):
    (run / "verification.safetensors").unlink()
    (run / "front.json").write_text(json.dumps(read_front(run) | {"format_version": 1}))


@pytest.mark.filterwarnings("ignore:.*changes the base weights")
def test_export_from_pissa_adapter_is_the_trained_policy(
    config_file, exact_model_directory, tmp_path, capsys
):
    model = transformers.AutoModelForCausalLM.from_pretrained(exact_model_directory)
    lora_config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights="pissa")
    peft.get_peft_model(model, lora_config).save_pretrained(tmp_path / "start")
    front = {"slots": 2, "warmup_steps": 0, "rounds": 1, "steps_per_round": 1}
    path = config_file(model={"adapter": "start"}, ppo={"learning_rate": 1e-12}, front=front)
    exact = exact_model.ExactEvaluator(run_training(path))
    expected = exact.compute_adapter_logprobs(tmp_path / "start")
    format_1_run = shutil.copytree(exact.run, tmp_path / "format-1")
    convert_to_format_1(format_1_run)
    shutil.copytree(tmp_path / "start", format_1_run / "adapters/start", dirs_exist_ok=True)
    format_1_export = run_export(format_1_run, "--slot", 0)
    shutil.rmtree(tmp_path / "start")  # a format-2 run does not need it
    arguments = "export", format_1_run, "--slot", 0, "--to", tmp_path / "out"

    assert "a PiSSA or OLoRA adapter" in run_command(capsys, *arguments, status=2)
    assert "no record of the trainer's" in (format_1_export / "README.md").read_text()
    for directory in (run_export(exact.run, "--slot", 0), "adapters/slot-1", format_1_export):
        assert exact.compute_adapter_logprobs(directory) == pytest.approx(expected, abs=2e-3)
