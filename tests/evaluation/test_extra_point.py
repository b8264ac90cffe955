"""`align eval --preference` and `--position`, and the exports of those points."""

import re
import shutil

import numpy as np
import pytest

import align
from align.run.directory import RunDirectory
from align.utils.files import read_jsonl
from tests.letter_count_task import count_e
from tests.utils import run_command


@pytest.mark.parametrize(("route", "scope"), [("grid", "all"), ("hyper", "response")])
def test_export_has_the_scores_of_its_own_completions(route, scope, trained_run, tmp_path, capsys):
    run = shutil.copytree(trained_run(route, scope), tmp_path / "run")
    directory = RunDirectory(run)
    directory.write_config(directory.read_config({"generation.temperature": 0}))
    report = (run / "report.html").read_bytes()
    output = run_command(capsys, "eval", run, "--preference", "count_e=9,count_t=11")
    record = align.export(run, tmp_path / "export", preference={"count_e": 0.45, "count_t": 0.55})
    sources = [row["post"] for row in read_jsonl(run / "heldout.jsonl")]
    expected = align.load(run).generate(sources, preference=record.preference)
    rows = read_jsonl(run / "evals/point-0.45-0.55/answers.jsonl")
    completions = [row["completion"] for row in rows if row["point"] == "point"]

    assert f"align export {run} --preference=count_e=9,count_t=11" in output
    assert completions == expected
    assert record.is_measured
    assert [point.name for point in record.measured] == ["reference", "point"]
    assert record.measured[1].scores["count_e"] == pytest.approx(np.mean(count_e(expected)))
    assert (run / "report.html").read_bytes() == report


def test_scores_on_other_data_are_exported_only_with_its_name(run_copy, tmp_path):
    data = [{"post": "The bus was late."}, {"post": "It rained all week."}]
    evaluation = align.evaluate(run_copy, data, position=0.41)
    record = align.export(run_copy, tmp_path / "a", position=0.41, eval_name=evaluation.name)

    assert (record.is_measured, record.heldout_count) == (True, 2)
    assert not align.export(run_copy, tmp_path / "b", position=0.41).is_measured
    other = align.export(run_copy, tmp_path / "c", position=0.42, eval_name=evaluation.name)
    assert not other.is_measured


def test_export_has_the_findings_of_its_own_completions(run_copy, tmp_path):
    run = RunDirectory(run_copy)
    run.write_config(run.read_config({"constraints.count_e.at_least": 1000}))
    align.evaluate(run_copy, position=0.41)
    findings = " ".join(align.export(run_copy, tmp_path / "export", position=0.41).findings)

    assert "is not met at slot-0, slot-1, slot-2, slot-3 and point" in findings
    assert re.search(r"max_new_tokens truncates [^.]* and point\.", findings)


def test_preference_and_position_together_are_refused(trained_run):
    with pytest.raises(align.UserError, match="either preference or position"):
        align.evaluate(trained_run(), preference={"count_e": 1}, position=0.5)
