"""Loads a run's objectives and scores completions with all of them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from align.errors import RewardError
from align.utils.loading import resolve_dtype
from reward_models.interface import ModelReward, Reward, RewardInput
from reward_models.python import PythonReward
from reward_models.registry import REWARD_TYPES
from reward_models.specs import ObjectiveSpec

# A larger magnitude, such as a float type's minimum, stands for infinity, and overflows in a sum.
MAX_SCORE = 1e30


@contextmanager
def _prefix_errors(config_key: str) -> Iterator[None]:
    try:
        yield
    except RewardError as error:
        raise RewardError(f"{config_key}: {error}") from error


def _cancel_slow_work(preparation: Future[Any]) -> None:
    if not preparation.exception() and isinstance(slow_work := preparation.result(), Future):
        slow_work.cancel()


class RewardManager:
    def __init__(
        self,
        specs: Mapping[str, ObjectiveSpec],
        device: torch.device,
        judges: Mapping[str, ObjectiveSpec] | None = None,
        dtype: str | None = None,
    ) -> None:
        """The judges' scores follow the objectives'. Errors are prefixed with the config key."""
        specs_by_key = {f"objectives.{name}": spec for name, spec in specs.items()}
        specs_by_key |= {f"evaluation.judges.{name}": spec for name, spec in (judges or {}).items()}
        self.names = [*specs, *(judges or {})]
        self.rewards: dict[str, Reward] = {}
        for key, spec in specs_by_key.items():
            with _prefix_errors(key):
                reward_class = REWARD_TYPES[spec.type]
                self.rewards[key] = reward_class(spec, device, resolve_dtype(device, dtype))
        rewards = self.rewards.items()
        self.model_rewards = {key: r for key, r in rewards if isinstance(r, ModelReward)}
        self.python_rewards = {key: r for key, r in rewards if isinstance(r, PythonReward)}
        self.executor = ThreadPoolExecutor(len(self.rewards))

    def submit_scoring(self, inputs: Sequence[RewardInput]) -> Callable[[], NDArray]:
        """Start the background work, and return a function that computes `scores_NK`."""
        futures = {
            key: self.executor.submit(reward.prepare_inputs, inputs)
            for key, reward in self.rewards.items()
        }

        def finish_scoring() -> NDArray:
            try:
                columns = self._compute_columns(futures)
            finally:
                for future in futures.values():
                    future.add_done_callback(_cancel_slow_work)
            scores_NK = torch.stack([column.cpu().double() for column in columns], dim=1).numpy()
            return np.where(np.abs(scores_NK) <= MAX_SCORE, scores_NK, np.nan)

        return finish_scoring

    def _compute_columns(self, futures: Mapping[str, Future[Any]]) -> list[torch.Tensor]:
        """Run this thread's rewards in the config's order, and only then wait for the slow ones."""
        columns = {}
        for waits in (False, True):
            for key, reward in self.rewards.items():
                with _prefix_errors(key):
                    prepared = futures[key].result()
                    if isinstance(prepared, Future) == waits:
                        columns[key] = reward.compute_scores(
                            prepared.result() if waits else prepared
                        )
        return [columns[key] for key in self.rewards]

    def compute_scores(self, inputs: Sequence[RewardInput]) -> NDArray:
        """Return raw `scores_NK`, with NaN for a missing or non-finite score."""
        return self.submit_scoring(inputs)()

    def set_progress(self, global_step: int, max_steps: int) -> None:
        """Update the `trainer_state` of Python rewards, and discard what they have logged."""
        for reward in self.python_rewards.values():
            reward.trainer_state.global_step = global_step
            reward.trainer_state.max_steps = max_steps
            reward.logged_metrics.clear()

    def get_logged_metrics(self) -> dict[str, float]:
        """Return the mean of each name that was passed to `log_metric` since `set_progress`."""
        values_by_name: dict[str, list[float]] = defaultdict(list)
        for reward in self.python_rewards.values():
            for name, values in reward.logged_metrics.items():
                values_by_name[name] += values
        return {name: float(np.mean(values)) for name, values in values_by_name.items()}

    def decode_model_inputs(self, reward_input: RewardInput) -> dict[str, list[str]]:
        """Return the sequences that each model reads for one input, by config key."""
        texts = {}
        for key, reward in self.model_rewards.items():
            with _prefix_errors(key):
                texts[key] = reward.decode_inputs(reward_input)
        return texts

    def pop_length_notices(self) -> list[str]:
        """Return a line for each model that got inputs over max_tokens since the previous call."""
        notices = []
        for key, reward in self.model_rewards.items():
            if reward.long_input_count:
                action = "read in windows" if reward.uses_windows else "truncated"
                notices.append(
                    f"{key}: {reward.long_input_count} of {reward.input_count} inputs exceed "
                    f"max_tokens={reward.max_tokens} and were {action}"
                )
            reward.input_count = reward.long_input_count = 0
        return notices
