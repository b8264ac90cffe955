"""The hyper route: one hypernetwork and one critic, trained at new preferences in every step."""

import shutil
from collections.abc import Sequence

from numpy.typing import NDArray

from align.config.schema import Config
from align.lora.hypernetwork import LoRAHypernetwork
from align.models.policy import Policy
from align.pareto.spacing import ArcLength
from align.rollout.scalarization import ObjectiveBounds
from align.run.directory import RunDirectory
from align.run.trained_front import TrainedFront
from align.training.actor_critic import ActorCritic
from align.training.controller import (
    StepObservation,
    refit_to_sampled_preferences,
    sample_preferences,
)
from align.training.critic import create_critic
from align.training.routes.interface import RoundTransition


class HyperRoute:
    def __init__(self, config: Config, policy: Policy) -> None:
        self.config = config
        actor = LoRAHypernetwork(policy.layer_sizes, config.lora, len(config.objectives))
        critic = create_critic(config, policy.head_VW.shape[1], reads_preference=True)
        learning_rates = [
            (actor.shared, config.ppo.learning_rate),
            (actor.core_mlp, config.ppo.hyper_learning_rate),
        ]
        self.actor_critic = ActorCritic(policy, config.ppo, actor, critic, learning_rates)

    def get_step_preferences(self, arc_length_cdf: ArcLength, step: int) -> NDArray:
        return sample_preferences(self.config, arc_length_cdf, step)

    def load_front(self, source: TrainedFront, preferences_SK: NDArray) -> None:
        network = LoRAHypernetwork.load(
            source.run.hypernetwork_path, self.config.lora, preferences_SK.shape[1]
        )
        self.actor_critic.actor.load_state_dict(network.state_dict())

    def begin_first_round(self) -> None:
        """The warm-up already trains the whole hypernetwork."""

    def begin_next_round(
        self,
        arc_length_cdf: ArcLength,
        observations: Sequence[StepObservation],
        objective_bounds: ObjectiveBounds,
        feasible_interval: tuple[float, float],
    ) -> RoundTransition:
        if self.config.uses_surf:
            damping = self.config.front.damping
            arc_length_cdf = refit_to_sampled_preferences(arc_length_cdf, observations, damping)
        return RoundTransition(arc_length_cdf)

    def fit_final_cdf(
        self, arc_length_cdf: ArcLength, observations: Sequence[StepObservation]
    ) -> ArcLength | None:
        """Every preference has been trained, so the last round can still move the slots."""
        if not self.config.uses_surf:
            return None
        return refit_to_sampled_preferences(arc_length_cdf, observations, damping=1.0)

    def save_artifacts(self, run: RunDirectory) -> None:
        self.actor_critic.build_averaged_actor().cpu().save(run.hypernetwork_path)
        shutil.copymode(run.config_path, run.hypernetwork_path)
