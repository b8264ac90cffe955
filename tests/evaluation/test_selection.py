import json
import re
import shlex

import numpy as np
import pytest

from align.cli import make_parser
from align.errors import UserError
from align.evaluation.selection import Constraint, select_slot
from align.utils.formatting import format_number
from tests.utils import read_front, run_command

NOISE = np.tile([-0.1, 0.1], 50)
COLUMNS = {
    "quality": np.array([0.1, 0.9, 0.8, 0.7])[:, None] + NOISE,
    "faithfulness": np.array([0.5, 0.6, 0.81, 0.9])[:, None] + NOISE,
}


def test_constraints_apply_to_confidence_bounds():
    assert select_slot(COLUMNS, "quality", {"faithfulness": 0.8}, {}).slot == 2
    assert select_slot(COLUMNS, "quality", {"faithfulness": 0.75}, {}).slot == 1
    assert select_slot(COLUMNS, "faithfulness", {}, {"faithfulness": 0.82}).slot == 0
    assert select_slot(COLUMNS, "quality", {}, {}).slot == 0


def test_selection_explains_each_slot_with_a_higher_mean():
    selection = select_slot(COLUMNS, "quality", {"faithfulness": 0.8}, {"quality": 2})
    far, near = selection.rejected
    bound = selection.constraints[0].bounds_S[1]

    assert (far.slot, near.slot) == (0, 1)
    assert re.fullmatch(r"faithfulness 0\.600 \(.*at least 0\.8\)", far.describe_reason())
    assert near.describe_reason() == (
        f"faithfulness 0.810 (lower bound {bound:.3f}; required at least 0.8): "
        "the mean qualifies, but not with 95% confidence"
    )
    assert select_slot(COLUMNS, "quality", {}, {}).rejected == []


def test_rounding_does_not_hide_a_violation():
    constraint = Constraint("a", 1, 0.8, np.array([0.9]), np.array([0.79996]), 1)

    assert constraint.describe_slot(0) == "a 0.900 (lower bound 0.79996; required at least 0.8)"


@pytest.mark.parametrize(("threshold", "advice"), [(0.89, "more examples"), (0.95, "Loosen")])
def test_infeasible_constraint_names_nearest_slot(threshold, advice):
    with pytest.raises(UserError, match=f"nearest is slot-2: faithfulness 0.900 .*{advice}"):
        select_slot(COLUMNS, "quality", {"faithfulness": threshold}, {})


@pytest.mark.parametrize(
    ("passing_score", "failing_score"), [(1, 0), (0.9999, 0), (100, 0), (0, -1), (0.0001, 1)]
)
def test_eight_passing_examples_get_clopper_pearson_bound(passing_score, failing_score):
    columns = {"harmless": np.full((4, 8), float(passing_score))}

    def select_with_pass_rate(rate):
        limit = {"harmless": rate * passing_score + (1 - rate) * failing_score}
        limits = (limit, {}) if passing_score > failing_score else ({}, limit)
        return select_slot(columns, "harmless", *limits)

    (bound, *_) = select_with_pass_rate(0.5).constraints[0].bounds_S
    pass_rate = (bound - failing_score) / (passing_score - failing_score)
    assert pass_rate == pytest.approx((0.05 / 3) ** (1 / 8), abs=0.02)  # 0.6
    with pytest.raises(UserError, match="more examples"):
        select_with_pass_rate(0.999)


def test_name_of_both_objective_and_measure_must_be_qualified(run_copy, capsys):
    for name in ("config.yaml", "front.json", "answers.jsonl"):
        (run_copy / name).write_text((run_copy / name).read_text().replace("count_t", "length"))
    command = "select", run_copy, "--maximize", "length", "--at-most"
    best = max(read_front(run_copy)["points"], key=lambda point: point["scores"]["length"])
    printed = run_command(capsys, *command, "measures.length=10", "scores.length=99")

    assert "length is ambiguous" in run_command(capsys, *command, "length=20", status=2)
    assert f"scores.length {format_number(best['scores']['length'])}\n" in printed
    assert f"measures.length {format_number(best['length'])} (upper bound 10.0;" in printed


def test_printed_command_exports_selected_slot(trained_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run = trained_run()
    arguments = ["--maximize", "count_t", "--at-least", "count_e=0", "--at-most", "kl=99"]
    best = max(read_front(run)["points"], key=lambda point: point["scores"]["count_t"])
    _, *export_command = shlex.split(
        run_command(capsys, "select", run, *arguments).splitlines()[-1]
    )
    run_command(capsys, *export_command)

    assert json.loads(run_command(capsys, "select", run, *arguments, "--json")) == best
    weights = "adapter_model.safetensors"
    assert (tmp_path / export_command[-1] / weights).read_bytes() == (
        run / best["adapter"] / weights
    ).read_bytes()


def test_order_filters_slots_by_weight(trained_run, capsys):
    arguments = "--maximize", "count_e", "--order", "count_t,count_e", "--json"
    points = read_front(trained_run())["points"]
    allowed = [point for point in points if point["preference"]["count_t"] > 0.5]

    assert json.loads(run_command(capsys, "select", trained_run(), *arguments)) == max(
        allowed, key=lambda point: point["scores"]["count_e"]
    )
    assert points[0]["scores"]["count_e"] > max(point["scores"]["count_e"] for point in allowed)
    printed = run_command(capsys, "select", trained_run(), *arguments[:-1])
    assert re.search(r"Passed over slot-0 \(count_e .*\): its weights do not follow", printed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "pass --maximize"),
        ("--maximize count", "Did you mean count_"),
        ("--maximize count_e --at-least 0.8", "Write it like"),
        ("--maximize count_e --at-least count_t=nan", "finite"),
        ("--maximize count_e --at-least count_t=1000", "The nearest is slot-"),
        ("--order count_e", "two or more"),
        ("--maximize count_e --eval other", "no results named other"),
    ],
)
def test_invalid_arguments_are_rejected(trained_run, capsys, arguments, message):
    assert message in run_command(capsys, "select", trained_run(), *arguments.split(), status=2)


def test_bounds_account_for_missing_scores_and_unobserved_failures():
    incomplete_SB = COLUMNS["faithfulness"].copy()
    incomplete_SB[3, 10:] = np.nan
    columns = COLUMNS | {"faithfulness": incomplete_SB, "cut_off_rate": np.zeros((4, 100))}

    assert select_slot(columns, "quality", {}, {"cut_off_rate": 0.05}).slot == 0
    for at_least, at_most in (({"faithfulness": 0.8}, {}), ({}, {"cut_off_rate": 0.01})):
        with pytest.raises(UserError, match="no point meets"):
            select_slot(columns, "quality", at_least, at_most)


def test_response_scope_also_gets_a_conversion_command(trained_run, capsys):
    run = trained_run("grid", "response")
    printed = run_command(capsys, "select", run, "--maximize", "count_t")
    arguments = make_parser().parse_args(shlex.split(printed.splitlines()[-1])[1:])

    assert (arguments.run_directory, arguments.scope) == (run, "all")
