"""Writes evaluation.json, the CSV files, front.svg and report.html."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from align.config.parser import flatten_dict
from align.config.schema import Config
from align.evaluation.results import EvaluationResults
from align.report.html import render_report
from align.report.svg import draw_front
from align.run.directory import ResultsDirectory, RunDirectory
from align.run.evaluation import EvaluationSummary
from align.utils.files import format_csv_row, to_json, write_atomically, write_text
from reward_models.messages import format_transcript

MAX_CELL_CHARACTERS = 32_000  # about a spreadsheet's limit


def write_results(
    run: RunDirectory,
    directory: ResultsDirectory,
    results: EvaluationResults,
    summary: EvaluationSummary,
    config: Config | None = None,
) -> None:
    """`config` is the one that the results were computed with, by default the run's own."""
    write_text(directory.evaluation_path, to_json(summary.to_dict(), indent=1))
    _write_csv(directory.front_csv_path, _make_front_rows(summary))
    _write_csv(directory.completions_csv_path, _make_completion_rows(results, summary.objectives))
    with write_atomically(directory.svg_path) as partial_path:
        draw_front(summary).savefig(partial_path, format="svg", metadata={"Date": None})
    # The report is written last, because its presence marks the other files as complete.
    report = render_report(run, directory, results, summary, config or run.read_config())
    write_text(directory.report_path, report)


def _write_csv(path: Path, rows: Iterable[list[Any]]) -> None:
    write_text(path, "".join(map(format_csv_row, rows)))


def _make_front_rows(summary: EvaluationSummary) -> Iterator[list[Any]]:
    rows = [
        flatten_dict(point.to_dict() | {"preference": point.preference or {}})
        for point in summary.points
    ]
    # The reference policy has no preference columns, so the slots determine the column order.
    columns = list(dict.fromkeys(key for row in [*rows[1:], rows[0]] for key in row))
    yield [column.removesuffix(".value") for column in columns]
    yield from ([row.get(column) for column in columns] for row in rows)


def _make_completion_rows(results: EvaluationResults, objectives: list[str]) -> Iterator[list[Any]]:
    score_columns = [f"scores.{name}" for name in objectives]
    judge_columns = [f"judges.{name}" for name in results.judges]
    yield ["row", "source", "point", "completion", *score_columns, *judge_columns]
    point_names = results.point_names
    sources = [format_transcript(source)[:MAX_CELL_CHARACTERS] for source in results.sources]
    for (row, point), completion in np.ndenumerate(results.rollout_results.completions_SB.T):
        yield [
            results.row_indices[row],
            sources[row],
            point_names[point],
            completion,
            *results.rollout_results.scores_SBK[point, row],
            *(scores_SB[point, row] for scores_SB in results.judges.values()),
        ]
