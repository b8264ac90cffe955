"""Saving and restoring training."""

import hashlib
import logging
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from align.data.splits import DataSplits
from align.errors import UserError
from align.lora.weights import Adapters
from align.models.memory import MAX_GPU_SNAPSHOT_BYTES
from align.pareto.spacing import ArcLength
from align.rollout.scalarization import ObjectiveBounds
from align.run.checkpoint import (
    CorruptCheckpointError,
    read_checkpoint,
    read_checkpoint_state,
    write_checkpoint,
)
from align.run.directory import RunDirectory
from align.run.fingerprint import Fingerprint
from align.run.front import RoundRecord
from align.run.layout import LayoutRecord
from align.training.actor_critic import ActorCritic
from align.training.constraints import MultiplierState
from align.training.controller import StepObservation
from align.training.input_changes import (
    create_fingerprint,
    make_change_error,
    validate_data,
    validate_rewards,
    validate_weights,
)
from align.training.refinement import load_initial_front
from align.training.trainer import Trainer
from align.utils.files import to_json, write_text
from reward_models.normalizer import RewardNormalizer

logger = logging.getLogger(__name__)


@dataclass
class TrainState:
    """What a checkpoint holds in addition to the tensors of `ActorCritic`."""

    reward_normalizer: RewardNormalizer
    objective_bounds: ObjectiveBounds
    inputs_digest: str  # of the data and the initial adapter
    step: int = 0  # the number of completed steps
    arc_length_cdf: ArcLength = field(default_factory=ArcLength.uniform)
    observations: list[StepObservation] = field(default_factory=list)  # of the current round
    unscored_step_counts_K: NDArray | int = 0  # consecutive steps with no finite score
    rounds: list[RoundRecord] = field(default_factory=list)
    multipliers: MultiplierState = field(default_factory=MultiplierState.create_empty)


class CheckpointWriter:
    """Saves a run's checkpoints. Another thread may `flush` while a step changes the weights."""

    def __init__(self, run: RunDirectory, actor_critic: ActorCritic, warmup_steps: int) -> None:
        self.run = run
        self.actor_critic = actor_critic
        self.warmup_steps = warmup_steps
        self.lock = threading.Lock()
        self.snapshot: tuple[dict[str, Tensor], TrainState] | None = None

    def save_state(self, state: TrainState) -> None:
        with self.lock:
            self._write_files(self.actor_critic.get_checkpoint_tensors(), state)

    def take_snapshot(self, state: TrainState) -> None:
        """Copy the finished step on its device, which needs no synchronization, if it is small."""
        state = replace(state, observations=[*state.observations], rounds=[*state.rounds])
        tensors = self.actor_critic.get_checkpoint_tensors()
        is_large = sum(tensor.nbytes for tensor in tensors.values()) > MAX_GPU_SNAPSHOT_BYTES
        device = "cpu" if is_large else None
        with self.lock:
            self.snapshot = None  # frees its memory for the new one
            self.snapshot = {key: t.to(device, copy=True) for key, t in tensors.items()}, state

    def flush(self) -> None:
        """Save the last finished step, unless it is saved already."""
        with self.lock:
            if self.snapshot:
                self._write_files(*self.snapshot)

    def _write_files(self, tensors: Mapping[str, Tensor], state: TrainState) -> None:
        if state.step == self.warmup_steps:
            save_checkpoint(self.run.warmup_path, tensors, state)
        save_checkpoint(self.run.get_checkpoint_path(state.step), tensors, state)
        self.run.prune_checkpoints()
        self.snapshot = None


