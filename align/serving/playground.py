"""The playground's page, and the body of GET /v1/front, which it draws."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import numpy as np

from align.evaluation.measurements import load_measurements
from align.report.pages import ENVIRONMENT, describe_run
from align.report.series import list_objective_pairs, make_palette
from align.serving.input_processor import InputProcessor


def render_playground() -> str:
    """The page is served without the API key, so it holds nothing of the run."""
    directory = files("align.serving")
    template, script = (
        (directory / name).read_text(encoding="utf-8")
        for name in ("playground.html", "playground.js")
    )
    return ENVIRONMENT.from_string(template).render(script=script)


def describe_front(processor: InputProcessor) -> dict[str, Any]:
    trained_front = processor.trained_front
    front = trained_front.front
    measurements = load_measurements(trained_front.run, trained_front.run)
    positions: Sequence[float | None] = [point.position for point in front.points]
    if front.cdf:  # a request's position follows SURF's CDF, which placed the slots
        positions = np.linspace(0, 1, len(front.points)).tolist()
    colors = make_palette(len(front.points))
    return {
        "run": describe_run(trained_front.run, trained_front.config),
        "objectives": front.objectives,
        "axes": list_objective_pairs(front.objectives),
        "task": processor.data_config.task,
        "conversational": bool(processor.data_config.conversational),
        "columns": processor.extra_columns,
        "reference": {"scores": measurements.reference.scores},
        "scores_origin": measurements.origin,
        "points": [
            {
                "name": point.name,
                "preference": point.preference,
                "scores": point.scores,
                "position": position,
                "color": color,
            }
            for point, position, color in zip(measurements.points, positions, colors, strict=True)
        ],
    }
