"""Format-1 runs that earlier releases wrote open in every command.

The runs in fixtures/format-1 are as they were written, with relative paths, and without their
reports, plots and older checkpoints. Never regenerate them.

    run             grid route, finished, written by the first release
    hyper-run       hyper route with response scope, finished and evaluated, written by 0.3.0
    unfinished-run  grid route, stopped by SIGTERM after step 7 of 11, in round 2, written by 0.3.0
    expected        0.3.0's outputs: hyper-run at position 0.3, and unfinished-run uninterrupted
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import align
from align.cli import main
from align.errors import UserError
from align.recipe import load_config
from align.run.directory import RunDirectory
from align.utils.files import read_jsonl
from tests.utils import read_exported_weights, read_front, run_command, run_training

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/format-1"
EXPECTED_DIRECTORY = FIXTURE_DIRECTORY / "expected"
FINISHED_RUNS = ["run", "hyper-run"]


@pytest.fixture
def run(request, tmp_path, monkeypatch):
    """A writable copy of the run that the indirect parameter names; by default, the grid run."""
    directory = shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "old")
    monkeypatch.chdir(directory)
    return directory / getattr(request, "param", "run")


def read_evaluation(run):
    return json.loads((run / "evaluation.json").read_text())


def read_checkpoint_keys(run):
    """Return the tensor keys and the JSON keys of the run's latest checkpoint."""
    with safe_open(max(run.glob("checkpoints/step-*.safetensors")), "pt") as file:
        return set(file.keys()), set(json.loads(file.metadata()["state"]))


