import json
import re
import shutil

import pytest
import torch

import align
from align.errors import UserError
from align.exporter.conversion import ScopeConverter
from align.exporter.exporter import export_point
from align.exporter.options import ConversionOptions
from align.run.trained_front import TrainedFront
from align.utils.files import read_jsonl, write_jsonl
from scripts.tiny_architectures import save_tiny_architecture
from tests import exact_model, letter_count_task
from tests.exact_model import ExactEvaluator, compute_exact_logprobs, compute_kl
from tests.utils import run_command, run_export, run_training

ONE_STEP = {"slots": 2, "warmup_steps": 0, "rounds": 1, "steps_per_round": 1}


@pytest.fixture(scope="module")
def exact(tmp_path_factory, exact_model_directory):
    """A run whose adapters differ from themselves when they also act on the prompt."""
    path = exact_model.write_config(
        tmp_path_factory.mktemp("response"),
        exact_model_directory,
        data={"eval_size": 64},
        lora={"scope": "response"},
        ppo={"kl_coef": 0.2, "learning_rate": 4e-3},
        front={"slots": 3, "warmup_steps": 0, "rounds": 1, "steps_per_round": 16},
    )
    return ExactEvaluator(run_training(path))


def read_record(directory):
    return json.loads((directory / "pareto_align.json").read_text())


@pytest.mark.parametrize("point", [("--slot", 1), ("--position", 0.7)])
def test_ordinary_lora_is_within_tolerance_by_enumeration(exact, point):
    original = run_export(exact.run, *point)
    expected = exact.compute_adapter_logprobs(original)
    directory = run_export(exact.run, *point, "--scope", "all")
    actual = exact.compute_adapter_logprobs(directory)
    config = json.loads((directory / "adapter_config.json").read_text())
    record = read_record(directory)
    conversion = record["conversion"]
    shutil.copy(directory / "adapter_config.json", original)
    undistilled_kl = compute_kl(exact.compute_adapter_logprobs(original), expected)
    print(f"{undistilled_kl=:.3f} {compute_kl(actual, expected)=:.3f} {conversion['kl']=:.3f}")

    assert max(compute_kl(actual, expected), compute_kl(expected, actual)) < 0.05 < undistilled_kl
    assert conversion["kl"] == pytest.approx(
        compute_kl(actual, expected), abs=4 * conversion["kl_standard_error"]
    )
    assert list(conversion["measured"]["scores"].values()) == pytest.approx(
        exact.compute_expected_scores(actual), abs=0.3
    )
    assert (config["alora_invocation_tokens"], record["scope"]) == (None, "all")
    card = (directory / "README.md").read_text()
    assert f"original is {conversion['kl']:.3f} ±" in card
    assert "| this export |" in card
    assert "vLLM" not in card


def test_merged_model_is_within_tolerance_by_enumeration(exact):
    directory = run_export(exact.run, "--slot", 1, "--merge")
    actual = compute_exact_logprobs(directory, exact.heldout_sources)

    assert compute_kl(actual, exact.compute_adapter_logprobs("adapters/slot-1")) < 0.05


def test_conversion_above_max_kl_is_discarded(exact, tmp_path, capsys):
    flags = "--slot", 1, "--merge", "--max-steps", 1, "--max-kl", 0.01, "--to", tmp_path / "out"
    message = run_command(capsys, "export", exact.run, *flags, status=2)

    assert "above --max-kl 0.01, so it was discarded. Raise --max-steps" in message
    assert not list(tmp_path.iterdir())


def score_first_completion(completions, **_):
    return [1.0] + [None] * (len(completions) - 1)


def test_card_counts_the_completions_without_a_score(exact, tmp_path):
    trained_front = TrainedFront(
        exact.run, {"objectives.count_a.function": f"{__file__}:score_first_completion"}
    )
    options = ConversionOptions(max_kl=100)
    export_point(trained_front, trained_front.slots_SK[0], tmp_path, False, None, "all", options)

    assert "63 of its completions lack a score" in (tmp_path / "README.md").read_text()


def test_heldout_prompts_are_not_distilled_on(exact, tmp_path, capsys):
    rows = [{"post": source} for source in exact_model.SOURCES]
    converter = ScopeConverter(TrainedFront(exact.run), ConversionOptions(data=rows), None)
    flags = "--slot", 0, "--merge", "--data", exact.run / "heldout.jsonl", "--to", tmp_path

    assert {row["post"] for row in converter.train_rows} == {*exact_model.SOURCES} - {
        *exact.heldout_sources
    }
    assert "is held out" in run_command(capsys, "export", exact.run, *flags, status=2)