def load_or_initialize_state(trainer: Trainer, splits: DataSplits, run: RunDirectory) -> TrainState:
    """Start from the run's latest checkpoint, else from `front.warmup_from`, else from step 0.

    At step 0, the weights are those of `front.init_from`, if it is set.
    This loads the trainer's weights, and rolls the files of `run` back to the same step.
    """
    config = trainer.config.resolve_defaults(trainer.base.revision)
    actor_critic = trainer.actor_critic
    inputs_digest = _compute_inputs_digest(splits, trainer.base.saved_factors)
    source_run = run
    corrupt_paths: list[Path] = []
    if checkpoints := run.list_checkpoints():
        fallbacks = [run.warmup_path] if run.warmup_path.exists() else []
        state, corrupt_paths = _load_latest_valid_checkpoint(checkpoints + fallbacks, actor_critic)
        fingerprint = _validate_inputs(trainer, splits, run, inputs_digest, state)
        logger.info(f"Resuming after step {state.step}")
    elif config.front.warmup_from:
        source_run = RunDirectory(config.front.warmup_from)
        warmup_path = source_run.get_warmup_checkpoint(config)
        state, _ = _load_latest_valid_checkpoint([warmup_path], actor_critic)
        fingerprint = _validate_inputs(trainer, splits, source_run, inputs_digest, state)
        logger.info(f"Starting from the warm-up checkpoint of {source_run.path}")
    else:
        logger.info("Calibrating the objectives")
        normalizer, results = trainer.calibrate_rewards()
        for notice in trainer.reward_manager.pop_length_notices():
            logger.info(notice)
        batches = trainer.get_calibration_batches(results)
        dtype = trainer.policy.device_config.dtype
        fingerprint = create_fingerprint(config, splits, batches, normalizer, dtype)
        reference_j_1K = np.zeros((1, len(config.objectives)))
        objective_bounds = ObjectiveBounds.from_points(reference_j_1K, normalizer, config)
        state = TrainState(normalizer, objective_bounds, inputs_digest)
        if init_from := config.front.init_from:
            initial = load_initial_front(trainer, splits, RunDirectory(init_from), normalizer)
            state = replace(state, **initial._asdict())
            logger.info(f"Starting from the front and the calibration of {init_from}")
    trainer.distributed.barrier()  # all processes read before the main one writes
    if trainer.distributed.is_main_process:
        if run.front_path.exists():
            logger.info(f"Kept the finished front in {run.archive_results()}")
        if not state.step:
            # An aborted run may have left one with other settings.
            run.warmup_path.unlink(missing_ok=True)
        run.initialize_files(config, splits, source_run.metrics_path, state.step)
        run.write_fingerprint(fingerprint)
        layout = LayoutRecord.from_policy(trainer.policy, trainer.data_counts)
        write_text(run.layout_path, to_json(layout.to_dict()))
        checkpoint_path = run.get_checkpoint_path(state.step)
        tensors = actor_critic.get_checkpoint_tensors()
        if source_run is not run or state.step == config.front.warmup_steps == 0:
            save_checkpoint(run.warmup_path, tensors, state)
        if source_run is not run or len(corrupt_paths) == len(checkpoints) > 0:
            save_checkpoint(checkpoint_path, tensors, state)
        for path in set(corrupt_paths) - {checkpoint_path}:
            path.replace(path.with_suffix(".damaged"))
    return state


def read_data_digest(run: RunDirectory) -> str | None:
    """Return the data's digest from the newest readable checkpoint, without its tensors."""
    for path in run.list_checkpoints():
        with suppress(CorruptCheckpointError, KeyError):
            return str(read_checkpoint_state(path)["inputs_digest"]).split()[0]
    return None


def save_checkpoint(path: Path, tensors: Mapping[str, Tensor], state: TrainState) -> None:
    write_checkpoint(path, tensors, _serialize_state(state))


def load_checkpoint(path: Path, actor_critic: ActorCritic) -> TrainState:
    tensors, record = read_checkpoint(path)
    actor_critic.load_checkpoint_tensors(tensors)
    return _deserialize_state(record)


