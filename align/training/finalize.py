"""The end of a run: score the slots on held-out prompts, export them, and write front.json."""

import logging

import torch

from align.evaluation.front import build_front_record
from align.evaluation.results import write_completions
from align.evaluation.scoring import score_points
from align.exporter.verification import save_trained_logprobs
from align.lora.weights import Adapters
from align.report.progress import has_final_report
from align.run.directory import RunDirectory
from align.run.front import FrontRecord
from align.run.slots import get_slot_preferences, save_slot_adapters
from align.training.checkpoint import TrainState
from align.training.trainer import Trainer
from align.utils.files import wrap_write_errors

logger = logging.getLogger(__name__)


@torch.no_grad()
def finalize_run(trainer: Trainer, state: TrainState, run: RunDirectory) -> None:
    config = trainer.config
    prompts = trainer.heldout_prompts
    trainer.reward_manager.set_progress(state.step, config.total_steps)
    for notice in trainer.reward_manager.pop_length_notices():
        logger.info(notice)
    logger.info(f"Scoring {len(prompts)} held-out prompts")
    final_cdf = trainer.route.fit_final_cdf(state.arc_length_cdf, state.observations)
    preferences_SK = get_slot_preferences(config, final_cdf or state.arc_length_cdf)
    preferences = trainer.to_device(preferences_SK)
    actor = trainer.actor_critic.build_averaged_actor()
    adapters = actor(preferences, trainer.policy.device_config.dtype)
    rollout_results = score_points(
        trainer.policy, adapters, prompts, trainer.reward_manager, config, trainer.distributed
    )
    front = build_front_record(
        config,
        state.reward_normalizer,
        preferences_SK,
        rollout_results,
        sources=[prompt.row[config.data.source_column] for prompt in prompts],
        objective_bounds=state.objective_bounds,
        cdf_G=final_cdf.cdf_G if final_cdf else None,
        invocation=trainer.policy.invocation,
        steps=state.step,
        rounds=state.rounds,
        data_counts=trainer.data_counts,
    )
    if not trainer.distributed.is_main_process:
        return
    # After front.rounds was raised, old results must not outlive the adapters that they describe.
    if has_final_report(run):  # the progress page stays, since a browser may be reloading it
        run.report_path.unlink()
    for path in (run.evaluation_path, run.rescored_path, run.front_path):
        path.unlink(missing_ok=True)
    all_prompts = trainer.train_prompts.checked_prompts + prompts
    save_trained_logprobs(run.verification_path, trainer.policy, adapters, all_prompts)
    _save_adapters(trainer, actor.cpu()(preferences.cpu(), torch.float32), front, run)
    point_names = [point.name for point in (front.reference, *front.points)]
    write_completions(run.completions_path, point_names, front.objectives, rollout_results)
    integrals = state.multipliers.interpolate_integrals(preferences_SK)
    multipliers = {key: values_S.tolist() for key, values_S in integrals.items()}
    run.write_front(front.model_copy(update={"multipliers": multipliers}))


def _save_adapters(
    trainer: Trainer, adapters: Adapters, front: FrontRecord, run: RunDirectory
) -> None:
    base = trainer.base
    with wrap_write_errors(run.adapters_directory):
        save_slot_adapters(
            run, front, adapters, base.initial_adapter, trainer.config, base.revision
        )
        trainer.route.save_artifacts(run)
