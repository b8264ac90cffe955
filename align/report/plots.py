"""The report's plots, as the JSON that plotly.js draws."""

import math
from functools import reduce
from html import escape  # plotly interprets markup in names
from typing import Any

import numpy as np
from numpy.typing import NDArray

from align.config.schema import Config
from align.data.readers import Row
from align.report.series import GRAY, list_objective_pairs, make_palette, make_series
from align.run.evaluation import EvaluationSummary
from align.run.front import FrontRecord

Plot = dict[str, Any]
Trace = dict[str, Any]

TARGET_CURVE_POINTS = 120
MAX_ROUND_TICKS = 12


def _make_plot(traces: list[Trace], x_title: str, y_title: str, **layout: Any) -> Plot:
    axes = {"xaxis": {"title": {"text": x_title}}, "yaxis": {"title": {"text": y_title}}}
    return {"data": traces, "layout": axes | layout}


def _make_trace(name: str, xs: Any, ys: Any, color: str, mode: str = "lines") -> Trace:
    return {"name": name, "x": xs, "y": ys, "mode": mode, "line": {"color": color, "width": 1.8}}


def make_front_plots(summary: EvaluationSummary) -> list[Plot]:
    """Return a scatter plot for each pair of objectives."""
    pairs = list_objective_pairs(summary.objectives)
    plots: list[Plot] = []
    for x, y in pairs:
        traces = []
        for series in make_series(summary):
            color = series.line_color
            bar_style = {"color": f"{color}55", "thickness": 1, "width": 0, "symmetric": False}
            mode = "markers+lines" if len(pairs) == 1 and len(series.points) > 1 else "markers"
            left, right = series.get_error_bars(x)
            below, above = series.get_error_bars(y)
            scores = series.get_scores(x), series.get_scores(y)
            trace = _make_trace(escape(series.name), *scores, color, mode) | {
                "error_x": bar_style | {"arrayminus": left, "array": right},
                "error_y": bar_style | {"arrayminus": below, "array": above},
                "marker": {"color": series.point_colors, "size": 13 if series.is_primary else 8},
                "hovertext": [escape(point.name) for point in series.points],
                "hovertemplate": "%{hovertext}<br>%{x:.3f}, %{y:.3f}<extra></extra>",
            }
            if series.is_primary:
                slots = list(range(len(series.points)))
                trace |= {"mode": f"{mode}+text", "text": slots, "textposition": "top right"}
            traces.append(trace)
        plots.append(_make_plot(traces, x, y, showlegend=not plots))
    return plots


def make_profile_plot(summary: EvaluationSummary, front: FrontRecord) -> Plot:
    """Return a parallel-coordinates plot of the slots, for three or more objectives."""
    reference = summary.points[0]
    slots = make_series(summary)[-1]
    traces = []
    for point, color in zip([reference, *slots.points], [GRAY, *slots.point_colors], strict=True):
        gains = [
            (point.scores[name]["value"] - reference.scores[name]["value"]) / front.scales[name]
            for name in summary.objectives
        ]
        traces.append(_make_trace(point.name, summary.objectives, gains, color, "lines+markers"))
    plot = _make_plot(traces, "", "standardized gain from training", showlegend=True)
    plot["layout"]["xaxis"]["type"] = "category"
    return plot


def make_controller_plots(front: FrontRecord) -> list[Plot]:
    """Return the arc-length CDF after each SURF update, and the slots' weights in each round."""
    weight_title = f"weight of {front.objectives[1]}"
    cdf_traces = [_make_trace("start", [0, 1], [0, 1], GRAY)]
    for record, color in zip(front.rounds, make_palette(len(front.rounds)), strict=True):
        weights_G = np.linspace(0, 1, len(record.cdf))
        cdf_traces.append(_make_trace(f"after round {record.round}", weights_G, record.cdf, color))
    preferences = [*(record.preferences_SK for record in front.rounds), front.preferences_SK]
    weights_NS = np.array(preferences)[..., 1]
    rounds_N = np.arange(1, len(weights_NS) + 1)
    weight_traces = [
        _make_trace(f"slot-{slot}", rounds_N, weights_NS[:, slot], color, "lines+markers")
        for slot, color in enumerate(make_palette(len(front.points)))
    ]
    weight_plot = _make_plot(weight_traces, "round", weight_title)
    weight_plot["layout"]["xaxis"]["dtick"] = math.ceil(len(rounds_N) / MAX_ROUND_TICKS)
    return [_make_plot(cdf_traces, weight_title, "fraction of arc length"), weight_plot]


def has_slot_metrics(step_metrics: list[Row], front: FrontRecord) -> bool:
    """Whether the log follows the front's slots, and not preferences sampled at each step."""
    final = dict(zip(front.objectives, front.preferences_SK.T.tolist(), strict=True))
    return any(metrics["preferences"] == final for metrics in step_metrics)


def make_training_plots(step_metrics: list[Row], config: Config, per_slot: bool) -> list[Plot]:
    """Return a plot for each metric, with a curve for each slot or else for each endpoint."""
    objectives = list(config.objectives)
    # By label: the color, and each step's metrics with the index to read from them.
    curves: dict[str, tuple[str, list[tuple[Row, int]]]] = {}
    if per_slot:
        shared_steps = [metrics for metrics in step_metrics if len(metrics["kl"]) == 1]
        if shared_steps:
            curves["warm-up"] = GRAY, [(metrics, 0) for metrics in shared_steps]
        if slot_steps := step_metrics[len(shared_steps) :]:
            for slot, color in enumerate(make_palette(len(slot_steps[0]["kl"]))):
                curves[f"slot-{slot}"] = color, [(metrics, slot) for metrics in slot_steps]
    else:
        for name, color in zip(objectives, make_palette(len(objectives)), strict=True):
            indices = [int(np.argmax(metrics["preferences"][name])) for metrics in step_metrics]
            curves[f"{name} endpoint"] = color, list(zip(step_metrics, indices, strict=True))
    window = max(1, len(step_metrics) // TARGET_CURVE_POINTS)
    # By title: the keys that lead to the metric in a step's record.
    paths = {name: ["scores", name] for name in objectives}
    paths |= {"KL, in nats": ["kl"], "tokens per completion": ["length"]}
    for bound in config.constraint_bounds:
        if bound.measure not in (None, "kl", "length"):
            paths[bound.name] = ["constraints", bound.key, "mean"]
        paths[f"multiplier of {bound.key}"] = ["constraints", bound.key, "multiplier"]
    plots = []
    for title, path in paths.items():
        traces = []
        for label, (color, entries) in curves.items():
            steps = [metrics["step"] for metrics, _ in entries]
            values = [_get_metric(metrics, path, index) for metrics, index in entries]
            xs = _average_windows(steps, window)
            mode = "markers" if len(xs) == 1 else "lines"
            traces.append(_make_trace(label, xs, _average_windows(values, window), color, mode))
        plots.append(_make_plot(traces, "step", title))
    return plots


def _get_metric(metrics: Row, path: list[str], index: int) -> float | None:
    """Return None if the step lacks the metric, as a warm-up from another run may."""
    values: Any = reduce(lambda parent, key: parent.get(key, {}), path, metrics)
    return values[index] if values else None


def _average_windows(values: list[Any], window: int) -> NDArray:
    """Average consecutive windows, dropping the remainder at the start."""
    return np.array(values[len(values) % window :], dtype=float).reshape(-1, window).mean(axis=1)