def _load_latest_valid_checkpoint(
    paths: list[Path], actor_critic: ActorCritic
) -> tuple[TrainState, list[Path]]:
    """Try `paths`, newest first. Return the state, and the corrupt paths that were skipped."""
    for index, path in enumerate(paths):
        try:
            return load_checkpoint(path, actor_critic), paths[:index]
        except CorruptCheckpointError as error:
            logger.info(f"{path} is corrupt ({error}); skipping it")
    raise UserError(
        f"every checkpoint in {paths[0].parent} is corrupt. Restore one from a backup, or start a "
        "new run in another output_dir."
    )


def _validate_inputs(
    trainer: Trainer, splits: DataSplits, run: RunDirectory, inputs_digest: str, state: TrainState
) -> Fingerprint:
    """Raise unless the trainer has the inputs that `state` of `run` was trained with."""
    config = trainer.config
    validate_data(run, config, inputs_digest.split()[0], state.inputs_digest.split()[0])
    if inputs_digest != state.inputs_digest:
        raise make_change_error(run, "the weights of model.adapter")
    fingerprint = run.load_fingerprint()
    if not fingerprint:  # as in format 1: record one for the next resume
        batches = trainer.get_calibration_batches(trainer.calibrate_rewards()[1])
        dtype = trainer.policy.device_config.dtype
        return create_fingerprint(config, splits, batches, state.reward_normalizer, dtype)
    if trainer.distributed.is_main_process:
        validate_weights(run, config, fingerprint)
        device = trainer.distributed.device
        validate_rewards(run, config, fingerprint, splits.train, trainer.reward_manager, device)
    return fingerprint


def _compute_inputs_digest(splits: DataSplits, initial_adapter: Adapters) -> str:
    factors = (factor.numpy().tobytes() for lora in initial_adapter.values() for factor in lora)
    return f"{splits.compute_digest()} {hashlib.sha256(b''.join(factors)).hexdigest()}"


def _serialize_state(state: TrainState) -> dict[str, Any]:
    """Return the checkpoint's JSON. Its keys and the order in each list are part of the format."""
    normalizer = state.reward_normalizer
    anchors_AK, integrals = state.multipliers
    return {
        "calibration": [normalizer.means_K, normalizer.scales_K, normalizer.deviations_K],
        "score_ranges": normalizer.score_ranges,
        "span": [state.objective_bounds.ideal_K, state.objective_bounds.floor_K],
        "inputs_digest": state.inputs_digest,
        "step": state.step,
        "arc": state.arc_length_cdf.cdf_G,
        "evidence": [[step.preferences_SK, step.j_SBK] for step in state.observations],
        "unscored_steps_K": state.unscored_step_counts_K,
        "rounds": [record.to_dict() for record in state.rounds],
    } | ({"multipliers": [anchors_AK, integrals]} if integrals else {})


def _deserialize_state(record: Mapping[str, Any]) -> TrainState:
    means_K, scales_K, deviations_K = np.array(record["calibration"])
    ideal_K, floor_K = np.array(record["span"])
    anchors_AK, integrals = record.get("multipliers", ([], {}))
    return TrainState(
        reward_normalizer=RewardNormalizer(
            means_K=means_K,
            scales_K=scales_K,
            deviations_K=deviations_K,
            score_ranges=record.get("score_ranges", ()),
        ),
        objective_bounds=ObjectiveBounds(ideal_K=ideal_K, floor_K=floor_K),
        inputs_digest=record["inputs_digest"],
        step=record["step"],
        arc_length_cdf=ArcLength(np.array(record["arc"])),
        observations=[
            StepObservation(preferences_SK=np.array(preferences_SK), j_SBK=np.array(j_SBK))
            for preferences_SK, j_SBK in record["evidence"]
        ],
        unscored_step_counts_K=np.array(record["unscored_steps_K"]),
        rounds=[RoundRecord.model_validate(stored) for stored in record["rounds"]],
        multipliers=MultiplierState(
            np.array(anchors_AK),
            {key: np.array(values_A) for key, values_A in integrals.items()},
        ),
    )
