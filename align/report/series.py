"""The data series that the HTML plots and the SVG both draw."""

from itertools import combinations, cycle
from typing import NamedTuple

from matplotlib import colormaps
from matplotlib.colors import to_hex

from align.evaluation.results import EXTRA_POINT
from align.run.evaluation import EvaluationSummary, PointSummary

GRAY = "#7b818a"
BASELINE_COLORS = ("#e07b39", "#c2477f", "#3b82c4", "#8a6d3b", "#7a5cc7")
MAX_OBJECTIVE_PAIRS = 6


class Series(NamedTuple):
    name: str
    points: list[PointSummary]
    line_color: str
    point_colors: list[str]
    is_primary: bool = False

    def get_scores(self, objective: str) -> list[float]:
        return [point.scores[objective]["value"] for point in self.points]

    def get_error_bars(self, objective: str) -> tuple[list[float], list[float]]:
        """Return the distances from each score to its interval's lower and upper end."""
        scores = [point.scores[objective] for point in self.points]
        below = [score["value"] - score["low"] for score in scores]
        return below, [score["high"] - score["value"] for score in scores]


def make_palette(count: int) -> list[str]:
    return [to_hex(colormaps["viridis"](0.85 * i / max(1, count - 1))) for i in range(count)]


def make_series(summary: EvaluationSummary) -> list[Series]:
    """Return the baselines, the reference policy and the run's own front, in drawing order."""
    by_name = {point.name: point for point in summary.points}
    (run_name, slots), *baselines = (
        (front.name, [by_name[name] for name in front.points]) for front in summary.fronts
    )
    if EXTRA_POINT in by_name:
        baselines.append((EXTRA_POINT, [by_name[EXTRA_POINT]]))
    return [
        *(
            Series(name, points, color, [color] * len(points))
            for (name, points), color in zip(baselines, cycle(BASELINE_COLORS), strict=False)
        ),
        Series("before training", summary.points[:1], GRAY, [GRAY]),
        Series(run_name, slots, "#3c4149", make_palette(len(slots)), is_primary=True),
    ]


def list_objective_pairs(objectives: list[str]) -> list[tuple[str, str]]:
    return list(combinations(objectives, 2))[:MAX_OBJECTIVE_PAIRS]
