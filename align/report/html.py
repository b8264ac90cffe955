"""report.html: a self-contained page that works offline."""

from typing import Any

from plotly.offline import get_plotlyjs

from align.config.schema import Config
from align.evaluation import selection
from align.evaluation.measurements import describe_origin
from align.evaluation.results import EvaluationResults
from align.report import plots
from align.report.examples import list_lowest_scoring, list_samples
from align.report.pages import ENVIRONMENT, describe_run
from align.report.series import make_series
from align.run.directory import ResultsDirectory, RunDirectory
from align.run.evaluation import EvaluationSummary
from align.utils.files import read_jsonl
from align.utils.formatting import format_number
from align.utils.statistics import get_observed_range

MAX_SOURCE_CHARACTERS = 3000


def render_report(
    run: RunDirectory,
    directory: ResultsDirectory,
    results: EvaluationResults,
    summary: EvaluationSummary,
    config: Config,
) -> str:
    """`directory` must already hold the completions and evaluation.json."""
    front = run.load_front()
    has_two_objectives = len(front.objectives) == 2
    step_metrics = read_jsonl(run.metrics_path)
    has_slot_curves = plots.has_slot_metrics(step_metrics, front)
    return ENVIRONMENT.get_template("report.html.jinja").render(
        name=run.name,
        config=config,
        front=front,
        objectives=summary.objectives,
        summary=summary,
        results=results,
        origin=describe_origin(summary.scorers, checkpoint=summary.checkpoint),
        selection=_make_selection_data(run, directory, summary, config),
        samples=list_samples(results, config.data),
        lowest_scoring=list_lowest_scoring(results, config.data),
        max_characters=MAX_SOURCE_CHARACTERS,
        has_two_objectives=has_two_objectives,
        colors={
            point.name: color
            for series in make_series(summary)
            for point, color in zip(series.points, series.point_colors, strict=True)
        },
        plots={
            "front": plots.make_front_plots(summary),
            "profile": [] if has_two_objectives else [plots.make_profile_plot(summary, front)],
            "controller": plots.make_controller_plots(front) if config.uses_surf else [],
            "training": plots.make_training_plots(step_metrics, config, has_slot_curves),
        },
        plotly=get_plotlyjs(),
    )


def _make_selection_data(
    run: RunDirectory, directory: ResultsDirectory, summary: EvaluationSummary, config: Config
) -> dict[str, Any]:
    """Return the input of selection.js, from the files and functions that `align select` uses."""
    results, values, ranges = selection.load_columns(run, directory)
    thresholds = {name: c.model_dump(exclude_none=True) for name, c in config.constraints.items()}
    columns = [
        {
            "name": name,
            "objective": summary.objectives[index] if index < len(summary.objectives) else None,
            "scale": bounds.scale,
            "means": bounds.means_S,
            "at_least": bounds.lower_S,
            "at_most": bounds.upper_S,
            "thresholds": thresholds.get(name, {}),
            "range": " to ".join(map(format_number, get_observed_range(bounds.means_S))),
        }
        for index, (name, bounds) in enumerate(
            selection.compute_slot_bounds(values, results.groups, ranges).items()
        )
    ]
    objective_columns = [column["name"] for column in columns if column["objective"]]
    return {
        "run": describe_run(run, config),
        "eval_name": None if directory.path == run.path else directory.path.name,
        "template_columns": sorted({*config.data.prompt_columns} - {config.data.source_column}),
        "columns": columns,
        "maximize": min(objective_columns, key=thresholds.__contains__),  # the first unconstrained
        "colors": make_series(summary)[-1].point_colors,
        "diagnostics": [diagnostic.to_dict() for diagnostic in summary.diagnostics],
    }
