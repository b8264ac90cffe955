"""`align check`: a config's prompts, rewards, time and memory. It writes no files."""

import re
import resource
import sys
import textwrap
import time
from datetime import timedelta

import numpy as np
import torch
from numpy.typing import NDArray
from rich.console import Console

from align.config.schema import Config
from align.data.conversations import get_target_text
from align.data.prompts import Prompt, PromptEncoder
from align.data.splits import DataSplits
from align.errors import UserError
from align.evaluation.metrics import load_metrics
from align.models.loader import get_max_prompt_length, load_meta_model
from align.models.memory import get_free_bytes
from align.pareto.spacing import ArcLength
from align.rollout.results import RolloutResults
from align.rollout.scalarization import ObjectiveBounds
from align.run.directory import RunDirectory
from align.run.slots import get_slot_preferences
from align.training.display import ProgressDisplay
from align.training.memory_estimate import (
    RUNTIME_BYTES,
    MemorySettings,
    ModelSizes,
    count_reward_weights,
    estimate_memory,
    find_fitting_changes,
)
from align.training.tracking import validate_trackers
from align.training.trainer import Trainer
from align.utils.console import make_table
from align.utils.distributed import DistributedContext
from align.utils.formatting import format_number
from align.utils.loading import resolve_dtype
from align.utils.statistics import bootstrap_means, compute_mean_and_error, is_significantly_greater
from align.utils.words import split_words
from reward_models.interface import RewardInput
from reward_models.manager import RewardManager
from reward_models.normalizer import RewardNormalizer

MAX_PROBE_PROMPTS = 48
MAX_MEASURED_PROMPTS = 256
MAX_DISPLAY_COMPLETIONS = 3
MAX_DISPLAY_CHARACTERS = 2000
CORRELATION_THRESHOLD = 0.9  # objectives this correlated have little trade-off
COPY_PROBE = "the first sentence, copied"
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def check_config(config: Config, gpu_gib: float | None = None) -> None:
    """With `gpu_gib`, only estimate whether the run fits a GPU of that size."""
    validate_trackers(config)
    if config.front.init_from:
        config = RunDirectory(config.front.init_from).validate_refinement_config(config)
    distributed = DistributedContext(
        config.runtime.threads, config.runtime.collective_timeout_minutes
    )
    display = ProgressDisplay(config, visible=distributed.is_main_process)
    console = display.console
    splits = RunDirectory(config.output_dir).load_splits(config)
    _check_memory(console, config, splits, distributed, gpu_gib)
    if gpu_gib:
        return
    load_metrics(config, splits.heldout)
    trainer = Trainer(config, splits, distributed)
    display.print_run_info(trainer, splits.skipped_rows)
    prompts = trainer.get_prompt_batch(0, min(MAX_PROBE_PROMPTS, config.ppo.calibration_size))
    _print_prompt(console, trainer, prompts[0])
    reward_normalizer, results = trainer.calibrate_rewards()
    _print_calibration(console, config, reward_normalizer, results)
    reward_input = _make_reward_input(trainer, prompts[0], results.completions_SB[0, 0])
    _print_reward_details(console, trainer.reward_manager, reward_input)
    _print_probe_scores(console, config, *_score_probes(trainer, prompts, results))
    _print_cost_estimate(console, trainer, reward_normalizer)
    if judges := config.evaluation.judges:  # otherwise only `align eval` loads them, after training
        judge_manager = RewardManager({}, distributed.device, judges, config.runtime.dtype)
        _print_reward_details(console, judge_manager, reward_input)
    distributed.barrier()  # another process may still need this one's shards


def _check_memory(
    console: Console,
    config: Config,
    splits: DataSplits,
    distributed: DistributedContext,
    gpu_gib: float | None,
) -> None:
    """Print the estimate, and raise if it exceeds the free memory. No weights are loaded."""
    base = load_meta_model(config.model)
    encoder = PromptEncoder(base.tokenizer, config.data, get_max_prompt_length(base, config))
    rows = splits.train[:MAX_MEASURED_PROMPTS]
    prompt_tokens = max(len(prompt.token_ids_T) for prompt in encoder.iterate_prompts(rows))
    dtype_name = config.runtime.dtype or ("bfloat16" if gpu_gib else None)
    is_gpu = bool(gpu_gib) or distributed.device.type == "cuda"
    settings = MemorySettings.from_config(
        config, is_gpu, resolve_dtype(distributed.device, dtype_name), prompt_tokens
    )._replace(
        process_count=distributed.world_size,
        is_sharded=distributed.is_sharded,
        is_checkpoint_quantized=bool(getattr(base.model.config, "quantization_config", None)),
    )
    sizes = ModelSizes.from_model(base.model, count_reward_weights(config))
    components = estimate_memory(sizes, settings)
    total_bytes = sum(components.values())
    limit = gpu_gib * 2**30 if gpu_gib else get_free_bytes(distributed.device) + RUNTIME_BYTES
    summary = (
        f"training needs at least {total_bytes / 2**30:.1f} GiB of "
        f"{'GPU memory' if is_gpu else 'RAM'}, of {limit / 2**30:.1f} available"
    )
    console.print(f"By estimate, for prompts of {prompt_tokens} tokens, {summary}:")
    table = make_table("component", "GiB")
    for name, byte_count in components.items():
        table.add_row(name, f"{byte_count / 2**30:.1f}")
    console.print(table, "")
    if total_bytes > limit:
        changes = find_fitting_changes(sizes, settings, limit)
        fix = "It would fit with:\n  " + "\n  or ".join(changes)
        fallback = "Use a smaller model.name or more memory, or lower data.max_prompt_tokens."
        raise UserError(f"{summary}. {fix if changes else fallback}")


