"""Converts a response-scope adapter to an ordinary LoRA, and measures it on held-out prompts."""

import copy
import itertools
import logging
import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from align.config.schema import IN_MEMORY_EVAL, IN_MEMORY_TRAIN
from align.data.hashes import SourceHashes, hash_source, parse_hashes
from align.data.lazy_prompts import LazyPrompts
from align.data.options import DEFAULT_READ_OPTIONS
from align.data.prompts import Prompt, PromptEncoder
from align.data.splits import load_splits
from align.data.table import Row, RowTable
from align.errors import RewardError, UserError
from align.evaluation.evaluator import load_rows
from align.evaluation.results import find_unseen_rows
from align.exporter.distillation import (
    BATCH_SIZE,
    GROUP_SIZE,
    Samples,
    compute_completion_kl,
    distill_adapter,
)
from align.exporter.options import ConversionOptions
from align.exporter.records import ConversionRecord, MeasuredPoint
from align.lora.weights import Adapters, cast_adapters
from align.models.policy import Policy
from align.rollout.collector import RolloutCollector
from align.rollout.results import RolloutResults
from align.run.trained_front import TrainedFront
from align.run.typed_rows import read_typed_rows
from align.utils.seeding import RandomStream, get_prompt_indices, make_noise_seeds
from align.utils.statistics import compute_mean_and_error
from align.utils.timer import PhaseTimer
from reward_models.manager import RewardManager

logger = logging.getLogger(__name__)

TARGET_FRACTION = 0.7  # of max_kl, on training prompts: a margin for both estimates' noise


