"""Reduces evaluation results to means, confidence intervals, front metrics and diagnostics."""

import numpy as np
from numpy.typing import NDArray

from align.config.schema import Config
from align.data.conversations import get_target_text
from align.evaluation.diagnostics import run_diagnostics
from align.evaluation.front import restore_normalizer
from align.evaluation.results import EvaluationResults
from align.evaluation.text_metrics import compute_rouge
from align.pareto.metrics import compute_chord_lengths, gap_ratio, hypervolume, spacing_cv
from align.run.directory import RunDirectory
from align.run.evaluation import EvaluationSummary, FrontIntervals, FrontSummary, PointSummary
from align.utils.statistics import (
    ConfidenceInterval,
    bootstrap_means,
    compute_confidence_interval,
    estimate_interval_range,
    get_observed_range,
)


def summarize_results(
    results: EvaluationResults, run: RunDirectory, config: Config
) -> EvaluationSummary:
    """J and the hypervolume use the scales and costs of `run`, also for other runs' points."""
    front = run.load_front()
    rollout_results = results.rollout_results
    reward_normalizer = restore_normalizer(front)
    j_SBK = rollout_results.compute_objective_values(reward_normalizer, config.ppo)
    judges = results.judges
    data = config.resolve_data(isinstance(results.sources[0], list)).data
    is_summarization = data.task == "summarization"
    has_new_targets = data.reference_column != run.read_config().data.reference_column
    if is_summarization or has_new_targets or "rouge" in config.evaluation.metrics:
        targets = [get_target_text(row, data.reference_column) for row in results.rows]
        if any(targets):
            judges = compute_rouge(targets, rollout_results.completions_SB) | judges
    scores_SBK = np.where(rollout_results.scored_SB[..., None], rollout_results.scores_SBK, np.nan)
    rewards_SBK = reward_normalizer.standardize_scores(reward_normalizer.clip_outliers(scores_SBK))

    def bootstrap_standardized(values_SBK: NDArray) -> dict[str, NDArray]:
        """The KL cost makes J vary even if a score is constant, so use the raw score's margins."""
        samples = {}
        for k, name in enumerate(front.objectives):
            scores_SB, values_SB = scores_SBK[..., k], values_SBK[..., k]
            margins = np.subtract(estimate_interval_range(scores_SB), get_observed_range(scores_SB))
            low, high = margins / front.scales[name] + get_observed_range(values_SB)
            samples[name] = bootstrap_means(values_SB, results.groups, (low, high))
        return samples

    score_samples = {
        name: bootstrap_means(scores_SBK[..., k], results.groups)
        for k, name in enumerate(front.objectives)
    }
    j_samples = bootstrap_standardized(j_SBK)
    judge_samples = {
        name: bootstrap_means(values, results.groups) for name, values in judges.items()
    }
    measures = {name: values.mean(axis=1) for name, values in results.compute_measures().items()}
    bounds = config.constraint_bounds
    if not (is_summarization or any(bound.measure == "copy_rate" for bound in bounds)):
        del measures["copy_rate"]
    points = [
        PointSummary(
            name=name,
            preference=preference,
            scores=_compute_intervals(score_samples, index),
            j=_compute_intervals(j_samples, index),
            judges=_compute_intervals(judge_samples, index),
            measures={key: values_S[index] for key, values_S in measures.items()},
            metrics={key: values_S[index] for key, values_S in results.metrics.items()},
        )
        for index, (name, preference) in enumerate(results.preferences.items())
    ]
    reference_point_K = front.to_vector(front.hypervolume_reference)
    j_NSK = np.stack(list(j_samples.values()), axis=2)
    rewards_NSK = np.stack(list(bootstrap_standardized(rewards_SBK).values()), axis=2)
    j_intervals = _measure_fronts(results.fronts, j_NSK, reference_point_K)
    reward_intervals = _measure_fronts(results.fronts, rewards_NSK, reference_point_K)
    fronts = [
        FrontSummary(
            name=name,
            points=[points[index].name for index in indices],
            j=j_intervals[name],
            rewards=reward_intervals[name],
        )
        for name, indices in results.fronts.items()
    ]
    return EvaluationSummary(
        objectives=front.objectives,
        steps=front.steps,
        checkpoint=front.checkpoint,
        row_count=len(results.rows),
        scorers=results.scorers,
        points=points,
        fronts=fronts,
        diagnostics=run_diagnostics(results, j_SBK, score_samples, judge_samples, measures, bounds),
    )


def _compute_intervals(samples: dict[str, NDArray], index: int) -> dict[str, ConfidenceInterval]:
    return {
        name: compute_confidence_interval(means_NS[:, index]) for name, means_NS in samples.items()
    }


def _measure_fronts(
    fronts: dict[str, list[int]], points_NSK: NDArray, reference_point_K: NDArray
) -> dict[str, FrontIntervals]:
    intervals = {}
    first_samples: dict[str, NDArray] = {}
    for name, indices in fronts.items():
        front_NSK = points_NSK[:, indices]
        curve_NSK = (
            front_NSK if len(reference_point_K) == 2 else front_NSK * np.nan
        )  # spacing needs a curve
        samples = {
            "hypervolume": np.array(
                [hypervolume(-front_SK, -reference_point_K) for front_SK in front_NSK]
            ),
            "spacing_cv": spacing_cv(curve_NSK),
        }
        differences = {
            key: compute_confidence_interval(samples[key] - first_N)
            for key, first_N in first_samples.items()
        }
        intervals[name] = FrontIntervals(
            hypervolume=compute_confidence_interval(samples["hypervolume"]),
            spacing_cv=compute_confidence_interval(samples["spacing_cv"]),
            gap_ratio=compute_confidence_interval(gap_ratio(curve_NSK)),
            noise_cv=compute_noise_cv(front_NSK),
            minus_first=differences or None,
        )
        first_samples = first_samples or samples
    return intervals


def compute_noise_cv(points_NSK: NDArray) -> float:
    """Return the median spacing CV of an evenly spaced front with the same length and noise."""
    points_SK = points_NSK[0]
    if points_SK.shape[1] != 2:
        return np.nan
    distances_S = np.linspace(0, compute_chord_lengths(points_SK).sum(), len(points_SK))
    # Use the straight line between the endpoints, since noise can fold the measured path.
    offset_K = points_SK[-1] - points_SK[0]
    direction_K = offset_K / (np.linalg.norm(offset_K) or 1)
    even_SK = distances_S[:, None] * direction_K
    return float(np.median(spacing_cv(even_SK + points_NSK[1:] - points_SK)))
