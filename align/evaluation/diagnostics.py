"""Problems in evaluation results that a user should know about before selecting a point."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from align.config.constraints import SCORE_PREFIX, Bound
from align.evaluation.results import EvaluationResults
from align.evaluation.text_metrics import SECONDARY_ROUGE_TYPES
from align.rollout.results import has_trade_off
from align.run.evaluation import Diagnostic
from align.utils.formatting import format_number
from align.utils.statistics import average_groups, is_significantly_greater

BootstrapSamples = dict[str, NDArray]  # `means_NS`, by objective or judge

MIN_SOURCES_FOR_COLLAPSE = 8
# With fewer, a difference of the same sign on every source has a probability above 5% by chance.
MIN_SOURCES_FOR_COMPARISON = 6

# By diagnostic kind: the rate from which a slot is flagged, and the message.
TEXT_CHECKS = {
    "repetition": (0.25, "Degenerate text: {} of the text of {} is repetition."),
    "empty": (0.1, "Degenerate text: {} of the completions of {} are empty."),
    "collapse": (0.5, "Degenerate text: {} of the prompts get an identical completion from {}."),
    "cut_off_rate": (0.5, "max_new_tokens truncates {} of the completions of {}."),
    "copy_rate": (0.9, "Copying: {} of the word trigrams of {} occur in the source."),
}


def run_diagnostics(
    results: EvaluationResults,
    j_SBK: NDArray,
    score_samples: BootstrapSamples,
    judge_samples: BootstrapSamples,
    measures: dict[str, NDArray],
    bounds: Sequence[Bound] = (),
) -> list[Diagnostic]:
    """Check all points for leaked rows and missing scores, and exportable ones for the rest."""
    diagnostics = [
        *_check_leakage(results),
        *_check_missing_scores(results),
        *_check_constraints(results, bounds, score_samples, measures),
        *_check_text(results, measures),
    ]
    if (source_count := len(set(results.groups))) < MIN_SOURCES_FOR_COMPARISON:
        text = (
            "No slot significantly beats the reference policy: a comparison needs "
            f"{MIN_SOURCES_FOR_COMPARISON} distinct sources, and these examples have "
            f"{source_count}. Run `align eval` with --data on more."
        )
        return [*diagnostics, Diagnostic(kind="no_gain", text=text, points=[])]
    return [
        *diagnostics,
        *_check_reward_hacking(results, score_samples, judge_samples),
        *_check_improvement(results, score_samples),
        *_check_trade_offs(results, list(score_samples), average_groups(j_SBK, results.groups)),
        *_check_dominance(results, score_samples),
    ]


def _join_names(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def _find_improved_objectives(score_samples: BootstrapSamples, index: int) -> list[str]:
    return [
        name
        for name, means_NS in score_samples.items()
        if is_significantly_greater(means_NS[:, index], means_NS[:, 0])
    ]


def _check_leakage(results: EvaluationResults) -> Iterator[Diagnostic]:
    for front_name, count in results.leaked_row_counts.items():
        text = f"Skipped {count} examples that are in the training set of {front_name}."
        yield Diagnostic(kind="leak", text=text, points=[])


def _check_missing_scores(results: EvaluationResults) -> Iterator[Diagnostic]:
    missing_counts_S = (~results.rollout_results.scored_SB).sum(axis=1)
    if names := [results.point_names[index] for index in np.flatnonzero(missing_counts_S)]:
        text = (
            f"Up to {missing_counts_S.max()} of the {len(results.rows)} completions of "
            f"{_join_names(names)} lack a score, and are excluded from every objective's mean. "
            "`align select` counts them as the worst score."
        )
        yield Diagnostic(kind="unscored", text=text, points=names)


def _check_constraints(
    results: EvaluationResults,
    bounds: Sequence[Bound],
    score_samples: BootstrapSamples,
    measures: dict[str, NDArray],
) -> Iterator[Diagnostic]:
    for bound in bounds:
        name = bound.name.removeprefix(SCORE_PREFIX)
        means_S = measures[bound.measure] if bound.measure else score_samples[name][0]
        slacks_S = bound.sign * (means_S - bound.threshold)
        if flagged := [index for index in results.exportable_indices if slacks_S[index] < 0]:
            names = [results.point_names[index] for index in flagged]
            nearest = means_S[max(flagged, key=slacks_S.__getitem__)]
            text = (
                f"{bound.describe()} is not met at {_join_names(names)}: the mean is "
                f"{'at best ' * (len(flagged) > 1)}{format_number(nearest)}, and before training "
                f"it was {format_number(means_S[0])}. Raise front.rounds, or loosen the "
                "constraint, which may be impossible."
            )
            yield Diagnostic(kind="constraint", text=text, points=names)


def _check_text(results: EvaluationResults, measures: dict[str, NDArray]) -> Iterator[Diagnostic]:
    counters = [Counter(map(str.strip, texts)) for texts in results.rollout_results.completions_SB]
    empty_counts_S = np.array([counter.pop("", 0) for counter in counters])
    mode_counts_S = np.array([max(counter.values(), default=0) for counter in counters])
    mode_counts_S *= len(set(results.groups)) >= MIN_SOURCES_FOR_COLLAPSE
    row_count = len(results.rows)
    rates = measures | {"empty": empty_counts_S / row_count, "collapse": mode_counts_S / row_count}
    for kind, (threshold, template) in TEXT_CHECKS.items():
        if (rates_S := rates.get(kind)) is None:
            continue
        if flagged := [i for i in results.exportable_indices if rates_S[i] >= threshold]:
            names = [results.point_names[index] for index in flagged]
            rate = f"{'up to ' * (len(flagged) > 1)}{rates_S[flagged].max():.0%}"
            text = template.format(rate, _join_names(names))
            text += f" Before training it was {rates_S[0]:.0%}."
            yield Diagnostic(kind=kind, text=text, points=names)


def _check_reward_hacking(
    results: EvaluationResults, score_samples: BootstrapSamples, judge_samples: BootstrapSamples
) -> Iterator[Diagnostic]:
    """Flag the slots where an objective with a nonzero weight rose while a judge's score fell."""
    improved = {}
    for index in results.exportable_indices:
        preference = results.preferences[results.point_names[index]] or {}
        objectives = _find_improved_objectives(score_samples, index)
        improved[index] = [name for name in objectives if preference[name]]
    for judge, means_NS in judge_samples.items():
        flagged = [
            index
            for index in improved
            if improved[index] and is_significantly_greater(means_NS[:, 0], means_NS[:, index])
        ]
        if flagged and judge not in SECONDARY_ROUGE_TYPES:
            names = [results.point_names[index] for index in flagged]
            objectives = list(dict.fromkeys(name for index in flagged for name in improved[index]))
            text = (
                f"Training raised {_join_names(objectives)}, but {judge}, which was not trained "
                f"on, fell from {format_number(means_NS[0, 0])} to as low as "
                f"{format_number(means_NS[0, flagged].min())} at {_join_names(names)}. "
                "This may be reward hacking."
            )
            yield Diagnostic(kind="judge", text=text, points=names)


