"""`align.evaluate`."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from align.api.arguments import Dataset, Objectives, StrPath, convert_examples, convert_objectives
from align.api.run import Run
from align.data.options import DEFAULT_READ_OPTIONS, ReadOptions
from align.errors import UserError, format_suggestion
from align.evaluation.evaluator import Evaluator
from align.evaluation.measurements import load_measurements
from align.report.pipeline import evaluate_and_report
from align.report.terminal import print_summary
from align.run.directory import RunDirectory
from align.run.evaluation import EvaluationSummary
from align.run.snapshot import open_run
from align.utils.console import log_to_console, make_console


class Evaluation(NamedTuple):
    summary: EvaluationSummary  # the content of evaluation.json
    report_path: Path
    name: str | None  # the `eval_name` of `select` and `export`; None for the run's own report

    @property
    def run_path(self) -> Path:
        """The run that was scored: a snapshot, if the run is unfinished."""
        return self.report_path.parents[2 if self.name else 0]


def evaluate(
    run: StrPath,
    data: StrPath | Dataset | None = None,
    *,
    preference: Mapping[str, float] | None = None,
    position: float | None = None,
    against: StrPath | Sequence[StrPath] = (),
    objectives: Objectives | None = None,
    judges: Objectives | None = None,
    overrides: Mapping[str, Any] | None = None,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
) -> Evaluation:
    """Score a run against the reference policy, the soup and other runs, and write its report.

    Args:
        run: A run directory, or the result of `align.train`.
        data: A file or a data set to use instead of the held-out examples.
        preference: Weights by objective, of a point to score in place of the soup.
        position: Such a point, as a fraction of the front's arc length.
        against: Other runs to score on the same examples.
        objectives: As passed to `align.train`. Needed for functions, unless `run` is its result.
        judges: Additional scores, in the form of `objectives`.
        overrides: Settings by dotted key, as `align eval` takes them.
        read_options: How to read the file `data`.
    """
    settings: dict[str, Any] = dict(run.functions) if isinstance(run, Run) else {}
    if objectives:
        settings |= _find_objective_changes(RunDirectory(Path(run)), objectives)
    for name, spec in convert_objectives(judges or {}).items():
        settings[f"evaluation.judges.{name}"] = spec
    other_runs = [against] if isinstance(against, str | PathLike) else against
    console = make_console()
    with log_to_console(console):
        evaluator = Evaluator(
            Path(run),
            convert_examples(data),
            list(map(Path, other_runs)),
            settings | dict(overrides or {}),
            read_options,
            preference,
            position,
        )
        summary = evaluate_and_report(evaluator)
    directory = evaluator.results_directory
    print_summary(console, summary, directory)
    eval_name = None if directory is evaluator.run else directory.path.name
    return Evaluation(summary, directory.report_path, eval_name)


def open_scored_run(run: StrPath, eval_name: str | None) -> RunDirectory:
    """Return the run's newest front. Score it first, if it is a snapshot without the results."""
    directory = open_run(Path(run))
    if eval_name is None and not load_measurements(directory, directory).row_count:
        console = make_console()
        console.stderr = True  # the caller's stdout may be JSON
        with log_to_console(console):
            functions = run.functions if isinstance(run, Run) else {}
            evaluate_and_report(Evaluator(directory.path, overrides=dict(functions)))
    return directory


def _find_objective_changes(run: RunDirectory, objectives: Objectives) -> dict[str, Any]:
    """Return the settings of `objectives` that differ from the run's, by dotted key."""
    saved_specs = run.read_config().objectives
    changes = {}
    for name, settings in convert_objectives(objectives).items():
        if name not in saved_specs:
            raise UserError(
                f"this run has no objective {name}. {format_suggestion(name, saved_specs)} "
                "Pass an additional score in judges."
            )
        spec = run.read_config({f"objectives.{name}": settings}).objectives[name]
        for key, value in settings.items():
            if getattr(spec, key) != getattr(saved_specs[name], key, None):
                changes[f"objectives.{name}.{key}"] = value
    return changes