class ScopeConverter:
    """Construction validates the options and reads the rows. `convert_adapter` runs the model."""

    def __init__(
        self, trained_front: TrainedFront, options: ConversionOptions, eval_name: str | None
    ) -> None:
        for name, value in (("max_kl", options.max_kl), ("max_steps", options.max_steps)):
            if not 0 < value < np.inf:
                raise UserError(f"{name}={value} is out of range. Use a finite number above 0.")
        self.trained_front = trained_front
        self.config = trained_front.config
        self.options = options
        run, column = trained_front.run, self.config.data.source_column
        rows = read_typed_rows(run.get_results_directory(eval_name).heldout_path)
        indices, _ = find_unseen_rows([row[column] for row in rows], {run.name: run})
        self.heldout_rows = [rows[index] for index in indices]
        self.groups = [hash_source(row[column]) for row in self.heldout_rows]
        self.train_rows = self._load_train_rows()

    def _load_train_rows(self) -> RowTable:
        """Return the rows to distill on, without those that contain a held-out prompt."""
        data, options = self.config.data, self.options
        if options.data is not None:
            rows = load_rows(options.data, self.config, options.read_options, False)
        elif options.read_options != DEFAULT_READ_OPTIONS:
            raise UserError(
                "--data.encoding, --data.name and --data.csv_quoting describe the file of "
                "--data. Pass that file, or omit them."
            )
        elif data.train == IN_MEMORY_TRAIN:
            raise UserError(
                "the run does not store its train_dataset. Pass prompts to distill on with "
                "--data FILE, or with data= in align.export."
            )
        else:
            if data.eval == IN_MEMORY_EVAL:
                data = data.model_copy(update={"eval": None, "eval_size": 1})
            try:
                rows = load_splits(data.model_copy(update={"reference_column": None})).train
            except UserError as error:
                raise UserError(
                    f"cannot read the run's training data: {error} Alternatively, pass prompts to "
                    "distill on with --data FILE."
                ) from error
        hashes = SourceHashes.from_table(rows, data.source_column)
        rows = rows.select_rows(~hashes.find_containing_rows(parse_hashes(self.groups)))
        if not rows:
            raise UserError(
                "every prompt to distill on is held out to measure the conversion. Pass other "
                "prompts with --data FILE."
            )
        return rows

    def convert_adapter(
        self, policy: Policy, prompt_encoder: PromptEncoder, preference_K: NDArray
    ) -> tuple[Adapters, ConversionRecord]:
        """Return the ordinary LoRA, on the CPU. Raise if its held-out KL exceeds `max_kl`."""
        options = self.options
        teacher = cast_adapters(self.trained_front.build_adapter(preference_K), policy.head_VW)
        prompts = _encode_rows(policy, prompt_encoder, self.heldout_rows)
        logger.info(f"Distilling an ordinary LoRA on {len(self.train_rows)} prompts")
        start_time = time.monotonic()
        student, step_count, is_stalled = distill_adapter(
            policy,
            teacher,
            self._iterate_batches(policy, prompt_encoder),
            self.config.training_sampling_params,
            TARGET_FRACTION * options.max_kl,
            options.max_steps,
        )
        logger.info(
            f"Distilled for {step_count} steps in {time.monotonic() - start_time:.0f} s. "
            f"Measuring on {len(prompts)} held-out prompts"
        )
        try:
            manager = RewardManager(
                self.config.objectives, policy.head_VW.device, dtype=self.config.runtime.dtype
            )
            manager.set_progress(self.trained_front.front.steps, self.config.total_steps)
            results, kl_1B = self._measure_student(policy, teacher, student, prompts, manager)
        except RewardError as error:
            logger.warning(f"The converted adapter is not scored, because of {error}")
            results, kl_1B = self._measure_student(policy, teacher, student, prompts, None)
        (kl,), (standard_error,) = compute_mean_and_error(kl_1B, self.groups)
        if not (kl <= options.max_kl and np.isfinite(kl_1B).all()):
            needs_steps = step_count == options.max_steps and not is_stalled
            raise UserError(
                f"after {step_count} steps, the ordinary LoRA is {kl:.3g} nats per completion from "
                f"the original on {len(prompts)} held-out prompts, above --max-kl {options.max_kl}"
                f", so it was discarded. {'Raise --max-steps, pass' if needs_steps else 'Pass'} "
                "more prompts like the held-out ones with --data, accept the difference by raising "
                "--max-kl, or export without --scope all and --merge."
            )
        measured = self._summarize_scores(results, preference_K)
        record = ConversionRecord(
            kl=max(0, kl),
            kl_standard_error=standard_error,
            max_kl=options.max_kl,
            temperature=self.config.ppo.temperature,
            step_count=step_count,
            heldout_count=len(prompts),
            measured=measured,
            unscored_count=int((~results.scored_SB).sum()) if measured else 0,
        )
        return cast_adapters(student, torch.empty(0)), record

    def _iterate_batches(
        self, policy: Policy, prompt_encoder: PromptEncoder
    ) -> Iterator[tuple[list[NDArray], NDArray]]:
        seed, seed_count = self.config.seed, BATCH_SIZE * GROUP_SIZE
        prompts = LazyPrompts(prompt_encoder, self.train_rows)
        for prompt in prompts.checked_prompts:
            policy.require_invocation(prompt.token_ids_T)
        for step in itertools.count():
            indices = get_prompt_indices(seed, len(self.train_rows), step * BATCH_SIZE, BATCH_SIZE)
            batch = prompts.draw_prompts(indices, policy.require_invocation)
            seeds_B = make_noise_seeds(seed, RandomStream.DISTILLATION, seed_count, step)
            yield [prompt.token_ids_T for _, prompt in batch], seeds_B

    def _measure_student(
        self,
        policy: Policy,
        teacher: Adapters,
        student: Adapters,
        prompts: Sequence[Prompt],
        reward_manager: RewardManager | None,
    ) -> tuple[RolloutResults, NDArray]:
        """Return the student's results with the report's sampling noise, and its `kl_1B`."""
        config = self.config
        # suffix_length is unchanged, so the teacher can continue from the reference KV cache.
        student_policy = copy.copy(policy)
        student_policy.invocation = []
        collector = RolloutCollector(
            student_policy, reward_manager, config.evaluation_sampling_params
        )
        kl_collector = RolloutCollector(student_policy, None, config.training_sampling_params)
        seeds_B = make_noise_seeds(config.seed, RandomStream.HELD_OUT, len(prompts))
        timer = PhaseTimer(policy.head_VW.device)
        shards, kl_values = [], []
        batch_size = max(config.ppo.batch_size, BATCH_SIZE * GROUP_SIZE)
        for indices in itertools.batched(range(len(prompts)), batch_size):  # noqa: B911
            arguments = student, [prompts[i] for i in indices], seeds_B[list(indices)], timer
            rollout = collector.collect_rollouts(*arguments)
            results = rollout.results
            if collector.sampling_params != kl_collector.sampling_params:
                rollout = kl_collector.collect_rollouts(*arguments)
            shards.append((indices, results._replace(kl_SB=rollout.results.kl_SB)))
            samples = Samples(rollout.tokens_SBT, rollout.results.lengths_SB, rollout.hidden_SBTW)
            kl_values.append(
                compute_completion_kl(
                    policy, teacher, rollout.reference_kv_cache, samples, config.ppo.temperature
                )
            )
        return RolloutResults.concatenate(shards), np.concatenate(kl_values)[None].astype(float)

    def _summarize_scores(
        self, results: RolloutResults, preference_K: NDArray
    ) -> MeasuredPoint | None:
        if not (results.scores_SBK.size and results.scored_SB.any()):
            return None
        scores_1BK = np.where(results.scored_SB[..., None], results.scores_SBK, np.nan)
        (scores_K,), (errors_K,) = compute_mean_and_error(scores_1BK, self.groups)
        to_dict = self.trained_front.preference_to_dict
        return MeasuredPoint(
            name="this export",
            preference=to_dict(preference_K),
            scores=to_dict(scores_K),
            standard_errors=to_dict(errors_K),
            kl=results.compute_mean(results.kl_SB)[0],
        )


def _encode_rows(policy: Policy, prompt_encoder: PromptEncoder, rows: list[Row]) -> list[Prompt]:
    prompts = prompt_encoder.encode(rows)
    for prompt in prompts:
        policy.require_invocation(prompt.token_ids_T)
    return prompts
