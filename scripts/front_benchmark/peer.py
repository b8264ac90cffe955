"""The peer's curve: TRL's GRPOTrainer, run once for each preference of a uniform grid.

Its point at time t holds each of the S runs after t / S. Its time excludes loading, calibration,
checkpoints and held-out scoring.
"""

import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import huggingface_hub
import numpy as np
import peft
import transformers
from numpy.typing import NDArray
from trl import GRPOConfig, GRPOTrainer

from align.pareto.rays import lattice
from align.rollout.collector import build_reward_inputs
from align.utils.files import read_jsonl, write_jsonl
from align.utils.loading import resolve_dtype
from reward_models.normalizer import RewardNormalizer
from scripts.front_benchmark.curves import Budget, Curve, CurveLog, Duration, Stopwatch
from scripts.front_benchmark.scorer import AdapterScorer

AGGREGATIONS = ("sum_then_normalize", "normalize_then_sum")
MAX_STEPS = 10**7  # the time limit ends a run


class StageRecord(NamedTuple):
    """One run, at the end of a stage."""

    step: int
    completion_count: int
    wall_seconds: float
    cpu_seconds: float

    @property
    def elapsed(self) -> Duration:
        return Duration(self.wall_seconds, self.cpu_seconds)


class TimeLimitCallback(transformers.TrainerCallback):
    """Applies TRL's default linear decay over `budget`, and stops after `end_fraction` of it."""

    def __init__(self, budget: Budget, end_fraction: float, elapsed: Duration) -> None:
        self.budget = budget
        self.end_fraction = end_fraction
        self.elapsed = elapsed

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.stopwatch = Stopwatch(self.elapsed)

    def on_step_begin(self, args: Any, *_: Any, **kwargs: Any) -> None:
        remaining_fraction = max(0, 1 - self.budget.compute_used_fraction(self.elapsed))
        for group in kwargs["optimizer"].param_groups:
            group["lr"] = args.learning_rate * remaining_fraction

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Only between two batches of rollouts, so that no generated completion is discarded.
        micro_step = state.global_step * args.gradient_accumulation_steps
        if micro_step % (args.steps_per_generation * args.num_iterations) == 0:
            self.elapsed = self.stopwatch.get_elapsed()
            if self.budget.compute_used_fraction(self.elapsed) >= self.end_fraction:
                control.should_training_stop = control.should_save = True


class MatchedGRPOTrainer(GRPOTrainer):
    """Uses our prompts' token ids and our stop rule. A prompt is the index of a training prompt."""

    def __init__(self, scorer: AdapterScorer, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scorer = scorer

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None]:
        return [self.scorer.train_prompts[int(i)].token_ids_T.tolist() for i in prompts], None

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        completion_ids, *others = super()._generate_single_turn(*args, **kwargs)
        collector = self.scorer.collector
        completions = (
            collector.stop_rule.finish_completion(token_ids, collector.sampling_params)
            for token_ids in completion_ids
        )
        return [completion.token_ids for completion in completions], *others


def make_reward_functions(
    scorer: AdapterScorer, reward_normalizer: RewardNormalizer
) -> list[Callable[..., list[float]]]:
    """Return each objective's J without the KL penalty, which GRPO adds to its loss."""
    collector = scorer.collector

    @lru_cache(maxsize=1)  # TRL calls the functions in turn, on the same batch
    def compute_rewards(indices: tuple[str, ...], token_ids: tuple[tuple[int], ...]) -> NDArray:
        completions = [
            collector.stop_rule.finish_completion(list(ids), collector.sampling_params)
            for ids in token_ids
        ]
        inputs = build_reward_inputs([scorer.train_prompts[int(i)] for i in indices], completions)
        scores_NK = scorer.reward_manager.compute_scores(inputs)
        (clipped_NK,) = reward_normalizer.clip_outliers(scores_NK[None])
        is_truncated_N1 = np.array([[item.finish_reason == "length"] for item in completions])
        penalties_N1 = scorer.config.ppo.missing_eos_penalty * is_truncated_N1
        return reward_normalizer.standardize_scores(clipped_NK) - penalties_N1

    def make_reward_function(k: int, name: str) -> Callable[..., list[float]]:
        def compute_reward(prompts: list[str], completion_ids: list[Any], **_: Any) -> list[float]:
            return compute_rewards(tuple(prompts), tuple(map(tuple, completion_ids)))[:, k].tolist()

        compute_reward.__name__ = name
        return compute_reward

    return [make_reward_function(k, name) for k, name in enumerate(scorer.config.objectives)]


def find_stop_token_ids(scorer: AdapterScorer) -> list[int]:
    """Return EOS and the tokens that contain a stop string, at which `generate` can end early."""
    tokenizer = scorer.base.tokenizer
    stop = scorer.config.ppo.stop
    texts = tokenizer.batch_decode([[i] for i in range(len(tokenizer))]) if stop else []
    token_ids = [i for i, text in enumerate(texts) if any(string in text for string in stop)]
    return sorted({*scorer.policy.eos_ids, *token_ids})


