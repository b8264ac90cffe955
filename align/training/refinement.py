"""`front.init_from`: a new run starts from the exported front of a finished one."""

from typing import NamedTuple

import numpy as np
import torch

from align.data.splits import DataSplits
from align.evaluation.front import restore_normalizer
from align.pareto.spacing import ArcLength
from align.rollout.scalarization import ObjectiveBounds
from align.run.directory import RunDirectory
from align.run.slots import get_slot_preferences
from align.run.trained_front import TrainedFront
from align.training.constraints import MultiplierState
from align.training.input_changes import validate_rewards, validate_weights
from align.training.trainer import Trainer
from reward_models.normalizer import RewardNormalizer


class InitialState(NamedTuple):
    reward_normalizer: RewardNormalizer
    objective_bounds: ObjectiveBounds
    arc_length_cdf: ArcLength
    multipliers: MultiplierState


@torch.no_grad()
def load_initial_front(
    trainer: Trainer, splits: DataSplits, source: RunDirectory, measured: RewardNormalizer
) -> InitialState:
    """Load the weights of `source` into `trainer`. The optimizer and any critic start afresh.

    `measured` supplies the reference policy's standard deviations, which front.json lacks.
    """
    config = trainer.config
    _validate_inputs(trainer, splits, source)
    trained_front = TrainedFront(source.path)
    front = trained_front.front
    arc_length_cdf = _restore_cdf(trained_front) if config.uses_surf else ArcLength.uniform()
    trainer.route.load_front(trained_front, get_slot_preferences(config, arc_length_cdf))
    bounds = ObjectiveBounds(front.to_vector(front.ideal), front.to_vector(front.floor))
    integrals = {key: np.array(values_S) for key, values_S in front.multipliers.items()}
    return InitialState(
        restore_normalizer(front)._replace(deviations_K=measured.deviations_K),
        bounds.apply_settings(config),
        arc_length_cdf,
        MultiplierState(front.preferences_SK, integrals),
    )


def _validate_inputs(trainer: Trainer, splits: DataSplits, source: RunDirectory) -> None:
    """The stored completions index the training rows, so only the same data can check rewards."""
    fingerprint = source.load_fingerprint()
    if not (fingerprint and trainer.distributed.is_main_process):
        return
    config = trainer.config
    validate_weights(source, config, fingerprint)
    if fingerprint.data_digest == splits.compute_digest():
        device = trainer.distributed.device
        validate_rewards(source, config, fingerprint, splits.train, trainer.reward_manager, device)


def _restore_cdf(trained_front: TrainedFront) -> ArcLength:
    """Return a CDF under which the slots are evenly spaced. It uses no held-out score."""
    if cdf_G := trained_front.front.cdf:
        return ArcLength(np.array(cdf_G))
    positions_S1 = np.linspace(0, 1, len(trained_front.slots_SK))[:, None]
    return ArcLength.uniform().refit(trained_front.slots_SK, positions_S1, damping=1.0)
