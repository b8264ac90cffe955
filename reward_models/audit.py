"""Measures how well objectives agree with labels, against the baseline "prefer the longer text"."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from align.errors import UserError
from align.utils.statistics import bootstrap_statistic
from reward_models.labels import LabelledExample, get_reward_inputs
from reward_models.manager import RewardManager

MIN_RELIABLE_SOURCE_COUNT = 30
SCORING_BATCH_SIZE = 1024

# Maps each example's count in a resample to a metric, or to NaN if the metric is undefined.
Statistic = Callable[[NDArray], float]


class Estimate(BaseModel, frozen=True, serialize_by_alias=True):
    value: float | None = None  # None if the statistic is undefined
    interval: list[float] | None = None


class ObjectiveAudit(Estimate, frozen=True):
    gain_over_baseline: Estimate = Field(serialization_alias="over_longer")
    unscored_count: int = Field(serialization_alias="unscored")


class AuditResult(BaseModel, frozen=True, serialize_by_alias=True):
    """The audit of one data set. `model_dump` gives its line of `--json`."""

    dataset_name: str = Field(serialization_alias="data")
    skipped_row_count: int = Field(serialization_alias="left_out")
    trained_example_count: int = Field(serialization_alias="trained_on")
    metric: Literal["agreement", "auc"]
    example_count: int = Field(serialization_alias="examples")
    source_count: int = Field(serialization_alias="posts")
    baseline: Estimate = Field(serialization_alias="longer")
    objectives: dict[str, ObjectiveAudit]
    length_notices: list[str] = Field(serialization_alias="long_inputs")


def make_agreement_statistic(chosen_N: NDArray, rejected_N: NDArray) -> Statistic:
    """The fraction of pairs whose chosen completion scores higher. A tie counts as half."""
    wins_N = (chosen_N > rejected_N) + 0.5 * (chosen_N == rejected_N)
    return lambda counts_N: _divide_or_nan(counts_N @ wins_N, counts_N.sum())


def make_auc_statistic(scores_N: NDArray, is_faithful_N: NDArray) -> Statistic:
    """The probability that a faithful completion outscores an unfaithful one. A tie is half."""
    _, ranks_N = np.unique(scores_N, return_inverse=True)

    def compute_auc(counts_N: NDArray) -> float:
        positives_L = np.bincount(ranks_N, counts_N * is_faithful_N)
        negatives_L = np.bincount(ranks_N, counts_N * ~is_faithful_N)
        win_count = positives_L @ (negatives_L.cumsum() - negatives_L / 2)
        return _divide_or_nan(win_count, positives_L.sum() * negatives_L.sum())

    return compute_auc


def estimate_statistic(statistic: Statistic, source_hashes: Sequence[str]) -> Estimate:
    """Return the statistic and its 95% percentile interval, from resampling whole sources.

    `bootstrap_means` does not apply: an AUC is not a mean, and rows of a source are correlated.
    """
    value = statistic(np.ones(len(source_hashes)))
    if np.isnan(value):
        return Estimate()
    if len(set(source_hashes)) == 1:
        return Estimate(value=value)
    return Estimate(value=value, interval=bootstrap_statistic(statistic, source_hashes))


def audit_objectives(
    reward_manager: RewardManager,
    examples: Sequence[LabelledExample],
    dataset_name: str,
    skipped_row_count: int = 0,
    trained_example_count: int = 0,
) -> AuditResult:
    """Measure the baseline, each objective, and their difference on the examples that it scored."""
    labels = [example.is_faithful for example in examples]
    is_paired = labels[0] is None
    if not is_paired and len(set(labels)) == 1:
        raise UserError(f"every label is {labels[0]}, so the AUC is undefined. Add both classes.")

    def make_statistic(scores_NG: NDArray) -> Statistic:
        if is_paired:
            return make_agreement_statistic(*scores_NG.T)
        return make_auc_statistic(scores_NG[:, 0], np.array(labels))

    inputs = get_reward_inputs(examples)
    hashes = [example.source_hash for example in examples]
    lengths_NG = np.reshape([len(item.completion.strip()) for item in inputs], (len(examples), -1))
    baseline = make_statistic(lengths_NG)
    batches = (
        inputs[i : i + SCORING_BATCH_SIZE] for i in range(0, len(inputs), SCORING_BATCH_SIZE)
    )
    scores = np.concatenate([reward_manager.compute_scores(batch) for batch in batches])

    def audit_scores(scores_NG: NDArray) -> ObjectiveAudit:
        statistic = make_statistic(scores_NG)
        is_scored_N = ~np.isnan(scores_NG).any(axis=1)
        return ObjectiveAudit(
            **dict(estimate_statistic(lambda n: statistic(n * is_scored_N), hashes)),
            gain_over_baseline=estimate_statistic(
                lambda n: statistic(n * is_scored_N) - baseline(n * is_scored_N), hashes
            ),
            unscored_count=int((~is_scored_N).sum()),
        )

    scores_KNG = scores.T.reshape(-1, *lengths_NG.shape)
    return AuditResult(
        dataset_name=dataset_name,
        skipped_row_count=skipped_row_count,
        trained_example_count=trained_example_count,
        metric="agreement" if is_paired else "auc",
        example_count=len(examples),
        source_count=len(set(hashes)),
        baseline=estimate_statistic(baseline, hashes),
        objectives=dict(zip(reward_manager.names, map(audit_scores, scores_KNG), strict=True)),
        length_notices=reward_manager.pop_length_notices(),
    )


def format_audit_table(result: AuditResult) -> str:
    metric, unit = ("AUC", "labels") if result.metric == "auc" else ("agreement", "pairs")
    rows = [("", f"{metric} [95% interval]", "minus prefer-longer")]
    skipped_counts = {"whose source an objective was trained on": result.trained_example_count}
    for name, audit in result.objectives.items():
        gain = _format_estimate(audit.gain_over_baseline, "+")
        rows.append((name, _format_estimate(audit), gain))
        skipped_counts[f"for {name}, which returned no score"] = audit.unscored_count
    rows.append(("prefer-longer", _format_estimate(result.baseline), ""))
    width = max(len(row[0]) for row in rows)
    counts = f"{result.example_count} {unit} on {result.source_count} sources"
    lines = [f"{result.dataset_name}: {counts}"]
    lines += [f"  {name:{width}}  {value:24}  {gain}".rstrip() for name, value, gain in rows]
    lines += [f"Skipped {n} {unit} {reason}." for reason, n in skipped_counts.items() if n]
    lines += result.length_notices
    if result.source_count < MIN_RELIABLE_SOURCE_COUNT:
        lines.append("With so few sources, the intervals tend to be too narrow.")
    return "\n".join(lines)


def _format_estimate(estimate: Estimate, sign: str = "") -> str:
    if estimate.value is None:
        return "undefined"
    bounds = ", ".join(f"{bound:{sign}.3f}" for bound in estimate.interval or ())
    return f"{estimate.value:{sign}.3f}" + (f" [{bounds}]" if bounds else "")


def _divide_or_nan(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else np.nan
