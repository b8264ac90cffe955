"""Builds the record for front.json from the held-out rollouts of a run's slots."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from align.config.schema import Config, PPOConfig
from align.data.hashes import hash_source
from align.errors import UserError
from align.evaluation.results import REFERENCE
from align.pareto.metrics import gap_ratio, hypervolume, positions, spacing_cv
from align.rollout.results import RolloutResults, has_trade_off
from align.rollout.scalarization import ObjectiveBounds
from align.run.front import (
    DataCounts,
    FrontMetrics,
    FrontRecord,
    PointRecord,
    RoundRecord,
    SlotRecord,
)
from align.utils.statistics import average_groups, compute_mean_and_error
from reward_models.normalizer import RewardNormalizer


def build_front_record(
    config: Config,
    reward_normalizer: RewardNormalizer,
    preferences_SK: NDArray,
    rollout_results: RolloutResults,
    *,
    objective_bounds: ObjectiveBounds,
    cdf_G: NDArray | None,
    invocation: Sequence[int],
    steps: int,
    rounds: Sequence[RoundRecord],
    data_counts: DataCounts,
    sources: Sequence[str] | None = None,
) -> FrontRecord:
    """Measure the front. `rollout_results` holds the reference policy first, then the slots."""
    names = list(config.objectives)
    require_scores(names, rollout_results)
    has_two_objectives = len(names) == 2
    groups = None if sources is None else list(map(hash_source, sources))
    reference, *slots = measure_points(
        names, rollout_results, groups, reward_normalizer, config.ppo
    )
    j_SBK = rollout_results.compute_objective_values(reward_normalizer, config.ppo)

    def key_by_objective(values_K: NDArray) -> dict[str, float]:
        return dict(zip(names, values_K.tolist(), strict=True))

    slot_j_SK = rollout_results.select_slots(slice(1, None)).compute_mean(j_SBK[1:])
    reference_point_K = np.full(len(names), config.front.hypervolume_reference)
    return FrontRecord(
        objectives=names,
        reference=reference,
        points=[
            SlotRecord(
                **dict(slots[slot]),
                adapter=f"adapters/slot-{slot}",
                preference=key_by_objective(preference_K),
                position=positions(slot_j_SK)[slot] if has_two_objectives else None,
            )
            for slot, preference_K in enumerate(preferences_SK)
        ],
        metrics=FrontMetrics(
            hypervolume=hypervolume(-slot_j_SK, -reference_point_K),
            spacing_cv=spacing_cv(slot_j_SK) if has_two_objectives else np.nan,
            gap_ratio=gap_ratio(slot_j_SK) if has_two_objectives else np.nan,
        ),
        trade_off=has_trade_off(average_groups(j_SBK[1:], groups)) if has_two_objectives else None,
        means=key_by_objective(reward_normalizer.means_K),
        scales=key_by_objective(reward_normalizer.scales_K),
        score_ranges=tuple(reward_normalizer.score_ranges),
        kl_coef=config.ppo.kl_coef,
        missing_eos_penalty=config.ppo.missing_eos_penalty,
        hypervolume_reference=key_by_objective(reference_point_K),
        ideal=key_by_objective(objective_bounds.ideal_K),
        floor=key_by_objective(objective_bounds.floor_K),
        cdf=None if cdf_G is None else cdf_G.tolist(),
        invocation=list(invocation),
        steps=steps,
        rounds=list(rounds),
        data=data_counts,
        constraints=config.constraints,
    )


def measure_points(
    objective_names: list[str],
    rollout_results: RolloutResults,
    groups: Sequence[str] | None,
    reward_normalizer: RewardNormalizer,
    config: PPOConfig,
) -> list[PointRecord]:
    """Return the means of the reference policy and of each slot."""
    scored_SB = rollout_results.scored_SB
    counts_S = scored_SB.sum(axis=1)
    scores_SBK = np.where(scored_SB[..., None], rollout_results.scores_SBK, np.nan)
    scores_SK, errors_SK = compute_mean_and_error(scores_SBK, groups)
    deviations_SK = compute_mean_and_error(scores_SBK)[1] * np.sqrt(counts_S[:, None])
    j_SBK = rollout_results.compute_objective_values(reward_normalizer, config)
    j_SK, j_errors_SK = compute_mean_and_error(j_SBK, groups)

    def key_by_objective(values_K: NDArray) -> dict[str, float]:
        return dict(zip(objective_names, values_K.tolist(), strict=True))

    return [
        PointRecord(
            name=f"slot-{index - 1}" if index else REFERENCE,
            scores=key_by_objective(scores_SK[index]),
            standard_errors=key_by_objective(errors_SK[index]),
            standard_deviations=key_by_objective(deviations_SK[index]),
            j=key_by_objective(j_SK[index]),
            j_standard_errors=key_by_objective(j_errors_SK[index]),
            kl=rollout_results.compute_mean(rollout_results.kl_SB)[index],
            truncation_rate=rollout_results.compute_mean(rollout_results.is_truncated_SB)[index],
            length=rollout_results.compute_mean(rollout_results.lengths_SB)[index],
            completion_count=int(count),
        )
        for index, count in enumerate(counts_S)
    ]


def restore_normalizer(front: FrontRecord) -> RewardNormalizer:
    scales_K = front.to_vector(front.scales)
    return RewardNormalizer(front.to_vector(front.means), scales_K, scales_K, front.score_ranges)


def require_scores(objective_names: list[str], rollout_results: RolloutResults) -> None:
    counts_S = rollout_results.scored_SB.sum(axis=1)
    if not counts_S.all():
        missing_counts_K = np.isnan(rollout_results.scores_SBK[counts_S.argmin()]).sum(axis=0)
        raise UserError(
            f"objectives.{objective_names[missing_counts_K.argmax()]} left a point with no scored "
            "held-out completion. Fix the objective, then run the same command again."
        )
