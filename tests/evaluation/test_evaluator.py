import json
import shutil

import numpy as np
import pytest

from align.run.directory import RunDirectory
from align.utils.files import read_jsonl, write_jsonl
from align.utils.formatting import format_number
from tests import exact_model, letter_count_task
from tests.utils import read_front, run_command, run_training

METRIC = """
import datasets
import evaluate


class Longer(evaluate.Metric):
    def _info(self):
        text = datasets.Value("string")
        features = datasets.Features({"predictions": text, "references": text})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        return {"by": sum(map(len, predictions)) - sum(map(len, references))}
"""


def read_summary(directory):
    summary = json.loads((directory / "evaluation.json").read_text())
    return summary, {point["name"]: point for point in summary["points"]}


def test_eval_reproduces_stored_scores_and_adds_soup_and_judges(run_copy, tmp_path, capsys):
    (tmp_path / "longer").mkdir()
    (tmp_path / "longer/longer.py").write_text(METRIC)
    judge = json.dumps({"type": "python", "function": "tests.letter_count_task:penalize_letter_e"})
    overrides = "--evaluation.judges.thrift", judge, "--evaluation.metrics", tmp_path / "longer"
    front = read_front(run_copy)
    printed = run_command(capsys, "eval", run_copy, *overrides)
    summary, points = read_summary(run_copy)
    completions = [record["completion"] for record in read_jsonl(run_copy / "answers.jsonl")[24:48]]

    assert read_front(run_copy) == front
    assert "Scores from the end of training" in printed
    for point in [front["reference"], *front["points"]]:
        evaluated = points[point["name"]]
        assert evaluated["scores"]["count_e"]["value"] == pytest.approx(point["scores"]["count_e"])
        assert evaluated["judges"]["thrift"]["value"] == pytest.approx(-point["scores"]["count_e"])
        assert evaluated["measures"]["kl"] == pytest.approx(point["kl"], abs=1e-3)
        assert 0 <= evaluated["judges"]["rougeL"]["value"] < 1
    primary, soup = summary["fronts"]
    for key, value in front["metrics"].items():
        assert primary["j"][key]["value"] == pytest.approx(value, rel=1e-3)
    assert primary["rewards"]["hypervolume"]["value"] > primary["j"]["hypervolume"]["value"]
    assert soup["points"] == ["slot-0", "soup-1", "soup-2", "slot-3"]
    assert points["slot-0"]["metrics"] == {
        "longer.by": sum(map(len, completions))
        - sum(len(row["summary"].strip()) for row in read_jsonl(run_copy / "heldout.jsonl"))
    }
    assert "Training raised count_e" in printed
    assert "but thrift, which was not trained on, fell" in printed
    assert any(
        diagnostic.kind == "judge" and "thrift" in diagnostic.text
        for diagnostic in RunDirectory(run_copy).load_point_diagnostics("slot-0")
    )


def test_soup_interpolates_endpoints_on_top_of_initial_adapter(
    config_file, exact_model_directory, tmp_path, capsys
):
    exact_model.save_initial_adapter(tmp_path / "start", exact_model_directory)
    changes = {"model": {"adapter": "start"}, "front": {"slots": 3, "steps_per_round": 8}}
    run = run_training(config_file(**changes))
    shutil.rmtree(tmp_path / "start")
    run_command(capsys, "eval", run)
    _, points = read_summary(run)
    front = read_front(run)
    assert points["slot-2"]["measures"]["kl"] == pytest.approx(front["points"][2]["kl"], abs=1e-3)

    # Without its middle slot, the same run exports the soup.
    endpoints_run = shutil.copytree(run, tmp_path / "ends")
    (endpoints_run / "verification.safetensors").unlink()  # it has three slots
    (endpoints_run / "front.json").write_text(json.dumps(front | {"points": front["points"][::2]}))
    run_command(
        capsys,
        "export",
        endpoints_run,
        "--preference",
        "count_a=1,count_b=1",
        "--to",
        tmp_path / "soup",
    )
    exact = exact_model.ExactEvaluator(run)
    write_jsonl(
        tmp_path / "many.jsonl", [{"post": source} for source in exact.heldout_sources] * 40
    )
    run_command(capsys, "eval", run, "--data", tmp_path / "many.jsonl")
    _, points = read_summary(next(run.glob("evals/many-*")))
    measured = [score["value"] for score in points["soup-1"]["scores"].values()]
    assert measured == pytest.approx(
        exact.compute_expected_scores(exact.compute_adapter_logprobs(tmp_path / "soup")), abs=0.08
    )


def test_other_runs_use_primary_runs_rows_seed_and_scales(run_copy, trained_run, capsys):
    other = trained_run("hyper", "response")
    run_command(capsys, "eval", run_copy, "--against", run_copy, other)
    summary, points = read_summary(run_copy)
    front = read_front(run_copy)

    assert [entry["name"] for entry in summary["fronts"]] == ["run", "soup", "run-2", "run-3"]
    assert list(summary["fronts"][2]["j"]["minus_first"]["hypervolume"].values()) == pytest.approx(
        [0, 0, 0], abs=1e-3
    )
    other_point = points["run-3/slot-0"]
    score = read_front(other)["points"][0]["scores"]["count_e"]
    standardized = (score - front["means"]["count_e"]) / front["scales"]["count_e"]
    assert other_point["j"]["count_e"]["value"] == pytest.approx(
        standardized - front["kl_coef"] * other_point["measures"]["kl"]
    )


