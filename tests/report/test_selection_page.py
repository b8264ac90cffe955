"""The report's selector against `align select`."""

import json
import re
import shlex

import numpy as np
import yaml

import align
from align.cli import main
from align.evaluation.results import EvaluationResults
from align.evaluation.selection import compute_slot_bounds, load_columns
from align.evaluation.summary import summarize_results
from align.report.writer import write_results
from align.run.directory import RunDirectory
from tests.utils import DESKTOP, PHONE, run_command

CASE_COUNT = 50
ENTER_CASE = """([maximize, thresholds]) => {
  const form = document.querySelector("#constraints");
  form.elements.maximize.value = maximize;
  for (const input of form.querySelectorAll("input")) {
    input.value = thresholds[`${input.dataset.side} ${input.dataset.name}`] ?? "";
  }
  form.dispatchEvent(new Event("input"));
  const readText = (selector) => document.querySelector(selector)?.textContent;
  return {
    slot: document.querySelector("#verdict").dataset.slot,
    verdict: readText("#verdict"),
    export: readText("#export-command"),
    select: readText("#select-command"),
    feasible: [...document.querySelectorAll("[data-feasible=true]")].map((r) => r.dataset.point),
  };
}"""


def load_bounds(path):
    run = RunDirectory(path)
    results, columns, ranges = load_columns(run, run)
    return compute_slot_bounds(columns, results.groups, ranges)


def make_random_case(bounds, rng):
    """Each threshold is a slot's bound, the next float past it, or a value near it."""
    thresholds = {}
    for name in rng.choice(list(bounds), rng.integers(1, 4), replace=False):
        side, sign = [("at_least", 1), ("at_most", -1)][rng.integers(2)]
        bound = rng.choice(bounds[name].lower_S if sign > 0 else bounds[name].upper_S)
        nearby = bound + rng.normal(0, 0.3 * bounds[name].scale)
        thresholds[f"{side} {name}"] = rng.choice([bound, bound + sign * 1e-12, nearby]).item()
    return str(rng.choice(list(bounds))), thresholds


def make_flags(maximize, thresholds):
    flags = ["--maximize", maximize]
    for key, threshold in thresholds.items():
        side, name = key.split()
        flags += [f"--{side.replace('_', '-')}", f"{name}={threshold!r}"]
    return flags


def test_archived_report_exports_the_archived_weights(trained_run, run_copy, page):
    archive = RunDirectory(run_copy).archive_results()
    page.goto((archive / "report.html").as_uri())
    arguments = shlex.split(page.text_content("#export-command"))

    assert arguments[2] == str(trained_run() / archive.relative_to(run_copy))


def test_page_agrees_with_select_on_random_constraints(trained_run, page, capsys):
    run = trained_run()
    bounds = load_bounds(run)
    rng = np.random.default_rng(0)
    cases = [make_random_case(bounds, rng) for _ in range(CASE_COUNT)]
    capsys.readouterr()
    outputs = [
        (main(["select", str(run), *make_flags(*case)]), capsys.readouterr()) for case in cases
    ]
    page.goto((run / "report.html").as_uri())

    for viewport in DESKTOP, PHONE:
        page.set_viewport_size(viewport)
        for case, (status, printed) in zip(cases, outputs, strict=True):
            shown = page.evaluate(ENTER_CASE, case)
            if status:
                assert (shown["slot"], shown["feasible"], shown["export"]) == ("", [], None)
                assert re.search(r"The nearest is slot-\d+:", printed.err)[0] in shown["verdict"]
                continue
            assert printed.out.startswith(f"slot-{shown['slot']} ")
            assert shown["export"] == printed.out.splitlines()[-1].strip()
            rejected = set(re.findall(r"Passed over (slot-\d+)", printed.out))
            assert not rejected & set(shown["feasible"])
            assert bool(rejected) == ("Passed over" in shown["verdict"])
    outcomes = [printed.out[:6] or "none" for _, printed in outputs]
    print("agreement:", {outcome: outcomes.count(outcome) for outcome in sorted(set(outcomes))})
    assert len(set(outcomes)) >= 4


def test_typed_constraint_shows_bounds_and_working_commands(
    trained_run, page, serve, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    run = trained_run()
    bounds = load_bounds(run)
    best = int(bounds["count_e"].means_S.argmax())
    # The best slot's mean meets this threshold, and its bound does not.
    threshold = (bounds["count_t"].means_S[best] + bounds["count_t"].lower_S[best]) / 2
    page.goto((run / "report.html").as_uri())
    assert page.get_attribute("#verdict", "data-slot") == str(best)
    field = page.get_by_label("count_t at least")
    field.fill(str(threshold))

    slot = page.get_attribute("#verdict", "data-slot")
    assert re.search(f"over slot-{best} .* qualifies, but the lower", page.inner_text("#verdict"))
    shown = page.locator("[data-bound]").evaluate_all("(e) => e.map((b) => +b.dataset.bound)")
    assert shown == bounds["count_t"].lower_S.tolist()
    page.wait_for_selector("#front .shapelayer path", state="attached")  # the threshold's line
    assert page.text_content("#lowest > details[open] > summary").endswith(f"slot-{slot}")
    commands = {
        name: shlex.split(page.text_content(f"#{name}-command"))
        for name in ("select", "export", "serve", "request")
    }
    assert run_command(capsys, *commands["select"][1:]).startswith(f"slot-{slot} ")
    assert commands["serve"] == ["align", "serve", str(run)]
    body = json.loads(commands["request"][-1])
    reply = serve(run).post("/chat/completions", body=body, cast_to=object)
    assert reply["model"] == f"slot-{slot}"

    field.press_sequentially("e")
    assert "Enter a number for count_t at least" in page.inner_text("#verdict")
    assert not page.is_visible("#ship")


def test_training_constraints_apply_until_replaced_or_cleared(run_copy, page, capsys):
    bounds = load_bounds(run_copy)
    threshold = bounds["count_e"].lower_S.max().item()
    constraints = {"count_e": {"at_least": threshold}, "repetition": {"at_most": 1}}
    with (run_copy / "config.yaml").open("r+") as file:
        settings = yaml.safe_load(file) | {"constraints": constraints}
        file.seek(0)
        yaml.safe_dump(settings, file, sort_keys=False)
    run = RunDirectory(run_copy)
    results = EvaluationResults.read(run, run)
    write_results(run, run, results, summarize_results(results, run, run.read_config()))
    constrained_slot = int(bounds["count_e"].lower_S.argmax())
    free_slot = int(bounds["count_t"].means_S.argmax())
    page.goto(run.report_path.as_uri())

    selected = align.select(run, "count_t")
    assert selected.slot == constrained_slot != free_slot
    assert "from training: constraints.count_e.at_least=" in selected.origin
    assert align.select(run, "count_t", at_least={"count_e": -99}).slot == free_slot
    assert page.input_value("#maximize") == "count_t"
    assert page.get_attribute("#verdict", "data-slot") == str(constrained_slot)
    assert page.get_by_label("repetition at most").is_visible()
    assert "multiplier of count_e.at_least" in page.locator("#training .ytitle").all_text_contents()
    page.get_by_label("count_e at least").clear()
    assert page.get_attribute("#verdict", "data-slot") == str(free_slot)
    _, *arguments = shlex.split(page.text_content("#select-command"))
    assert run_command(capsys, *arguments).startswith(f"slot-{free_slot} ")
