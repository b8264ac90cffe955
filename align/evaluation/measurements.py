"""The scores of a directory's report, which `select` and exports repeat."""

import json
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from align.evaluation.front import measure_points, restore_normalizer
from align.evaluation.results import EXTRA_POINT, EvaluationResults, read_scorers
from align.lora.interpolation import MIN_WEIGHT, compute_interpolation_weights
from align.run.directory import ResultsDirectory, RunDirectory
from align.run.evaluation import Diagnostic
from align.run.front import CheckpointRecord, PointRecord, SlotRecord
from align.utils.files import wrap_read_errors


class Measurements(NamedTuple):
    reference: PointRecord
    points: list[SlotRecord]
    row_count: int  # 0 for a snapshot that has not been scored, whose scores are NaN
    origin: str  # see `describe_origin`


class PreferenceRecord(PointRecord):
    preference: dict[str, float]


class PointMeasurements(NamedTuple):
    reference: PointRecord
    points: list[SlotRecord] | list[PreferenceRecord]  # the point, or else the slots around it
    row_count: int
    origin: str
    is_measured: bool  # whether `points` is the point itself
    diagnostics: list[Diagnostic]  # on `points` and on the whole run


def load_measurements(run: RunDirectory, results_directory: ResultsDirectory) -> Measurements:
    front = run.load_front()
    scorers = read_scorers(run, results_directory)
    is_run = results_directory.path == run.path
    origin = describe_origin(scorers, is_run, front.checkpoint)
    if is_run and not scorers:
        row_count = 0 if front.checkpoint else front.data.heldout
        return Measurements(front.reference, front.points, row_count, origin)
    results = EvaluationResults.read(run, results_directory)
    reference, *slots = _measure_results(run, results)
    points = [
        point.model_copy(update=dict(slot)) for point, slot in zip(front.points, slots, strict=True)
    ]
    return Measurements(reference, points, len(results.rows), origin)


def load_point_measurements(
    run: RunDirectory, preference_K: NDArray, eval_name: str | None = None
) -> PointMeasurements:
    """Return the scores of any point, on the held-out examples or on those of `eval_name`."""
    front = run.load_front()
    directory = run.get_results_directory(eval_name)
    (neighbors,) = compute_interpolation_weights(front.preferences_SK, preference_K).nonzero()
    measurements = load_measurements(run, directory)
    point_directory = ResultsDirectory(run.evals_directory / name_results(eval_name, preference_K))
    is_scored_slot = len(neighbors) == 1 and measurements.row_count > 0
    for candidate in () if is_scored_slot else (directory, point_directory):
        if point_measurements := _load_extra_point(run, candidate, preference_K):
            return point_measurements
    reference, slots, row_count, origin = measurements
    points = [slots[slot] for slot in neighbors] if row_count else []
    diagnostics = directory.load_point_diagnostics(*(point.name for point in points))
    return PointMeasurements(reference, points, row_count, origin, is_scored_slot, diagnostics)


def name_results(data_name: str | None, preference_K: Iterable[float]) -> str:
    """Return the name, under evals/, of the results of `eval --preference` or `--position`."""
    weights = (f"{weight:.6f}".rstrip("0").rstrip(".") for weight in preference_K)
    return "-".join(filter(None, [data_name, EXTRA_POINT, *weights]))


def describe_origin(
    scorers: dict[str, str] | None, is_run: bool = True, checkpoint: CheckpointRecord | None = None
) -> str:
    """Return where scores come from, as a phrase that follows "scores from"."""
    if checkpoint and not scorers:
        return f"no evaluation yet of {checkpoint.describe()}"
    if not scorers:
        return "the end of training" if is_run else "align eval"
    command = f"align eval at {checkpoint.describe()}" if checkpoint else "align eval"
    return f"{command}, with {', '.join(f'{name}={text}' for name, text in scorers.items())}"


def _load_extra_point(
    run: RunDirectory, directory: ResultsDirectory, preference_K: NDArray
) -> PointMeasurements | None:
    """Return None unless `directory` has scores of `preference_K` at the run's step."""
    if not (scorers := read_scorers(run, directory)):
        return None
    front = run.load_front()
    with wrap_read_errors(directory.evaluation_path) as path:
        preferences = {p["name"]: p["preference"] for p in json.loads(path.read_bytes())["points"]}
    if not (preference := preferences.get(EXTRA_POINT)):
        return None
    if not np.allclose(front.to_vector(preference), preference_K, rtol=0, atol=MIN_WEIGHT):
        return None
    results = EvaluationResults.read_completions(run, directory, scorers, {EXTRA_POINT: preference})
    reference, *_, measured = _measure_results(run, results)
    point = PreferenceRecord(
        **dict(measured.model_copy(update={"name": EXTRA_POINT})), preference=preference
    )
    origin = describe_origin(scorers, checkpoint=front.checkpoint)
    diagnostics = directory.load_point_diagnostics(EXTRA_POINT)
    return PointMeasurements(reference, [point], len(results.rows), origin, True, diagnostics)


def _measure_results(run: RunDirectory, results: EvaluationResults) -> list[PointRecord]:
    front = run.load_front()
    return measure_points(
        front.objectives,
        results.rollout_results,
        results.groups,
        restore_normalizer(front),
        run.read_config().ppo,
    )
