import json

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from align.cli import main
from reward_models.audit import estimate_statistic, make_agreement_statistic, make_auc_statistic

# count_a wins two, ties one and loses one; the longer completion is chosen once.
PAIRS = [
    {"post": "ab", "chosen": "aa", "rejected": "bbb"},
    {"post": "AB ", "chosen": "a", "rejected": "cc"},
    {"post": "bc", "chosen": "ab", "rejected": "acc"},
    {"post": "ca", "chosen": "bb", "rejected": "a"},
    {"post": "cc", "chosen": "a", "rejected": "a"},
    {"post": "", "chosen": "a", "rejected": "b"},
]


@pytest.fixture
def run_audit(tmp_path, config_file, capsys):
    def run_command(rows, *argv, status=0, **sections):
        is_csv = isinstance(rows, str)
        path = tmp_path / ("labels.csv" if is_csv else "labels.json")
        path.write_text(rows if is_csv else json.dumps(rows))
        config = config_file(**sections)
        assert main(["reward", "audit", str(config), "--data", str(path), *argv]) == status
        stdout, stderr = capsys.readouterr()
        if status:
            return stderr
        return json.loads(stdout) if "--json" in argv else stdout + stderr

    return run_command


def test_auc_matches_mann_whitney_with_ties_and_counts():
    rng = np.random.default_rng(0)
    scores_N, counts_N = rng.integers(5, size=(2, 40))
    is_faithful_N = rng.random(40) < 0.4
    positives = scores_N[is_faithful_N].repeat(counts_N[is_faithful_N])
    negatives = scores_N[~is_faithful_N].repeat(counts_N[~is_faithful_N])

    expected = mannwhitneyu(positives, negatives).statistic / (len(positives) * len(negatives))
    assert make_auc_statistic(scores_N, is_faithful_N)(counts_N) == pytest.approx(expected)


def test_interval_width_depends_on_source_count_not_row_count():
    wins_P = np.arange(100) % 2
    statistic = make_agreement_statistic(wins_P.repeat(20), np.full(2000, 0.5))

    interval = estimate_statistic(statistic, np.arange(100).repeat(20).astype(str)).interval
    assert interval == pytest.approx([0.5 - 1.96 * 0.05, 0.5 + 1.96 * 0.05], abs=0.015)


def test_pairs_report_agreement_and_baseline(run_audit):
    result = run_audit(PAIRS, "--json")

    assert (result["examples"], result["posts"], result["left_out"]) == (4, 3, 2)
    assert result["longer"]["value"] == 1 / 4
    assert result["objectives"]["count_a"]["value"] == 2.5 / 4
    assert result["objectives"]["count_a"]["over_longer"]["value"] == 1.5 / 4
    table = run_audit(PAIRS, "--objective", "count_b")
    assert "0.625" in table
    assert "count_a" not in table


def test_common_label_spellings_are_parsed(run_audit):
    true_labels = ["TRUE", "1", " Yes", "true", "1.0"]
    false_labels = ["False", "0", "no", "N"]
    lines = [f"p{n},a,{label}" for n, label in enumerate(true_labels)]
    lines += [f"p{n},bb,{label}" for n, label in enumerate([*false_labels, ""])]
    result = run_audit("\n".join(["Source,Summary,Faithful", *lines]), "--json")

    assert (result["metric"], result["examples"], result["left_out"]) == ("auc", 9, 1)
    assert (result["objectives"]["count_a"]["value"], result["longer"]["value"]) == (1, 0)


@pytest.mark.parametrize("label", ["maybe", 0.5, 2, -1, "f"])
def test_ambiguous_label_error_names_the_row(run_audit, label):
    rows = [{"source": "a", "summary": "a", "faithful": value} for value in (True, label)]

    assert "row 2 of" in run_audit(rows, status=2)


def test_invalid_audit_input_is_rejected(run_audit):
    row = {"source": "a", "summary": "a", "faithful": True}

    assert "every label is True" in run_audit([row, row], status=2)
    assert "Did you mean count_a?" in run_audit(PAIRS, "--objective", "count_aa", status=2)
    assert "no column faithful" in run_audit([{"source": "a", "summary": "a"}], status=2)


def test_objective_receives_training_inputs_without_the_label(run_audit, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "def check_inputs(*, prompts, completions, completion_ids, post, title):\n"
        "    assert (prompts[0], post[0], completion_ids[0]) == (': {x}?', '{x}', [2, 3, 0])\n"
        "    return [1, 0, None]\n"
    )
    rows = [
        {"source": "{x}", "answer": text, "ok": ok}
        for text, ok in [("ab", True), ("abc", False), ("c", False)]
    ]
    argv = ["--summary-column", "answer", "--label-column", "ok", "--objective", "check_inputs"]
    objectives = {"check_inputs": {"type": "python", "function": "rewards.py:check_inputs"}}
    result = run_audit(
        rows,
        *argv,
        "--json",
        rewards=["count_a"],
        objectives=objectives,
        data={"template": "{title}: {post}?"},
    )

    assert result["objectives"]["check_inputs"] == {
        "value": 1,
        "interval": None,
        "over_longer": {"value": 1, "interval": None},
        "unscored": 1,
    }