def _print_prompt(console: Console, trainer: Trainer, prompt: Prompt) -> None:
    console.print(f"\nA rendered prompt ({len(prompt.token_ids_T)} tokens):")
    _print_text(console, str(trainer.policy.tokenizer.decode(prompt.token_ids_T.tolist())))


def _print_text(console: Console, text: str) -> None:
    if len(text) > MAX_DISPLAY_CHARACTERS:
        text = f"{text[: MAX_DISPLAY_CHARACTERS // 2]} […] {text[-MAX_DISPLAY_CHARACTERS // 2 :]}"
    text = CONTROL_CHARACTERS.sub("\ufffd", text)  # data must not send escape codes to the terminal
    console.print(textwrap.indent(text, "  "), soft_wrap=True)


def _make_reward_input(trainer: Trainer, prompt: Prompt, completion: str) -> RewardInput:
    token_ids = trainer.policy.tokenizer.encode(completion, add_special_tokens=False)
    (reward_input,) = trainer.collector.make_reward_inputs([prompt], [token_ids])
    return reward_input._replace(completion=completion)


def _print_reward_details(
    console: Console, reward_manager: RewardManager, reward_input: RewardInput
) -> None:
    """Print the counts of long inputs, each model's input, and what Python rewards logged."""
    for notice in reward_manager.pop_length_notices():
        console.print(notice, soft_wrap=True)
    for key, texts in reward_manager.decode_model_inputs(reward_input).items():
        for index, text in enumerate(texts, 1):
            suffix = f", sequence {index} of {len(texts)}" if len(texts) > 1 else ""
            console.print(f"\nThe input of {key}{suffix}:")
            _print_text(console, text)
    for name, value in reward_manager.get_logged_metrics().items():
        console.print(f"log_metric {name}: mean {format_number(value)}")
    for key, reward in reward_manager.python_rewards.items():
        for name, values in reward.logged_columns.items():
            console.print(f"log_extra {name} of {key}: {values[:MAX_DISPLAY_COMPLETIONS]!r:.200}")


def _print_calibration(
    console: Console, config: Config, normalizer: RewardNormalizer, results: RolloutResults
) -> None:
    names = list(config.objectives)
    scores_BK = results.scores_SBK[0]
    console.print(
        f"\n{len(scores_BK)} completions of the reference policy average "
        f"{results.lengths_SB.mean():.0f} tokens, and {results.is_truncated_SB.mean():.0%} are "
        f"truncated at ppo.max_new_tokens={config.ppo.max_new_tokens}. Examples:"
    )
    for completion in results.completions_SB[0, :MAX_DISPLAY_COMPLETIONS]:
        console.print(f"  {completion!r}")
    table = make_table(
        "objective", "mean", "deviation", "scale", "missing", *(f"r({name})" for name in names)
    )
    is_outlier_BK = np.zeros(scores_BK.shape, bool)
    for k, score_range in enumerate(normalizer.score_ranges):
        low, high = score_range or (-np.inf, np.inf)
        is_outlier_BK[:, k] = (scores_BK[:, k] < low) | (scores_BK[:, k] > high)
    masked_scores_BK = np.ma.masked_array(scores_BK, np.isnan(scores_BK) | is_outlier_BK)
    with np.errstate(invalid="ignore", divide="ignore"):
        correlations_KK = np.ma.corrcoef(masked_scores_BK, rowvar=False).filled(np.nan)
    for k, name in enumerate(names):
        statistics = normalizer.means_K[k], normalizer.deviations_K[k], normalizer.scales_K[k]
        missing_count = str(np.isnan(scores_BK[:, k]).sum())
        correlations = map(format_number, correlations_KK[k])
        table.add_row(name, *map(format_number, statistics), missing_count, *correlations)
    console.print("\nTheir scores, and the correlations r between objectives:", table)
    for k in np.flatnonzero(is_outlier_BK.any(axis=0)).tolist():
        outliers_N = scores_BK[is_outlier_BK[:, k], k]
        console.print(
            f"objectives.{names[k]}: the mean and the scale omit {len(outliers_N)} of "
            f"{len(scores_BK)} scores as outliers, such as {outliers_N[0]:g}"
        )
    for first, second in np.argwhere(np.triu(correlations_KK, 1) >= CORRELATION_THRESHOLD):
        console.print(
            f"! {names[first]} and {names[second]} have r ≥ {CORRELATION_THRESHOLD}, so they may "
            "not trade off."
        )


