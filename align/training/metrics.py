"""The metrics of one training step."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from align.training.constraints import BoundStatus


class StepMetrics(NamedTuple):
    objective_names: list[str]
    seconds: float
    phase_seconds: dict[str, float]
    compilation_count: int  # since the process started
    gpu_memory_gib: float | None
    preferences_SK: NDArray
    scores_SK: NDArray
    missing_score_counts_SK: NDArray
    reward_S: NDArray  # the preference-weighted mean J
    kl_S: NDArray
    length_S: NDArray
    truncation_rate_S: NDArray
    clip_fraction_S: NDArray
    explained_variance_S: NDArray
    policy_loss_S: NDArray
    value_loss_S: NDArray | None  # None without a critic
    reward_metrics: dict[str, float]  # what Python rewards passed to `log_metric`
    bound_statuses: list[BoundStatus]

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics under their keys in metrics.jsonl and trackers, part of format 1."""

        def key_by_objective(values_SK: NDArray) -> dict[str, NDArray]:
            return dict(zip(self.objective_names, values_SK.T, strict=True))

        constraints = {
            bound.key: {"mean": means_S, "target": targets_S, "multiplier": multipliers_S}
            for bound, means_S, targets_S, _, multipliers_S in self.bound_statuses
        }
        optional_metrics = {
            "constraints": constraints or None,
            "value_loss": self.value_loss_S,
            "reward_metrics": self.reward_metrics or None,
        }
        return {
            "seconds": self.seconds,
            "phase_seconds": self.phase_seconds,
            "compilations": self.compilation_count,
            "memory_gib": self.gpu_memory_gib,
            "preferences": key_by_objective(self.preferences_SK),
            "scores": key_by_objective(self.scores_SK),
            "missing_scores": key_by_objective(self.missing_score_counts_SK),
            "reward": self.reward_S,
            "kl": self.kl_S,
            "length": self.length_S,
            "cut_off_rate": self.truncation_rate_S,
            "clip_fraction": self.clip_fraction_S,
            "explained_variance": self.explained_variance_S,
            "policy_loss": self.policy_loss_S,
        } | {key: value for key, value in optional_metrics.items() if value is not None}
