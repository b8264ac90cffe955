"""The evaluation summary as a terminal table."""

import math

from rich.console import Console

from align.evaluation.measurements import describe_origin
from align.evaluation.text_metrics import SECONDARY_ROUGE_TYPES
from align.run.directory import ResultsDirectory
from align.run.evaluation import EvaluationSummary
from align.utils.console import make_table
from align.utils.formatting import format_interval, format_number, format_weights


def print_summary(
    console: Console, summary: EvaluationSummary, results_directory: ResultsDirectory
) -> None:
    judges = [name for name in summary.points[0].judges if name not in SECONDARY_ROUGE_TYPES]
    table = make_table("point", "preference", *summary.objectives, *judges, "KL")
    for point in summary.points:
        scores = (
            f"{format_number(score['value'])} ±{format_number((score['high'] - score['low']) / 2)}"
            for score in point.scores.values()
        )
        values = [*(point.judges[name]["value"] for name in judges), point.measures["kl"]]
        weights = format_weights((point.preference or {}).values())
        table.add_row(point.name, weights, *scores, *map(format_number, values))
    console.print(f"\nMeans on {summary.row_count} held-out examples, with 95% intervals:", table)
    origin = describe_origin(summary.scorers, checkpoint=summary.checkpoint)
    console.print(f"Scores from {origin}.", soft_wrap=True)
    for front in summary.fronts:
        metrics = {"hypervolume": front.j.hypervolume, "spacing CV": front.j.spacing_cv}
        text = ", ".join(
            f"{name} {format_number(interval['value'])} ({format_interval(interval)})"
            for name, interval in metrics.items()
            if not math.isnan(interval["value"])
        )
        console.print(f"{front.name}: {text}", soft_wrap=True)
    for diagnostic in summary.diagnostics:
        console.print(f"! {diagnostic.text}", soft_wrap=True)
    console.print(f"Report: {results_directory.report_path.resolve()}", soft_wrap=True)
