"""The grid route: one adapter and one critic per slot, replicated from a shared warm-up."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from align.config.schema import Config
from align.lora.grid import LoRAGrid
from align.lora.interpolation import compute_interpolation_weights
from align.lora.weights import stack_adapters
from align.models.policy import Policy
from align.pareto.spacing import ArcLength
from align.rollout.scalarization import ObjectiveBounds
from align.run.directory import RunDirectory
from align.run.trained_front import TrainedFront
from align.training.actor_critic import ActorCritic
from align.training.controller import (
    StepObservation,
    compute_controller_update,
    get_slot_preferences,
)
from align.training.critic import create_critic
from align.training.routes.interface import RoundTransition


class GridRoute:
    def __init__(self, config: Config, policy: Policy) -> None:
        self.config = config
        actor = LoRAGrid(policy.layer_sizes, config.lora)
        critic = create_critic(config, policy.head_VW.shape[1], reads_preference=False)
        learning_rates = [(actor, config.ppo.learning_rate)]
        self.actor_critic = ActorCritic(policy, config.ppo, actor, critic, learning_rates)

    def get_step_preferences(self, arc_length_cdf: ArcLength, step: int) -> NDArray:
        if step < self.config.front.warmup_steps:
            objective_count = len(self.config.objectives)
            return np.full((1, objective_count), 1 / objective_count)
        return get_slot_preferences(self.config, arc_length_cdf)

    def load_front(self, source: TrainedFront, preferences_SK: NDArray) -> None:
        """As in a handover, interpolate each factor, which keeps the rank."""
        self.begin_first_round()
        anchors_AK = preferences_SK if source.config.front.route == "hyper" else source.slots_SK
        adapters = stack_adapters([source.build_adapter(anchor_K) for anchor_K in anchors_AK])
        weights_SA = np.array(
            [compute_interpolation_weights(anchors_AK, p) for p in preferences_SK]
        )
        self.actor_critic.actor.copy_mixtures(adapters, torch.from_numpy(weights_SA).float())

    def begin_first_round(self) -> None:
        if len(self.actor_critic.actor.lora_a_SP) == 1:  # otherwise `load_front` has set the slots
            self.actor_critic.replicate_slots(self.config.front.slots)

    def begin_next_round(
        self,
        arc_length_cdf: ArcLength,
        observations: Sequence[StepObservation],
        objective_bounds: ObjectiveBounds,
        feasible_interval: tuple[float, float],
    ) -> RoundTransition:
        update = compute_controller_update(
            self.config, arc_length_cdf, observations, objective_bounds, feasible_interval
        )
        self.actor_critic.interpolate_slots(update.handover_weights_SS)
        parents_S = update.handover_weights_SS.argmax(axis=1)
        return RoundTransition(update.arc_length_cdf, update.j_SK, parents_S)

    def fit_final_cdf(
        self, arc_length_cdf: ArcLength, observations: Sequence[StepObservation]
    ) -> None:
        """A slot is valid only at the preference that it was trained at."""

    def save_artifacts(self, run: RunDirectory) -> None:
        """The slots' adapters hold all of the weights."""