def flatten_json(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {p: v for key, child in children for p, v in flatten_json(child, (*path, key)).items()}


@pytest.mark.parametrize(("run", "best_slot"), [("run", 2), ("hyper-run", 2)], indirect=["run"])
def test_every_reading_command_opens_a_finished_run(run, best_slot, serve, capsys):
    front = read_front(run)
    selected = run_command(
        capsys, "select", run, "--maximize", "count_b", "--at-least", "count_a=0", "--json"
    )
    run_command(capsys, "export", run, "--position", 0.3, "--to", "exported")
    file_flags = "--input", run / "heldout.jsonl", "--output", "generated.jsonl"
    run_command(capsys, "generate", run, "--slot", 1, *file_flags)
    run_command(capsys, "eval", run, "--against", run)
    response = serve(run).completions.create(
        model="slot-0", prompt="abc", temperature=0, extra_body={"template": True}
    )
    _, *measured_points = read_evaluation(run)["points"][:4]

    assert json.loads(selected) == front["points"][best_slot]
    assert len(read_jsonl(Path("generated.jsonl"))) == 12
    assert response.preference == front["points"][0]["preference"]
    assert response.choices[0].text == align.load(run).generate("abc", slot=0, temperature=0)
    for measured, stored in zip(measured_points, front["points"], strict=True):
        scores = {name: score["value"] for name, score in measured["scores"].items()}
        assert scores == pytest.approx(stored["scores"])
    assert read_front(run) == front


@pytest.mark.parametrize("run", [*FINISHED_RUNS, "unfinished-run"], indirect=True)
def test_check_accepts_the_stored_config(run, capsys):
    assert "count_a" in run_command(capsys, "check", run / "config.yaml")


@pytest.mark.parametrize("run", [*FINISHED_RUNS, "unfinished-run"], indirect=True)
def test_config_loads_with_the_values_that_it_was_trained_with(run):
    config = load_config(run / "config.yaml", {"front.rounds": 12})

    assert config.front.get_lr_multiplier(12) == 1
    assert set(config.data.resolved_chat_template_kwargs.values()) == {None}
    assert (config.data.stop_at_end_of_turn, config.data.strip_reasoning) == (False, False)
    assert config.evaluation_sampling_params.strip_leading_space
    assert not any(spec.clip_outliers for spec in config.objectives.values())


@pytest.mark.parametrize("run", [*FINISHED_RUNS, "unfinished-run"], indirect=True)
def test_original_config_file_resumes_with_the_saved_values(run):
    """Without its header, the saved config is a user's file, which lacks every newer setting."""
    user_path = run / "user.yaml"
    user_path.write_text((run / "config.yaml").read_text().partition("\n")[2])
    directory = RunDirectory(run)
    saved = directory.read_config().resolve_defaults(None)
    resumed = directory.validate_resume_config(load_config(user_path, {"output_dir": str(run)}))
    directory.write_config(resumed)

    assert load_config(user_path).data.strip_reasoning
    assert resumed.model_dump() == directory.read_config().model_dump() == saved.model_dump()
    assert "format_version: 2" in directory.config_path.read_text()


def test_setting_without_effect_is_accepted_only_for_the_run_that_has_it(run):
    path = run / "config.yaml"
    path.write_text(path.read_text().replace("floor: {}", "floor: {count_a: -1}"))
    user_path = run / "user.yaml"
    user_path.write_text(path.read_text().partition("\n")[2])

    assert load_config(user_path).front.floor == {"count_a": -1}
    for overrides in ({"output_dir": "new"}, {"front.floor.count_a": -2}):
        with pytest.raises(UserError, match="has no effect"):
            load_config(user_path, overrides)


def test_new_run_from_a_stored_config_gets_the_current_defaults(run):
    copied_path = shutil.copy(run / "config.yaml", run.parent / "config.yaml")

    assert not load_config(run / "config.yaml", {"output_dir": "run"}).data.strip_reasoning
    assert load_config(run / "config.yaml", {"output_dir": "new"}).data.strip_reasoning
    assert load_config(copied_path).data.strip_reasoning


def test_saved_setting_without_effect_and_format_spec_still_load(run):
    path = run / "config.yaml"
    text = path.read_text().replace("floor: {}", "floor: {count_a: -1}")
    path.write_text(text.replace("'{post}'", "'{{a:b}} {post!r:>9}'"))
    config = load_config(path)

    assert (config.front.floor, config.data.template) == ({"count_a": -1}, "{{a:b}} {post}")


@pytest.mark.parametrize("run", FINISHED_RUNS, indirect=True)
def test_finished_run_is_recognized_and_can_be_extended(run, capsys):
    """`train` refuses the directory unless it recognizes the first line of config.yaml."""
    tensor_keys, state_keys = read_checkpoint_keys(run)

    assert "finished already" in run_command(capsys, "train", run / "config.yaml")
    assert (run / "report.html").exists()
    assert "Resuming after step 6" in run_command(
        capsys, "train", run / "config.yaml", "--front.rounds", 3
    )
    assert read_front(run)["steps"] == 8
    assert read_checkpoint_keys(run) == (tensor_keys, state_keys | {"score_ranges"})
    for path in run.glob("adapters/**/*.safetensors"):
        stored_path = FIXTURE_DIRECTORY / path.relative_to(run.parent)
        assert load_file(path).keys() == load_file(stored_path).keys()


def test_changed_data_of_a_finished_run_is_refused(run, capsys):
    path = run.parent / "posts.jsonl"
    path.write_text(path.read_text().replace("a", "b"))

    assert "data.train=" in run_command(capsys, "train", run / "config.yaml", status=2)


@pytest.mark.parametrize("run", ["hyper-run"], indirect=True)
def test_hypernetwork_reproduces_stored_outputs(run, capsys):
    run_command(capsys, "export", run, "--position", 0.3, "--to", "exported")
    file_flags = "--input", run / "heldout.jsonl", "--output", "generated.jsonl"
    run_command(capsys, "generate", run, "--position", 0.3, "--seed", 0, *file_flags)

    torch.testing.assert_close(
        load_file("exported/adapter_model.safetensors"),
        load_file(EXPECTED_DIRECTORY / "hyper-export/adapter_model.safetensors"),
    )
    expected_rows = read_jsonl(EXPECTED_DIRECTORY / "hyper-generated.jsonl")
    assert read_jsonl(Path("generated.jsonl")) == expected_rows


@pytest.mark.parametrize("run", ["hyper-run"], indirect=True)
def test_eval_reproduces_the_stored_evaluation(run, capsys):
    expected = read_evaluation(run) | {"format_version": 2}
    (run / "evaluation.json").unlink()
    run_command(capsys, "eval", run)
    actual = read_evaluation(run)
    for finding in expected["findings"] + actual["findings"]:
        finding["text"] = bool(finding["text"])  # the wording is not part of the format
    assert [finding.pop("points") for finding in actual["findings"]] == [
        ["slot-0", "slot-1"],
        ["slot-0"],
        ["slot-0", "slot-1", "slot-2"],
    ]

    assert flatten_json(actual) == pytest.approx(flatten_json(expected), abs=1e-3)


@pytest.mark.parametrize("run", ["hyper-run"], indirect=True)
def test_select_prints_findings_stored_without_points(run, capsys):
    evaluation = read_evaluation(run)
    evaluation["findings"] += [
        {"kind": "judge", "text": "Training raised count_a, but nli fell at slot-0."},
        {"kind": "dominated", "text": "slot-0 is dominated: every objective is higher at slot-1."},
    ]
    (run / "evaluation.json").write_text(json.dumps(evaluation))
    assert main(["select", str(run), "--maximize", "count_a"]) == 0

    printed = capsys.readouterr()
    assert printed.out.startswith("slot-0")
    assert printed.err.splitlines() == [f"! {f['text']}" for f in read_evaluation(run)["findings"]]


@pytest.mark.parametrize("run", ["hyper-run"], indirect=True)
def test_select_filters_findings_by_points_and_not_by_text(run, capsys):
    findings = [
        {"kind": "dominated", "text": "slot-1 is dominated by slot-0.", "points": ["slot-1"]},
        {"kind": "judge", "text": "A judge's score fell.", "points": ["slot-0", "slot-2"]},
        {"kind": "no_gain", "text": "Train longer.", "points": []},
    ]
    (run / "evaluation.json").write_text(json.dumps(read_evaluation(run) | {"findings": findings}))

    assert main(["select", str(run), "--maximize", "count_a"]) == 0
    assert capsys.readouterr().err == "! A judge's score fell.\n! Train longer.\n"


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_front_record_round_trips_byte_for_byte(name, tmp_path):
    stored = RunDirectory(FIXTURE_DIRECTORY / name)
    rewritten = RunDirectory(tmp_path)
    rewritten.write_front(stored.load_front())

    assert rewritten.front_path.read_bytes() == stored.front_path.read_bytes()


@pytest.mark.parametrize("run", ["unfinished-run"], indirect=True)
def test_renamed_unfinished_run_resumes_in_place_to_uninterrupted_adapters(run, capsys):
    run = run.rename(run.with_name("renamed"))
    assert "step 7 of 11 of an unfinished run" in run_command(capsys, "eval", run)
    assert "Resuming after step 7" in run_command(capsys, "train", run / "config.yaml")

    expected_weights = read_exported_weights(EXPECTED_DIRECTORY / "uninterrupted-run")
    torch.testing.assert_close(read_exported_weights(run), expected_weights, rtol=0, atol=2e-5)
    assert [record["round"] for record in read_front(run)["rounds"]] == [1, 2]
    assert not run.with_name("unfinished-run").exists()
    assert RunDirectory(run).load_fingerprint().batches
    assert "finished already" in run_command(capsys, "train", run / "config.yaml")


def test_newer_format_version_is_rejected(run, capsys):
    (run / "front.json").write_text(json.dumps(read_front(run) | {"format_version": 3}))

    assert "Upgrade" in run_command(capsys, "select", run, "--maximize", "count_a", status=2)


def test_saved_default_input_is_not_a_config_change(config_file, gpt2_reward, capsys):
    judge = {"type": "classifier", "model": gpt2_reward}
    path = config_file(objectives={"count_b": judge})
    run_training(path, "--objectives.count_b.input", '["{prompt}", "{completion}"]')

    assert "finished already" in run_command(capsys, "train", path)
