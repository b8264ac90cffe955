"""The protocol that every reward type implements, and its input."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

lazy from torch import Tensor

Message = dict[str, Any]  # a turn in TRL's conversational format, with `role` and `content`


class RewardInput(NamedTuple):
    """One completion to score. Its texts contain no chat markup."""

    prompt: str  # of a conversation, its transcript
    source: str  # after truncation, so it is a substring of the prompt
    completion: str
    completion_ids: list[int]
    columns: Mapping[str, Any]
    # The conversation that the policy read, with its system prompt; None for a plain prompt.
    messages: Sequence[Message] | None = None
    is_conversational: bool = False  # the data holds messages, so Python rewards get messages


class Reward(Protocol):
    """Scoring has two phases, so that the first can run on a thread while the GPU is busy."""

    def prepare_inputs(self, inputs: Sequence[RewardInput]) -> Any:
        """Do the work that needs no model, such as tokenization.

        Slow work returns a `Future`. Its result goes to `compute_scores` after the other rewards
        have finished, and it is cancelled if one of them fails.
        """

    def compute_scores(self, prepared_inputs: Any, /) -> Tensor:
        """Return one score for each input, with NaN for a missing score."""


class ModelReward(Reward, ABC):
    """A reward that runs a local model, whose input can be shown and has a maximum length."""

    max_tokens: int = 0
    uses_windows = False  # for an input over max_tokens, instead of truncation
    input_count = 0
    long_input_count = 0

    def record_inputs(self, input_count: int, long_input_count: int) -> None:
        self.input_count += input_count
        self.long_input_count += long_input_count

    @abstractmethod
    def decode_inputs(self, reward_input: RewardInput) -> list[str]:
        """Return each sequence that the model reads for one input, with its special tokens."""