def _check_improvement(
    results: EvaluationResults, score_samples: BootstrapSamples
) -> Iterator[Diagnostic]:
    if not any(_find_improved_objectives(score_samples, index) for index in results.slot_indices):
        text = "No slot significantly beats the reference policy on any objective. Train longer."
        yield Diagnostic(kind="no_gain", text=text, points=[])


def _check_trade_offs(
    results: EvaluationResults, objective_names: list[str], j_SBK: NDArray
) -> Iterator[Diagnostic]:
    indices = results.slot_indices
    preferences = [results.preferences[results.point_names[index]] or {} for index in indices]
    preferences_SK = np.array([list(preference.values()) for preference in preferences])
    endpoints_K = np.array(indices)[preferences_SK.argmax(axis=0)]
    for first, second in combinations(range(len(objective_names)), 2):
        pair = [first, second]
        if not has_trade_off(j_SBK[endpoints_K[pair]][..., pair]):
            text = (
                f"{objective_names[first]} and {objective_names[second]} show no trade-off: their "
                "endpoint slots do not differ significantly. Either one adapter serves both, or "
                "the run was too short to separate them."
            )
            yield Diagnostic(kind="no_trade_off", text=text, points=[])


def _check_dominance(
    results: EvaluationResults, score_samples: BootstrapSamples
) -> Iterator[Diagnostic]:
    for index in results.exportable_indices:
        dominating_names = [
            results.point_names[other]
            for other in results.slot_indices
            if all(
                is_significantly_greater(means_NS[:, other], means_NS[:, index])
                for means_NS in score_samples.values()
            )
        ]
        if dominating_names:
            name = results.point_names[index]
            text = (
                f"{name} is dominated: every objective is significantly higher at "
                f"{_join_names(dominating_names)}."
            )
            yield Diagnostic(kind="dominated", text=text, points=[name])