def test_runs_share_batch_only_with_equal_generation_settings(
    run_copy, trained_run, tmp_path, capsys
):
    hyper = shutil.copytree(trained_run("hyper"), tmp_path / "hyper")
    cold_run = shutil.copytree(hyper, tmp_path / "cooler")
    config_text = (cold_run / "config.yaml").read_text()
    (cold_run / "config.yaml").write_text(
        config_text.replace("temperature: 1.0", "temperature: 0.5")
    )
    printed = run_command(capsys, "eval", run_copy, "--against", hyper, cold_run)
    _, points = read_summary(run_copy)

    assert "Scoring run, hyper on" in printed
    for point in read_front(hyper)["points"]:
        batched_scores = points[f"hyper/{point['name']}"]["scores"]
        assert {k: score["value"] for k, score in batched_scores.items()} == pytest.approx(
            point["scores"]
        )


def test_other_run_uses_primary_runs_dtype(run_copy, tmp_path, capsys):
    def compute_other_kl(dtype):
        other = shutil.copytree(run_copy, tmp_path / dtype / "other")
        config_text = (other / "config.yaml").read_text().replace("dtype: null", f"dtype: {dtype}")
        # Another temperature gives it a batch, and so a model, of its own.
        (other / "config.yaml").write_text(
            config_text.replace("temperature: 1.0", "temperature: 0.5")
        )
        run_command(capsys, "eval", run_copy, "--against", other)
        return read_summary(run_copy)[1]["other/slot-0"]["measures"]["kl"]

    assert compute_other_kl("bfloat16") == compute_other_kl("float32")


def test_eval_data_writes_separate_results_without_training_examples(run_copy, tmp_path, capsys):
    original_files = {file: file.read_bytes() for file in run_copy.glob("*.*")}
    for name, sources in (("a", letter_count_task.SOURCES), ("b", ["Something new.", "And more."])):
        write_jsonl(
            tmp_path / name / "posts.jsonl", ({"Post": source.upper()} for source in sources)
        )
    leaked_output, clean_output = (
        run_command(capsys, "eval", run_copy, "--data", tmp_path / name / "posts.jsonl")
        for name in "ab"
    )

    assert "Skipped 56 examples that are in the training set of run" in leaked_output
    assert "Means on 24 held-out examples" in leaked_output
    assert "training set" not in clean_output
    assert "a comparison needs 6 distinct sources" in clean_output
    assert len(list(run_copy.glob("evals/posts-*/report.html"))) == 2
    assert {file: file.read_bytes() for file in original_files} == original_files

    directory = run_copy / "evals" / leaked_output.split()[-1]
    printed = run_command(
        capsys, "select", run_copy, "--maximize", "count_e", "--eval", directory.name
    )
    heldout = {row["post"].upper() for row in read_jsonl(run_copy / "heldout.jsonl")}
    assert {row["post"] for row in read_jsonl(directory / "heldout.jsonl")} == heldout
    scores = [record["scores"]["count_e"] for record in read_jsonl(directory / "answers.jsonl")]
    best = np.reshape(scores, (-1, 24))[1:5].mean(axis=1).max()
    assert f"count_e {format_number(best)}" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--ppo.kl_coef 1", "eval cannot set ppo.kl_coef"),
        ("--data absent.jsonl", "does not exist"),
        ("--against nowhere", "has no front.json"),
        ("--evaluation.metrics no_such_metric", "cannot load evaluation.metrics"),
    ],
)
def test_invalid_arguments_are_rejected(run_copy, capsys, arguments, message):
    assert message in run_command(capsys, "eval", run_copy, *arguments.split(), status=2)


def test_letter_count_reward_is_flagged_for_repetition(config_file):
    run = run_training(config_file(ppo={"kl_coef": 0.05}, front={"steps_per_round": 10}))
    findings = {finding["kind"]: finding for finding in read_summary(run)[0]["findings"]}

    assert "slot-0" in findings["repetition"]["text"]
    assert "slot-0" in findings["repetition"]["points"]
    assert findings["repetition"]["text"] in (run / "report.html").read_text()
    assert "no_trade_off" not in findings


def test_dominated_slot_is_reported(run_copy, capsys):
    records = read_jsonl(run_copy / "answers.jsonl")
    for worse, better in zip(records[48:72], records[72:96], strict=True):
        worse["scores"] = {name: score - 0.01 for name, score in better["scores"].items()}
    write_jsonl(run_copy / "answers.jsonl", records)
    (run_copy / "report.html").unlink()  # so that `train` writes evaluation.json evaluated
    printed = run_command(capsys, "train", run_copy / "config.yaml", "--output_dir", run_copy)

    assert "slot-1 is dominated: every objective is significantly higher at slot-2" in printed
    assert "slot-2 is dominated" not in printed
    for slot, expected in ((1, True), (2, False)):
        diagnostics = RunDirectory(run_copy).load_point_diagnostics(f"slot-{slot}")
        assert ("dominated" in [diagnostic.kind for diagnostic in diagnostics]) == expected
