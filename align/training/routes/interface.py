"""Everything in training that depends on `front.route`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from align.pareto.spacing import ArcLength
from align.rollout.scalarization import ObjectiveBounds
from align.run.directory import RunDirectory
from align.run.trained_front import TrainedFront
from align.training.actor_critic import ActorCritic
from align.training.controller import StepObservation


class RoundTransition(NamedTuple):
    arc_length_cdf: ArcLength  # for the next round
    # Only on a route whose slots have their own weights:
    j_SK: NDArray | None = None  # each slot's mean J in the previous round
    parents_S: NDArray | None = None  # the slot from which each one took most of its weights


class Route(Protocol):
    """Builds the trainable weights, and decides at which preferences they are trained."""

    actor_critic: ActorCritic[Any]

    def get_step_preferences(self, arc_length_cdf: ArcLength, step: int) -> NDArray:
        """Return the `preferences_SK` of the zero-based `step`."""

    def load_front(self, source: TrainedFront, preferences_SK: NDArray) -> None:
        """Set the weights to those of `front.init_from`, for slots at `preferences_SK`."""

    def begin_first_round(self) -> None:
        """Convert the warm-up's weights to those that the rounds train."""

    def begin_next_round(
        self,
        arc_length_cdf: ArcLength,
        observations: Sequence[StepObservation],
        objective_bounds: ObjectiveBounds,
        feasible_interval: tuple[float, float],
    ) -> RoundTransition:
        """Run the controller on the previous round's `observations`, and apply any handover."""

    def fit_final_cdf(
        self, arc_length_cdf: ArcLength, observations: Sequence[StepObservation]
    ) -> ArcLength | None:
        """Return the CDF to store in front.json, or None if slots keep their last preferences."""

    def save_artifacts(self, run: RunDirectory) -> None:
        """Write the files that a finished run needs in addition to the slots' adapters."""
