"""A whole run: calibrate, warm up, train in rounds, score on held-out prompts, and report."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from align.config.schema import Config, FrontConfig
from align.data.readers import InMemoryDataset
from align.errors import CommunicationError, RewardError, UserError
from align.evaluation.metrics import load_metrics
from align.evaluation.results import EvaluationResults
from align.evaluation.summary import summarize_results
from align.report.progress import has_final_report, write_progress_report
from align.report.terminal import print_summary
from align.report.writer import write_results
from align.rollout.results import RolloutResults
from align.rollout.scalarization import ObjectiveBounds
from align.run.directory import RunDirectory
from align.run.front import RoundRecord
from align.run.layout import read_saved_invocation
from align.run.slots import get_slot_preferences
from align.training.callbacks import CallbackHandler, Callbacks, TrainingProgress
from align.training.checkpoint import (
    CheckpointWriter,
    TrainState,
    load_or_initialize_state,
    read_data_digest,
)
from align.training.controller import StepObservation
from align.training.display import ProgressDisplay
from align.training.finalize import finalize_run
from align.training.input_changes import validate_data, validate_rewards, validate_weights
from align.training.metrics import StepMetrics
from align.training.signals import SignalHandler, TrainingInterrupt
from align.training.tracking import open_trackers, validate_trackers
from align.training.trainer import Trainer
from align.utils.console import log_to_console
from align.utils.distributed import DistributedContext
from align.utils.statistics import compute_mean_and_error
from reward_models.manager import RewardManager

logger = logging.getLogger(__name__)

MAX_UNSCORED_STEPS = 3
ROUND_CDF_POINT_COUNT = 101


class RoundPosition(NamedTuple):
    round_number: int  # 0 is the warm-up
    completed_steps: int
    remaining_steps: int


def train(
    config: Config, datasets: Mapping[str, InMemoryDataset] | None = None, callbacks: Callbacks = ()
) -> RunDirectory:
    """Train a front into `config.output_dir`, or resume the run that it contains.

    `datasets` holds the rows of in-memory data, keyed by the value of data.train or data.eval.
    """
    callback_handler = CallbackHandler(callbacks)
    run = RunDirectory(config.output_dir)
    runtime = run.get_runtime_config(config)
    distributed = DistributedContext(runtime.threads, runtime.collective_timeout_minutes)
    with ExitStack() as stack:
        display = stack.enter_context(ProgressDisplay(config, visible=distributed.is_main_process))
        stack.enter_context(log_to_console(display.console))
        if distributed.is_main_process:
            stack.enter_context(run.acquire_lock())
        display.config = config = run.validate_resume_config(config)
        validate_trackers(config)
        if len(set(distributed.all_gather_objects([run.count_saved_steps()]))) > 1:
            raise UserError(
                f"the processes see different checkpoints in {run.path}. Put output_dir on a "
                "file system that all machines share."
            )
        if run.is_finished(config):
            if distributed.is_main_process:
                _validate_finished_inputs(run, config, datasets, distributed.device)
                logger.info(f"{run.path} is finished already; skipping training")
                _update_evaluation_config(run, config)
        else:
            logger.info("Loading data and models")
            splits = run.load_splits(config, datasets)
            load_metrics(config, splits.heldout)  # so that an invalid one fails before training
            trainer = Trainer(config, splits, distributed, read_saved_invocation(run))
            display.print_run_info(trainer, splits.skipped_rows)
            state = load_or_initialize_state(trainer, splits, run)
            _run_remaining_steps(trainer, state, run, display, callback_handler)
            if state.step == config.total_steps:
                finalize_run(trainer, state, run)
        if distributed.is_main_process and run.is_finished(config):
            evaluation_results = EvaluationResults.read(run, run)
            summary = summarize_results(evaluation_results, run, config)
            if not has_final_report(run):
                write_results(run, run, evaluation_results, summary)
            display.live.stop()
            print_summary(display.console, summary, run)
    # Every process returns a complete run directory, which the caller may read or train again.
    # Until then the others send their shards for the main process's last passes.
    distributed.barrier()
    if distributed.is_main_process:
        callback_handler.notify_train_end(run)
    return run


def _validate_finished_inputs(
    run: RunDirectory,
    config: Config,
    datasets: Mapping[str, InMemoryDataset] | None,
    device: torch.device,
) -> None:
    """Raise if the stored front describes other data, weights or rewards than `config` names.

    An input that is unavailable, as on another machine, is reported and not compared.
    """
    if fingerprint := run.load_fingerprint():
        validate_weights(run, config, fingerprint)
    saved_digest = fingerprint.data_digest if fingerprint else read_data_digest(run)
    saved_data = run.read_config().data
    names = config.data.train, config.data.eval
    is_moved = names != (saved_data.train, saved_data.eval)
    if not (saved_digest or is_moved):
        return
    try:
        splits = run.load_splits(config, datasets)
    except UserError as error:
        if is_moved or datasets or all(Path(name).exists() for name in names if name):
            raise
        logger.info(f"The data cannot be compared with the run's: {error}")
        return
    validate_data(run, config, splits.compute_digest(), saved_digest)
    if fingerprint:
        try:
            reward_manager = RewardManager(config.objectives, device, dtype=config.runtime.dtype)
            validate_rewards(run, config, fingerprint, splits.train, reward_manager, device)
        except RewardError as error:
            logger.info(f"The rewards cannot be compared with the run's: {error}")


def _update_evaluation_config(run: RunDirectory, config: Config) -> None:
    saved_config = run.read_config()
    # As JSON, in which a callable is its name.
    if saved_config.evaluation.model_dump(mode="json") != config.evaluation.model_dump(mode="json"):
        run.write_config(saved_config.model_copy(update={"evaluation": config.evaluation}))
        logger.info("Saved the new evaluation settings for `align eval`")


def _run_remaining_steps(
    trainer: Trainer,
    state: TrainState,
    run: RunDirectory,
    display: ProgressDisplay,
    callback_handler: CallbackHandler,
) -> None:
    """Train until the last step, or until a callback requests a stop."""
    config = trainer.config
    distributed = trainer.distributed
    last_save_time = time.monotonic()
    writer = CheckpointWriter(run, trainer.actor_critic, config.front.warmup_steps)
    with (
        open_trackers(config, run) as log_to_trackers,
        SignalHandler(writer.flush) as handler,
        _save_on_error(writer, CommunicationError),
    ):
        while state.step < config.total_steps:
            position = _get_round_position(config.front, state.step)
            is_round_end = position.remaining_steps == 1
            with _save_on_error(writer, RewardError):
                metrics, completions_S = _run_step(trainer, state, position)
            record = {"step": state.step, "round": position.round_number} | metrics.to_dict()
            progress = TrainingProgress(
                run, state.step, config.total_steps, position.round_number, record
            )
            if distributed.is_main_process:
                run.append_metrics(record)
                is_due = time.monotonic() - last_save_time >= 60 * config.runtime.checkpoint_minutes
                if is_round_end or is_due:
                    writer.save_state(state)
                    last_save_time = time.monotonic()
                else:
                    writer.take_snapshot(state)
                with _save_on_error(writer, BaseException):
                    log_to_trackers(record)
                    display.show_step(
                        state.step, position.round_number, metrics, completions_S, is_round_end
                    )
                    if is_round_end:
                        _refresh_report(run, config)
                    callback_handler.notify_step_end(progress, is_round_end)
            requests = distributed.all_gather_objects(
                [(handler.signal_number, progress.should_stop)]
            )
            signal_number, should_stop = max(requests)
            if signal_number or should_stop:
                writer.flush()
                # A launcher terminates all processes when the first one exits.
                distributed.barrier()
            if signal_number:
                raise TrainingInterrupt(signal_number, state.step)
            if should_stop and state.step < config.total_steps:
                logger.info(f"A callback stopped the run after step {state.step}; it can resume")
                return


def _refresh_report(run: RunDirectory, config: Config) -> None:
    try:
        write_progress_report(run, config)
    except UserError as error:
        logger.info(f"Training continues without refreshing the report: {error.__cause__}")


@contextmanager
def _save_on_error(writer: CheckpointWriter, error_type: type[BaseException]) -> Iterator[None]:
    """Save the last finished step before an `error_type` propagates."""
    try:
        yield
    except error_type:
        writer.flush()
        raise


def _get_round_position(front: FrontConfig, step: int) -> RoundPosition:
    """Return the position in the schedule after `step` completed steps."""
    if step < front.warmup_steps:
        return RoundPosition(0, step, front.warmup_steps - step)
    round_index, completed_steps = divmod(step - front.warmup_steps, front.steps_per_round)
    return RoundPosition(round_index + 1, completed_steps, front.steps_per_round - completed_steps)


def _run_step(
    trainer: Trainer, state: TrainState, position: RoundPosition
) -> tuple[StepMetrics, NDArray]:
    """Return the step's metrics, and each slot's completion of its first prompt."""
    config = trainer.config
    front = config.front
    if position.round_number and not position.completed_steps:
        _begin_round(trainer, state, position.round_number)
    lr_multiplier = front.get_lr_multiplier(position.round_number)
    trainer.actor_critic.set_lr_multiplier(lr_multiplier)
    prompts = trainer.get_prompt_batch(state.step * config.ppo.batch_size, config.ppo.batch_size)
    preferences_SK = trainer.route.get_step_preferences(state.arc_length_cdf, state.step)
    rollout_results, j_SBK, metrics = trainer.train_step(
        state.step,
        prompts,
        preferences_SK,
        state.reward_normalizer,
        state.objective_bounds,
        state.multipliers,
    )
    is_shared_warmup = len(preferences_SK) == 1
    anchors_AK = (
        preferences_SK if is_shared_warmup else get_slot_preferences(config, state.arc_length_cdf)
    )
    state.multipliers = state.multipliers.integrate_violations(
        config, metrics.bound_statuses, preferences_SK, anchors_AK, lr_multiplier
    )
    state.step += 1
    _require_finite_results(trainer, state, rollout_results)
    if state.step == front.warmup_steps:
        j_SK, _ = compute_mean_and_error(j_SBK)
        state.objective_bounds = ObjectiveBounds.from_points(j_SK, state.reward_normalizer, config)
    observed_step_count = math.ceil(front.estimate_share * front.steps_per_round)
    if position.round_number and position.remaining_steps <= observed_step_count:
        state.observations.append(StepObservation(preferences_SK, j_SBK))
        trainer.actor_critic.update_weight_average(len(state.observations))
    return metrics, rollout_results.completions_SB[:, 0]


def _begin_round(trainer: Trainer, state: TrainState, round_number: int) -> None:
    """The controller runs when a round begins, so that no untrained move follows the last one."""
    if round_number == 1:
        trainer.route.begin_first_round()
        return
    preferences_SK = get_slot_preferences(trainer.config, state.arc_length_cdf)
    arc_length_cdf, j_SK, parents_S = trainer.route.begin_next_round(
        state.arc_length_cdf,
        state.observations,
        state.objective_bounds,
        state.multipliers.compute_feasible_interval(trainer.config),
    )
    nodes_G = np.linspace(0, 1, ROUND_CDF_POINT_COUNT)
    record = RoundRecord(
        round=round_number - 1,
        preferences_SK=preferences_SK.tolist(),
        j_SK=None if j_SK is None else j_SK.tolist(),
        parents_S=None if parents_S is None else parents_S.tolist(),
        cdf=np.interp(nodes_G, arc_length_cdf.weights_G, arc_length_cdf.cdf_G).tolist(),
    )
    state.rounds.append(record)
    state.arc_length_cdf = arc_length_cdf
    state.observations = []


def _require_finite_results(trainer: Trainer, state: TrainState, results: RolloutResults) -> None:
    is_unscored_K = np.isnan(results.scores_SBK).all(axis=(0, 1))
    state.unscored_step_counts_K = np.where(is_unscored_K, state.unscored_step_counts_K + 1, 0)
    for name, count in zip(trainer.config.objectives, state.unscored_step_counts_K, strict=True):
        if count >= MAX_UNSCORED_STEPS:
            raise UserError(
                f"objectives.{name} returned no finite score in {count} consecutive steps. "
                "Fix the objective, then run the same command to resume."
            )
    if not (np.isfinite(results.kl_SB).all() and trainer.actor_critic.has_finite_weights()):
        raise UserError(
            f"the weights or the KL contain NaN or inf at step {state.step}. Lower "
            f"ppo.learning_rate={trainer.config.ppo.learning_rate}, and use another output_dir."
        )