def build_grpo_settings(scorer: AdapterScorer, curve: Curve) -> dict[str, Any]:
    """Give each run the batches of one of our slots."""
    config, ppo = scorer.config, scorer.config.ppo
    group_size = max(2, ppo.num_generations)  # GRPO's minimum
    is_cpu = scorer.distributed.device.type == "cpu"
    # On a CPU a pass has one group: a whole minibatch's activations can exhaust the memory.
    pass_prompts = 1 if is_cpu else ppo.minibatch_size
    return {
        "learning_rate": curve.learning_rate,
        "lr_scheduler_type": "constant",  # TimeLimitCallback applies the decay
        "multi_objective_aggregation": curve.method,
        "num_generations": group_size,
        "per_device_train_batch_size": pass_prompts * group_size,
        "gradient_accumulation_steps": ppo.minibatch_size // pass_prompts,
        "steps_per_generation": ppo.batch_size // pass_prompts,
        "num_iterations": ppo.epochs,
        "beta": ppo.kl_coef,
        "epsilon": ppo.clip,
        "max_grad_norm": ppo.max_grad_norm,
        "temperature": ppo.temperature,
        "max_completion_length": ppo.max_new_tokens,
        "generation_kwargs": {"eos_token_id": find_stop_token_ids(scorer)},
        "seed": config.seed,
        "max_steps": MAX_STEPS,
        "use_cpu": is_cpu,
        "bf16": False,  # the weights are bfloat16 on a GPU already, and autocast only adds work
        "activation_checkpointing": False,
        "disable_dropout": True,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def get_checkpoint_path(directory: Path, record: StageRecord) -> Path:
    return directory / f"checkpoint-{record.step}"


def create_trainer(
    scorer: AdapterScorer, reward_normalizer: RewardNormalizer, settings: Mapping[str, Any]
) -> MatchedGRPOTrainer:
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    config = scorer.config
    transformers.set_seed(config.seed)  # for the adapter's initialization
    model = transformers.AutoModelForCausalLM.from_pretrained(
        config.model.name,
        revision=scorer.base.revision,
        dtype=resolve_dtype(scorer.distributed.device, config.runtime.dtype),
    )
    prompts = [str(index) for index in range(len(scorer.train_prompts))]
    trainer = MatchedGRPOTrainer(
        scorer,
        model=model,
        reward_funcs=make_reward_functions(scorer, reward_normalizer),
        args=GRPOConfig(**settings),
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        peft_config=peft.LoraConfig(
            r=config.lora.rank,
            lora_alpha=config.lora.alpha,  # type: ignore[arg-type]
            target_modules=list(scorer.policy.layer_sizes),
            task_type="CAUSAL_LM",
        ),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def run_stage(
    scorer: AdapterScorer,
    reward_normalizer: RewardNormalizer,
    settings: Mapping[str, Any],
    budget: Budget,
    end_fractions: Sequence[float],
) -> StageRecord:
    """Continue one run to the last of `end_fractions`, unless that stage is stored already."""
    directory = Path(settings["output_dir"])
    records_path = directory / "stages.jsonl"
    rows = read_jsonl(records_path) if records_path.exists() else []
    records = [StageRecord(**row) for row in rows]
    if len(records) < len(end_fractions):
        previous_path = get_checkpoint_path(directory, records[-1]) if records else None
        for path in set(directory.glob("checkpoint-*")) - {previous_path}:
            shutil.rmtree(path)  # an earlier stage is scored, and a later one is incomplete
        elapsed = records[-1].elapsed if records else Duration()
        callback = TimeLimitCallback(budget, end_fractions[-1], elapsed)
        trainer = create_trainer(scorer, reward_normalizer, settings)
        trainer.add_callback(callback)
        trainer.train(resume_from_checkpoint=previous_path and str(previous_path))
        step, args = trainer.state.global_step, trainer.args
        batch_size = args.per_device_train_batch_size * args.gradient_accumulation_steps
        completion_count = step * batch_size // args.num_iterations
        records.append(StageRecord(step, completion_count, *callback.elapsed))
        write_jsonl(records_path, (record._asdict() for record in records))
    return records[len(end_fractions) - 1]


def measure_peer_curve(
    scorer: AdapterScorer,
    reward_normalizer: RewardNormalizer,
    curve: Curve,
    overrides: Mapping[str, Any],
    log: CurveLog,
    budget: Budget,
    point_count: int,
) -> None:
    """Each stage doubles the time. `overrides` are fields of GRPOConfig."""
    config = scorer.config
    preferences_SK = lattice(len(config.objectives), config.front.slots)
    directories = [config.output_dir / curve.name / f"run-{i}" for i in range(config.front.slots)]
    run_budget = budget._replace(seconds=budget.seconds / config.front.slots)
    end_fractions = [0.5**power for power in reversed(range(point_count))]
    settings = build_grpo_settings(scorer, curve) | dict(overrides)
    for stage in range(point_count):
        if log.has_point(curve, stage):
            continue
        records = [
            run_stage(
                scorer,
                reward_normalizer,
                settings | {"output_dir": str(directory), "reward_weights": preference_K.tolist()},
                run_budget,
                end_fractions[: stage + 1],
            )
            for directory, preference_K in zip(directories, preferences_SK, strict=True)
        ]
        results = scorer.score_adapters(
            list(map(get_checkpoint_path, directories, records, strict=True))
        )
        elapsed = Duration.compute_total(record.elapsed for record in records)
        completion_count = sum(record.completion_count for record in records)
        log.add_point(curve, stage, elapsed, completion_count, results, reward_normalizer)
