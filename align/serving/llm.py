"""The Python API: a finished front, loaded to generate at any preference."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from align.config.schema import SamplingParams
from align.data.conversations import make_message
from align.data.prompts import Prompt
from align.data.readers import Row
from align.data.splits import preprocess_rows
from align.engine.llm_engine import LLMEngine
from align.engine.request import GenerationRequest
from align.errors import UserError
from align.run.trained_front import TrainedFront
from align.utils.loading import resolve_device

Example = str | Mapping[str, Any]
"""A text, or a row with the columns that the run's template names."""
Conversation = Sequence[Mapping[str, Any]]
"""Messages, each with a `role` and a `content`."""

LOOKAHEAD_BATCHES = 4  # submitted ahead of the oldest unfinished request


class FrontLLM:
    def __init__(self, trained_front: TrainedFront, device: str | None = None) -> None:
        self.trained_front = trained_front
        self.config = trained_front.config
        self.policy, self.prompt_encoder = trained_front.load_policy(resolve_device(device))
        self.engine = LLMEngine(self.policy, trained_front.adapter_provider)
        self._step_lock = threading.Lock()

    @overload
    def generate(self, posts: Example, **settings: Any) -> str: ...
    @overload
    def generate(self, posts: Conversation, **settings: Any) -> Any: ...  # or a list of rows
    @overload
    def generate(self, posts: Sequence[Example | Conversation], **settings: Any) -> list[str]: ...
    def generate(self, posts: Any, **settings: Any) -> Any:
        """Return the completion of one example or conversation, or of each of several.

        Pass one of `preference` (weights by objective name), `position` and `slot`. `seed`,
        `temperature`, `max_new_tokens` and `stop` default to those of the run's evaluation.
        """
        if isinstance(posts, str | Mapping) or self._is_conversation(posts):
            return self.generate([posts], **settings)[0]
        return list(self.complete_prompts(dict(enumerate(self.encode_examples(posts))), **settings))

    def encode_examples(self, examples: Sequence[Example | Conversation]) -> list[Prompt]:
        """Apply the run's preprocessing and template. An empty source is an error."""
        data_config = self.config.data
        column = data_config.source_column
        rows = [self._make_row(example, index) for index, example in enumerate(examples)]
        empty_row = dict.fromkeys(key for row in rows for key in row)
        if not data_config.extract.keys() <= empty_row.keys():  # the columns are already extracted
            data_config = data_config.model_copy(update={"extract": {}})
        rows = [empty_row | row for row in rows]
        processed = preprocess_rows(rows, data_config, "the input") if rows else []
        if None in processed:
            raise UserError(f"example {processed.index(None)} has no text in its {column} column.")
        return self.prompt_encoder.encode([row for row in processed if row])

    def complete_prompts(
        self,
        prompts: Mapping[int, Prompt],
        *,
        preference: Mapping[str, float] | None = None,
        position: float | None = None,
        slot: int | None = None,
        seed: int | None = None,
        **sampling_overrides: Any,
    ) -> Iterator[str]:
        """Validate all arguments, then return an iterator over the completions, in order.

        A prompt's sampling noise depends only on `seed` and on its key in `prompts`.
        """
        preference_K = self.trained_front.resolve_preference(preference, position, slot)
        sampling_params = self.make_sampling_params(**sampling_overrides)
        if not isinstance(seed, int | np.integer | None):
            raise UserError(f"seed={seed!r} is not an integer. Pass one, or omit seed.")
        seed = self.config.seed if seed is None else int(seed)
        for prompt in prompts.values():
            self.validate_prompt(prompt.token_ids_T, sampling_params)
        return self._run_requests(
            GenerationRequest(
                prompt.token_ids_T, preference_K, sampling_params, derive_request_seed(seed, index)
            )
            for index, prompt in prompts.items()
        )

    def make_sampling_params(self, **overrides: Any) -> SamplingParams:
        """Return the run's evaluation sampling parameters, with the overrides that are not None."""
        overrides = {key: value for key, value in overrides.items() if value is not None}
        try:
            return SamplingParams(**self.config.evaluation_sampling_params.model_dump() | overrides)
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(f"{first['loc'][0]}={first['input']!r}: {first['msg']}.") from error

    def validate_prompt(self, prompt_T: NDArray, sampling_params: SamplingParams) -> None:
        context_length = self.policy.context_length
        if len(prompt_T) + sampling_params.max_new_tokens > context_length:
            raise UserError(
                f"{len(prompt_T)} prompt tokens + max_new_tokens={sampling_params.max_new_tokens} "
                f"exceed the model's context length of {context_length}. Reduce either."
            )
        self.policy.require_invocation(prompt_T)

    def _is_conversation(self, value: Any) -> bool:
        """Distinguish a list of messages from a list of rows, which may have a `role` column."""
        if not (isinstance(value, list | tuple) and value and isinstance(value[0], Mapping)):
            return False
        return "role" in value[0] and self.config.data.source_column not in value[0]

    def _make_row(self, example: Example | Conversation, index: int) -> Row:
        column = self.config.data.source_column
        if isinstance(example, Mapping):
            return dict(example)
        if isinstance(example, str):  # never parsed as JSON, unlike a file's cell
            is_conversational = self.config.data.conversational
            return {column: [make_message("user", example)] if is_conversational else example}
        if self._is_conversation(example):
            return {column: list(example)}
        raise UserError(
            f"example {index} is {example!r:.40}. Pass a str or a dict, or a list of messages."
        )

    def _run_requests(self, requests: Iterable[GenerationRequest]) -> Iterator[str]:
        scheduler = self.engine.scheduler
        pending: deque[GenerationRequest] = deque()
        try:
            for request in requests:
                pending.append(request)
                scheduler.add_requests([request])
                if len(pending) >= LOOKAHEAD_BATCHES * scheduler.max_batch_size:
                    yield self._pop_completion(pending)
            while pending:
                yield self._pop_completion(pending)
        finally:
            scheduler.abort_requests(pending)

    def _pop_completion(self, pending: deque[GenerationRequest]) -> str:
        """Step the engine until the oldest request finishes, and return its text."""
        while not pending[0].finish_reason:
            with self._step_lock:
                try:
                    self.engine.step()
                except BaseException:  # Ctrl-C in a notebook must not leave a partial step
                    self.engine.reset_batch()
                    raise
        if pending[0].finish_reason == "failed":
            raise RuntimeError("An engine step failed in another thread's call.")
        return pending.popleft().output_text


def derive_request_seed(seed: int, index: int) -> int:
    return int(np.random.default_rng([seed % 2**64, index]).integers(2**63))
