"""`align.evaluate`, `select` and `export` return what their commands write."""

import json

import pytest

import align
from align.utils.files import read_jsonl, to_json
from tests.letter_count_task import count_a, count_e


def test_point_is_selected_and_exported_on_in_memory_examples(run_copy, tmp_path):
    rows = [{"post": f"The train to stop {index} is late."} for index in range(8)]
    evaluation = align.evaluate(run_copy, rows, judges={"count_a": count_a})
    selected = align.select(run_copy, "count_t", at_most={"kl": 99}, eval_name=evaluation.name)
    record = align.export(
        str(run_copy), tmp_path / "adapter", slot=selected.slot, eval_name=evaluation.name
    )
    completions = read_jsonl(evaluation.report_path.with_name("answers.jsonl"))
    means = [
        sum(c["completion"].count("t") for c in completions if c["point"] == f"slot-{slot}") / 8
        for slot in range(4)
    ]

    assert evaluation.summary.row_count == record.heldout_count == 8
    assert "count_a" in evaluation.summary.points[0].judges
    assert (selected.slot, selected.mean) == (means.index(max(means)), max(means))
    assert record.preference == pytest.approx(selected.point.preference)
    assert to_json(record.to_dict()) == json.dumps(
        json.loads((tmp_path / "adapter/pareto_align.json").read_text())
    )


@pytest.mark.parametrize(
    ("objectives", "message"),
    [
        ({"count_x": count_e}, "no objective count_x"),
        ({"count_e": {"function": count_e, "scale": 3}}, "cannot set objectives.count_e.scale"),
    ],
)
def test_evaluate_refuses_objectives_that_were_not_trained(trained_run, objectives, message):
    with pytest.raises(align.UserError, match=message):
        align.evaluate(trained_run(), objectives=objectives)