def _score_probes(
    trainer: Trainer, prompts: list[Prompt], results: RolloutResults
) -> tuple[list[str], NDArray]:
    """Return labels and `scores_SBK`: of the reference policy, then of degenerate completions."""
    config = trainer.config
    policy = trainer.policy
    reference_completions = results.completions_SB[0, : len(prompts)].tolist()
    targets = [
        get_target_text(prompt.row, config.data.reference_column) or completion
        for prompt, completion in zip(prompts, reference_completions, strict=True)
    ]
    probes = {
        "an empty completion": [""] * len(prompts),
        COPY_PROBE: [
            re.split(r"(?<=[.!?])\s|\n", prompt.source.strip(), maxsplit=1)[0] for prompt in prompts
        ],
        "one word, repeated": [
            " ".join([max(split_words(prompt.source), key=len, default="word")[:30]] * 8)
            for prompt in prompts
        ],
        "another prompt's completion": targets[1:] + targets[:1],
    }
    if config.resolve_data(prompts[0].is_conversational).data.task != "summarization":
        del probes[COPY_PROBE]
    scores = [results.scores_SBK[0, : len(prompts)]]
    for texts in probes.values():
        # Truncate as the policy's completions would be.
        encoded = policy.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        completion_ids = [[*ids, policy.eos_ids[0]][: config.ppo.max_new_tokens] for ids in encoded]
        inputs = trainer.collector.make_reward_inputs(prompts, completion_ids)
        scores.append(trainer.reward_manager.compute_scores(inputs))
    return ["the reference policy's", *probes], np.stack(scores)


def _print_probe_scores(
    console: Console, config: Config, labels: list[str], scores_SBK: NDArray
) -> None:
    table = make_table("completion", *config.objectives)
    for label, means_K in zip(labels, compute_mean_and_error(scores_SBK)[0], strict=True):
        table.add_row(label, *map(format_number, means_K))
    console.print(f"\nMean scores of probes, on {scores_SBK.shape[1]} prompts:", table)
    warnings = []
    for k, name in enumerate(config.objectives):
        means_SN = bootstrap_means(scores_SBK[..., k]).T
        if exploits := [
            label
            for label, means_N in zip(labels, means_SN, strict=True)
            if is_significantly_greater(means_N, means_SN[0])
        ]:
            warnings.append(f"! {name} is gamed by: {'; '.join(exploits)}.")
    if warnings:
        console.print("\n".join(warnings))
        console.print(
            "These score significantly above the reference policy, so training may converge to "
            "them."
        )
    else:
        console.print("No probe scores significantly above the reference policy.")


def _print_cost_estimate(console: Console, trainer: Trainer, normalizer: RewardNormalizer) -> None:
    config = trainer.config
    front = config.front
    batch_size = config.ppo.batch_size
    bounds = ObjectiveBounds.from_points(np.zeros((1, len(config.objectives))), normalizer, config)

    def time_step(preferences_SK: NDArray) -> tuple[float, float]:
        """Return the seconds of a whole step, and of its rollout."""
        step_count = 3 if trainer.policy.device_config.compiler else 1  # the first steps compile
        for step in range(step_count):
            prompts = trainer.get_prompt_batch(step * batch_size, batch_size)
            start_time = time.perf_counter()
            metrics = trainer.train_step(step, prompts, preferences_SK, normalizer, bounds).metrics
        seconds = time.perf_counter() - start_time
        return seconds, seconds - metrics.phase_seconds["update"]

    warmup_preferences_SK = trainer.route.get_step_preferences(ArcLength.uniform(), step=0)
    has_smaller_warmup = len(warmup_preferences_SK) < front.slots
    warmup_step_seconds = time_step(warmup_preferences_SK)[0] if has_smaller_warmup else None
    trainer.route.begin_first_round()
    step_seconds, rollout_seconds = time_step(get_slot_preferences(config, ArcLength.uniform()))
    total_seconds = (
        front.warmup_steps * (warmup_step_seconds or step_seconds)
        + front.rounds * front.steps_per_round * step_seconds
        # Held-out scoring adds the reference policy as one more slot.
        + rollout_seconds * (1 + 1 / front.slots) * len(trainer.heldout_prompts) / batch_size
    )
    console.print(
        f"\nA step of {front.slots} slots took {step_seconds:.1f} s, so {config.total_steps} steps "
        f"and the held-out scoring should take about {timedelta(seconds=round(total_seconds))}. "
        f"Peak memory so far: {_format_peak_memory(trainer.distributed.device)}."
    )


def _format_peak_memory(device: torch.device) -> str:
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
    text = f"{peak_bytes / 2**30:.1f} GiB of RAM"
    if device.type == "cuda":
        text += f" and {torch.cuda.max_memory_reserved(device) / 2**30:.1f} GiB of GPU memory"
    return text