def test_run_from_python_needs_data_and_is_scored_if_its_functions_are_known(
    exact_model_directory, tmp_path, capsys
):
    rows = [{"prompt": source} for source in exact_model.SOURCES[:40]]
    config = {
        "output_dir": tmp_path / "run",
        "model": {"name": exact_model_directory},
        "lora": {"scope": "response"},
        "ppo": {"max_new_tokens": 3, "calibration_size": 32, "epochs": 1},
        "generation": {"temperature": 0},
        "front": ONE_STEP,
    }
    objectives = {
        "a": lambda completions, **_: exact_model.count_a(completions),
        "b": lambda completions, **_: exact_model.count_b(completions),
    }
    run = align.train(config, objectives=objectives, train_dataset=rows)
    with pytest.raises(UserError, match="does not store its train_dataset"):
        align.export(run, tmp_path / "scored", slot=0, scope="all")
    record = align.export(run, tmp_path / "scored", slot=0, scope="all", data=rows)
    write_jsonl(tmp_path / "rows.jsonl", rows)
    flags = "--slot", 0, "--scope", "all", "--data", tmp_path / "rows.jsonl"
    output = run_command(capsys, "export", run.path, *flags, "--to", tmp_path / "unscored")

    assert record.conversion.measured.scores == record.measured[1].scores
    assert "not scored, because of objectives.a" in output
    assert "itself was not scored" in (tmp_path / "unscored/README.md").read_text()
    assert read_record(tmp_path / "unscored")["conversion"]["kl"] == record.conversion.kl


@pytest.mark.parametrize(
    ("scope", "flags", "message"),
    [
        ("all", "--scope response", "cannot be exported with scope=response"),
        ("all", "--merge --data a.jsonl", "--data would have no effect"),
        ("all", "--public", "no effect without --push-to-hub"),
        ("response", "--max-kl 1", "or add --scope all"),
        ("response", "--merge --scope response", "adapts every token"),
        ("response", "--merge --data missing.jsonl", "missing.jsonl"),
        ("response", "--merge --data.encoding cp1252", "describe the file of --data"),
        ("response", "--merge --device tpu", "device=tpu is not available"),
    ],
)
def test_invalid_flags_are_rejected(trained_run, exact, tmp_path, capsys, scope, flags, message):
    run = exact.run if scope == "response" else trained_run()
    arguments = "export", run, "--slot", 0, "--to", tmp_path, *flags.split()

    assert message in run_command(capsys, *arguments, status=2)


@pytest.mark.parametrize(("model_type", "backend"), [("mistral3", "packed"), ("qwen3_5", "padded")])
def test_card_of_multimodal_checkpoint_runs_as_adapter_and_merged(
    tmp_path, monkeypatch, model_type, backend
):
    model = save_tiny_architecture(tmp_path / "model", model_type)
    (tmp_path / "model/preprocessor_config.json").write_text("{}")
    path = letter_count_task.write_config(tmp_path, model, "grid", "response")
    overrides = {"batch_size": 4, "minibatch_size": 4, "calibration_size": 8, "max_new_tokens": 4}
    overrides = {f"ppo.{key}": value for key, value in overrides.items()} | {
        "ppo.learning_rate": 1e-3,
        "data.eval_size": 4,
        "data.max_prompt_tokens": 80,
        "data.system": "Be brief.",
        "generation.temperature": 0,
        "objectives.count_e.scale": 1,
        "objectives.count_t.scale": 1,
        "runtime.backend": backend,
    }
    overrides |= {f"front.{key}": value for key, value in ONE_STEP.items()}
    run = run_training(path, *(f"--{key}={value}" for key, value in overrides.items()))
    logits = []
    for flags in (["--scope", "all"], ["--merge"]):
        directory = run_export(run, "--slot", 0, "--max-steps", 2, *flags)
        monkeypatch.chdir(directory)
        code = re.search(r"```python\n(.*?)```", (directory / "README.md").read_text(), re.DOTALL)
        exec(code[1], namespace := {})
        logits.append(namespace["model"](**namespace["inputs"]).logits)

        assert "AutoModelForImageTextToText" in namespace

    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    assert (directory / "preprocessor_config.json").exists()
    assert read_record(directory)["conversion"]["heldout_prompts"] == len(
        read_jsonl(run / "heldout.jsonl")
    )
