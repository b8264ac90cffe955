"""front.svg: a static plot of the front, for a slide or a README."""

import math

from matplotlib.figure import Figure

from align.report.series import list_objective_pairs, make_series
from align.run.evaluation import EvaluationSummary

MAX_COLUMNS = 3


def draw_front(summary: EvaluationSummary) -> Figure:
    pairs = list_objective_pairs(summary.objectives)
    column_count = min(MAX_COLUMNS, len(pairs))
    row_count = math.ceil(len(pairs) / MAX_COLUMNS)
    figure = Figure(figsize=(2 + 4.4 * column_count, 4.2 * row_count))
    figure.subplots_adjust(0.8 / figure.get_figwidth(), 0.13 / row_count, 0.97, 0.96, wspace=0.25)
    for index, (x, y) in enumerate(pairs, start=1):
        axes = figure.add_subplot(row_count, column_count, index, xlabel=x, ylabel=y)
        axes.spines[["top", "right"]].set_visible(False)
        for series in make_series(summary):
            xs = series.get_scores(x)
            ys = series.get_scores(y)
            color = series.line_color
            errors = series.get_error_bars(y), series.get_error_bars(x)
            axes.errorbar(xs, ys, *errors, fmt="none", ecolor=color, elinewidth=0.8, alpha=0.3)
            style = "o-" if len(pairs) == 1 and len(xs) > 1 else "o"
            label = series.name.replace("$", r"\$")
            axes.plot(xs, ys, style, color=color, linewidth=1.2, markersize=4, label=label)
            if series.is_primary:
                axes.scatter(xs, ys, s=70, c=series.point_colors, edgecolors="white", zorder=3)
                for slot, xy in enumerate(zip(xs, ys, strict=True)):
                    axes.annotate(str(slot), xy, (6, 5), textcoords="offset points")
    figure.axes[0].legend(frameon=False, reverse=True)
    return figure
