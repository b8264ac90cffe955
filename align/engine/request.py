"""One completion's inputs and outputs, and its state while it is in the batch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from numpy.typing import NDArray
from torch import Tensor

from align.config.schema import SamplingParams
from align.engine.stop_rule import StopRule


class TokenLogprobs(NamedTuple):
    """The sampled token, then the most likely ones in descending order."""

    token_ids: list[int]
    logprobs: list[float]


@dataclass(eq=False)
class GenerationRequest:
    """`sampling_params` has the settings that are also config keys, which rollouts honor too.

    A setting that only requests have, such as `top_p`, is a field of this class.
    """

    prompt_token_ids: NDArray
    preference_K: NDArray | None  # None is the reference policy
    sampling_params: SamplingParams
    seed: int
    top_p: float = 1.0
    stream: bool = False
    prompt_suffix: str | None = None  # see StopRule.check_completion
    top_k: int = 0  # 0 and -1 keep all tokens
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logprobs: int | None = None  # the count of most likely tokens to report beside the sampled one
    on_output: Callable[[GenerationRequest, str, bool], None] = lambda *_: None
    """Called on the engine's thread with (request, delta_text, is_last).

    With `stream` that is for every token, even one whose text is held back. Otherwise it is once.
    """

    output_token_ids: list[int] = field(default_factory=list)
    output_logprobs: list[TokenLogprobs] = field(default_factory=list)  # if `logprobs` is set
    output_text: str = ""  # the prefix that later tokens cannot change
    reasoning: str = ""  # final once there is `output_text` or a `finish_reason`
    finish_reason: Literal["stop", "length", "failed"] | None = None
    is_aborted: bool = False

    @property
    def is_running(self) -> bool:
        return not (self.finish_reason or self.is_aborted)

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    def append_token(self, token_id: int, stop_rule: StopRule) -> None:
        self.output_token_ids.append(token_id)
        params = self.sampling_params
        is_at_limit = len(self.output_token_ids) == params.max_new_tokens
        if not (params.stop or self.stream or is_at_limit or token_id in stop_rule.eos_ids):
            return  # most steps need no detokenization
        _, text, self.reasoning, finish_reason = stop_rule.check_completion(
            self.output_token_ids, params, self.prompt_suffix, is_last=is_at_limit
        )
        if not (self.stream or finish_reason):
            return
        delta_text = text[len(self.output_text) :]
        self.output_text += delta_text
        # Set last: another thread reads output_text as soon as it sees a finish_reason.
        self.finish_reason = finish_reason
        self.on_output(self, delta_text, finish_reason is not None)

    def mark_failed(self) -> None:
        self.finish_reason = "failed"
        self.on_output(self, "", True)


class PrefillChunk(NamedTuple):
    request: GenerationRequest
    positions: range

    @property
    def token_ids(self) -> NDArray:
        return self.request.prompt_token_ids[self.positions.start : self.positions.stop]


@dataclass
class SequenceState:
    request: GenerationRequest
    core: Tensor  # of the adapter for request.preference_K
    num_computed_tokens: int
    input_ids_Q: NDArray  # of the next forward pass
    noise_T2C: Tensor
