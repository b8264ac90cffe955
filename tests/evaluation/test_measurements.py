"""The report, `select` and exports use the same scores, of independent held-out examples."""

import json
import shlex
import shutil
from datetime import date

import pyarrow as pa
import pytest
from pyarrow import parquet

from align.cli import main
from align.data.hashes import hash_source
from align.utils.files import read_jsonl, write_jsonl
from align.utils.formatting import format_number
from tests import exact_model
from tests.evaluation.test_evaluator import read_summary
from tests.utils import read_front, run_command, run_export, run_training


def score_constant(completions, **_):
    return [0.3] * len(completions)


def score_year(completions, day, **_):
    return [value.year + len(text) for text, value in zip(completions, day, strict=True)]


def read_export_record(directory):
    return json.loads((directory / "pareto_align.json").read_text())


def test_select_and_export_follow_eval_with_changed_rewards(run_copy, serve, capsys):
    function = f"{__name__}:score_constant"
    select = "select", run_copy, "--maximize", "count_t"
    stored_completions = (run_copy / "answers.jsonl").read_bytes()
    run_command(capsys, *select, "--at-least", "count_e=0.5")
    overrides = "--objectives.count_e.function", function, "--objectives.count_t.function", function
    printed = run_command(capsys, "eval", run_copy, *overrides)
    message = run_command(capsys, *select, "--at-least", "count_e=0.5", status=2)
    assert main([*map(str, select), "--json"]) == 0
    selected = capsys.readouterr()
    export_directory = run_export(run_copy, "--slot", 0)
    card = (export_directory / "README.md").read_text()
    served = serve(run_copy).get("/front", cast_to=object)
    points = [served["reference"], *served["points"], json.loads(selected.out)]

    assert served["scores_origin"].startswith("align eval, with count_e=")
    for point in *points, *read_export_record(export_directory)["measured"]:
        assert point["scores"] == pytest.approx({"count_e": 0.3, "count_t": 0.3})
    for text in printed, message, selected.err, card, (run_copy / "report.html").read_text():
        assert f"Scores from align eval, with count_e={function}" in text
    for text in printed, selected.err, card:
        assert "No slot significantly beats the reference policy" in text
    assert read_summary(run_copy)[1]["slot-0"]["scores"]["count_e"]["low"] < 0.29
    assert (run_copy / "answers.jsonl").read_bytes() == stored_completions

    run_command(capsys, "eval", run_copy)
    assert "the end of training" in run_command(capsys, *select, "--at-least", "count_e=0.5")


def test_repeated_sources_count_once_in_report_select_and_export(
    run_copy, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "repeated.jsonl", read_jsonl(run_copy / "heldout.jsonl")[:8] * 10)
    override = "--objectives.count_t.function", f"{__name__}:score_constant"
    name = run_command(capsys, "eval", run_copy, "--data", "repeated.jsonl", *override).split()[-1]
    _, points = read_summary(run_copy / "evals" / name)
    select = "select", run_copy, "--eval", name, "--maximize", "count_e", "--at-least", "count_t=0"
    printed = run_command(capsys, *select)
    _, *export_command = shlex.split(printed.splitlines()[-1])
    run_command(capsys, *export_command)
    _, measured = read_export_record(tmp_path / export_command[-1])["measured"]
    expected_mean = points[measured["name"]]["scores"]["count_e"]["value"]

    assert points["slot-0"]["scores"]["count_t"]["low"] < 0.26  # 80 independent rows give 0.29
    bound = float(printed.partition("lower bound ")[2].partition(";")[0])
    assert bound == pytest.approx(0.3 * (0.05 / 4) ** (1 / 8), abs=0.01)
    assert f"count_e {format_number(expected_mean)}" in printed
    assert measured["scores"]["count_e"] == pytest.approx(expected_mean)


def test_training_examples_of_compared_run_are_skipped(run_copy, tmp_path, capsys):
    other = shutil.copytree(run_copy, tmp_path / "other")
    sources = [row["post"] for row in read_jsonl(run_copy / "heldout.jsonl")]
    (other / "trained.txt").write_text("\n".join(map(hash_source, sources[:4])))
    printed = run_command(capsys, "eval", run_copy, "--against", other)
    _, points = read_summary(run_copy)
    selected = json.loads(run_command(capsys, "select", run_copy, "--maximize", "kl", "--json"))

    assert "Skipped 4 examples that are in the training set of other" in printed
    assert selected["answers"] == 20
    assert selected["kl"] == pytest.approx(points[selected["name"]]["measures"]["kl"])
    (other / "trained.txt").write_text("\n".join(map(hash_source, sources)))
    assert "every example is in the training set of other" in run_command(
        capsys, "eval", run_copy, "--against", other, status=2
    )


def test_eval_keeps_parquet_dates_and_skips_initial_adapters_examples(
    config_file, exact_model_directory, tmp_path, capsys
):
    exact_model.save_initial_adapter(tmp_path / "start", exact_model_directory)
    (tmp_path / "start/trained.txt").write_text(hash_source("ccc"))
    for name, sources in ("train", ["a", "b"]), ("eval", ["ab", "ba"] * 4), ("new", ["ccc", "cc"]):
        rows = [{"post": source, "day": date(2020, 1, 2)} for source in sources]
        parquet.write_table(pa.Table.from_pylist(rows), tmp_path / f"{name}.parquet")
    run = run_training(
        config_file(
            model={"adapter": "start"},
            data={"train": "train.parquet", "eval": "eval.parquet", "eval_size": None},
            objectives={"count_b": {"type": "python", "function": f"{__name__}:score_year"}},
        )
    )
    shutil.rmtree(tmp_path / "start")
    scores = [record["scores"]["count_a"] for record in read_jsonl(run / "answers.jsonl")[:8]]

    assert "Scores from the end of training" in run_command(capsys, "eval", run)
    assert "Skipped 1 examples" in run_command(
        capsys, "eval", run, "--data", tmp_path / "new.parquet"
    )
    assert read_front(run)["reference"]["standard_errors"]["count_a"] == pytest.approx(
        abs(sum(scores[::2]) - sum(scores[1::2])) / 8  # of the two sources' means
    )
