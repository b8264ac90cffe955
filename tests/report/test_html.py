import csv
import json
import re
import shlex
import shutil
from xml.etree import ElementTree

import pytest

from align.report.plots import has_slot_metrics
from align.report.progress import write_progress_report
from align.run.directory import RunDirectory
from align.utils.files import format_csv_row, read_jsonl, write_jsonl
from align.utils.formatting import format_number
from tests.utils import PHONE, ROOT, read_front, run_command

SOURCES = ["<img src=x onerror=alert(1)></script><b>bold</b>", '=HYPERLINK("x", "y")', "-3", "{a}"]


@pytest.mark.parametrize(
    ("route", "rewards", "plot_count"),
    [("grid", ("count_e", "count_t"), 7), ("hyper", ("count_e", "count_t", "count_a"), 9)],
)
def test_report_is_offline_responsive_and_escapes_sources(
    trained_run, page, tmp_path, capsys, route, rewards, plot_count
):
    run = shutil.copytree(trained_run(route, "all", rewards), tmp_path / "<u>$x^$ '`a`")
    write_jsonl(tmp_path / "odd.jsonl", ({"post": source} for source in SOURCES))
    run_command(capsys, "eval", run, "--data", tmp_path / "odd.jsonl")
    (directory,) = run.glob("evals/odd-*")
    page.set_viewport_size(PHONE)
    page.goto((directory / "report.html").as_uri())

    assert page.locator(".js-plotly-plot").count() == plot_count
    assert page.locator("blockquote").all_text_contents() == SOURCES
    assert run.name in page.locator("#front .legendtext").all_text_contents()
    assert page.locator("body img, body b, body u").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    page.evaluate("document.querySelectorAll('details').forEach((d) => d.open = true)")
    right_edges = page.locator(".objective").evaluate_all(
        "(cells) => cells.map((cell) => cell.getBoundingClientRect().right)"
    )
    assert min(right_edges) > 0
    assert max(right_edges) <= PHONE["width"]
    _, *arguments = shlex.split(page.text_content("#select-command"))
    assert arguments[1:] == [str(run), "--maximize", "count_e", f"--eval={directory.name}"]
    slot = page.get_attribute("#verdict", "data-slot")
    assert run_command(capsys, *arguments).startswith(f"slot-{slot} ")
    with (directory / "answers.csv").open(newline="") as file:
        sources = {row["source"] for row in csv.DictReader(file)}
    assert sources == {SOURCES[0], f"'{SOURCES[1]}", "-3", "{a}"}


def test_report_shows_targets_and_lowest_scoring_completions(trained_run, page):
    run = trained_run()
    records = read_jsonl(run / "answers.jsonl")
    page.goto((run / "report.html").as_uri())

    expected_targets = [row["summary"].strip() for row in read_jsonl(run / "heldout.jsonl")[:8]]
    assert page.locator(".target .text").all_text_contents() == expected_targets
    for index, table in enumerate(page.locator("#lowest table").all()):
        slot, objective = index // 2, ("count_e", "count_t")[index % 2]
        own = [record for record in records if record["point"] == f"slot-{slot}"]
        lowest = sorted(own, key=lambda record: record["scores"][objective])[:3]
        rows = table.locator("td:first-child").all_text_contents()
        assert rows == [str(record["row"]) for record in lowest]
    assert index == 7


@pytest.mark.parametrize(
    ("route", "step_count", "labels"),
    [
        ("grid", 0, []),
        ("grid", 1, ["warm-up"]),
        ("grid", 5, ["slot-0", "slot-1", "slot-2", "slot-3"]),
        ("hyper", 5, ["count_e endpoint", "count_t endpoint"]),
    ],
)
def test_progress_report_needs_only_metrics(trained_run, tmp_path, route, step_count, labels):
    finished = RunDirectory(trained_run(route))
    step_metrics = read_jsonl(finished.metrics_path)[:step_count]
    run = RunDirectory(tmp_path)
    write_jsonl(run.metrics_path, step_metrics)
    write_progress_report(run, finished.read_config())
    text = run.report_path.read_text().partition("<script>")[0]

    assert f"step {step_count} of 9" in text
    assert re.findall("●</span> (.*)</td>", text) == labels
    if route == "grid" and step_metrics:
        assert f"<td>{format_number(step_metrics[-1]['scores']['count_t'][-1])}</td>" in text


def test_training_writes_front_csv_and_svg(trained_run):
    run = trained_run()
    with (run / "front.csv").open(newline="") as file:
        _, *rows = csv.DictReader(file)

    for row, point in zip(rows, read_front(run)["points"], strict=True):
        assert float(row["scores.count_t"]) == pytest.approx(point["scores"]["count_t"])
        assert float(row["scores.count_t.low"]) < point["scores"]["count_t"]
        assert float(row["preference.count_t"]) == point["preference"]["count_t"]
    assert ElementTree.parse(run / "front.svg").getroot().tag.endswith("svg")
    assert json.loads((run / "evaluation.json").read_text())["rows"] == 24


@pytest.mark.parametrize(("name", "expected"), [("run", True), ("hyper-run", False)])
def test_slot_curves_are_detected_from_logged_preferences(name, expected):
    run = RunDirectory(ROOT / "tests/fixtures/format-1" / name)

    assert has_slot_metrics(read_jsonl(run.metrics_path), run.load_front()) == expected


@pytest.mark.parametrize("text", ["=1+1", " =1", "\t@SUM(A1)", "+cmd", "-2+3", "-1\n=2"])
def test_csv_escapes_formulas(text):
    assert next(csv.reader([format_csv_row([text, -1.5])])) == [f"'{text}", "-1.5"]
