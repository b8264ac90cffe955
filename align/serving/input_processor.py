"""Converts an HTTP request into the engine's GenerationRequests, one for each choice."""

import secrets
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from align.config.schema import SamplingParams
from align.data.conversations import add_system_prompt, make_message
from align.engine.request import GenerationRequest
from align.errors import UserError
from align.serving.config import ServerConfig
from align.serving.llm import FrontLLM, derive_request_seed
from align.serving.protocol import (
    MAX_CHOICES,
    ApiError,
    BaseRequest,
    ChatCompletionRequest,
    CompletionRequest,
)
from align.utils.templates import MAX_CHARACTERS_PER_TOKEN, fill_template, get_field_names
from reward_models.interface import Message

FRONT_MODEL = "front"
REFERENCE_MODEL = "reference"
PROMPT_SUFFIX_TOKENS = 16  # enough to tell whether a prompt ends in an open reasoning block


class ProcessedRequest(NamedTuple):
    request: BaseRequest
    choices: list[GenerationRequest]
    prompt_token_count: int
    extra_fields: dict[str, Any]  # of the response, in addition to OpenAI's

    @property
    def completion_token_count(self) -> int:
        return sum(len(choice.output_token_ids) for choice in self.choices)


class InputProcessor:
    def __init__(self, llm: FrontLLM, server_config: ServerConfig) -> None:
        self.llm = llm
        self.server_config = server_config
        self.trained_front = llm.trained_front
        self.data_config = llm.config.data
        self.tokenizer = llm.policy.tokenizer
        self.slot_names = [point.name for point in llm.trained_front.front.points]
        self.extra_columns = sorted({*llm.prompt_encoder.columns} - {llm.config.data.source_column})

    def process_body(self, request_class: type[BaseRequest], body: bytes) -> ProcessedRequest:
        request = request_class.parse_body(body)
        try:
            return self._process_request(request)
        except UserError as error:
            raise ApiError(400, str(error)[:1000]) from error

    def get_model_preference(self, model: str) -> NDArray | None:
        """Return None for the reference policy, to which no preference applies."""
        if model == REFERENCE_MODEL:
            return None
        if model == FRONT_MODEL:
            equal_weights = dict.fromkeys(self.trained_front.objective_names, 1.0)
            return self.trained_front.resolve_preference(equal_weights)
        if model not in self.slot_names:
            names = f"{self.slot_names[0]} to {self.slot_names[-1]}, or {REFERENCE_MODEL}"
            message = f"There is no model {model[:80]}. Use {FRONT_MODEL}, {names}."
            raise ApiError(404, message, "model", "model_not_found")
        return self.trained_front.resolve_preference(slot=self.slot_names.index(model))

    def format_preference(self, preference_K: NDArray | None) -> dict[str, float] | None:
        return None if preference_K is None else self.trained_front.preference_to_dict(preference_K)

    def _process_request(self, request: BaseRequest) -> ProcessedRequest:
        preference_K = self._resolve_preference(request)
        sampling_params = self._make_sampling_params(request)
        prompt_count = len(request.prompts) if isinstance(request, CompletionRequest) else 1
        max_choices = min(MAX_CHOICES, self.server_config.max_unfinished_requests)
        if prompt_count * request.n > max_choices:
            message = f"n={request.n} for {prompt_count} prompts exceeds {max_choices} choices."
            raise ApiError(400, message, "n")
        extra_fields: dict[str, Any] = {"preference": self.format_preference(preference_K)}
        self._validate_chat_template_kwargs(request)
        if request.template:
            prompts, extra_fields["source_was_cut"] = self._encode_with_template(request)
        else:
            prompts = self._tokenize_prompts(request)
        for prompt_T in prompts:
            _validate_length(len(prompt_T), self.server_config.max_prompt_tokens, "tokens")
            self.llm.validate_prompt(prompt_T, sampling_params)
        seeds = [secrets.randbits(64) if request.seed is None else request.seed for _ in prompts]
        choices = [
            GenerationRequest(
                prompt_token_ids=prompt_T,
                preference_K=preference_K,
                sampling_params=sampling_params,
                seed=derive_request_seed(seed, index),
                top_p=request.top_p,
                top_k=request.top_k,
                presence_penalty=request.presence_penalty,
                frequency_penalty=request.frequency_penalty,
                repetition_penalty=request.repetition_penalty,
                logprobs=request.top_logprob_count,
                stream=request.stream,
                prompt_suffix=self.tokenizer.backend_tokenizer.decode(
                    prompt_T[-PROMPT_SUFFIX_TOKENS:].tolist(), skip_special_tokens=False
                ),
            )
            for prompt_T, seed in zip(prompts, seeds, strict=True)
            for index in range(request.n)
        ]
        return ProcessedRequest(request, choices, sum(map(len, prompts)), extra_fields)

    def _resolve_preference(self, request: BaseRequest) -> NDArray | None:
        model_preference_K = self.get_model_preference(request.model)
        if request.preference is None and request.position is None:
            return model_preference_K
        if request.model != FRONT_MODEL:
            message = (
                f"{request.model} takes no preference or position. Use the model {FRONT_MODEL}."
            )
            raise ApiError(400, message, "model")
        return self.trained_front.resolve_preference(request.preference, request.position)

    def _make_sampling_params(self, request: BaseRequest) -> SamplingParams:
        defaults = self.llm.make_sampling_params()
        limit = self.server_config.max_answer_tokens
        max_tokens = request.max_tokens or min(defaults.max_new_tokens, limit)
        if max_tokens > limit:
            raise ApiError(400, f"max_tokens is limited to {limit} on this server.", "max_tokens")
        stop = [request.stop] if isinstance(request.stop, str) else request.stop
        return self.llm.make_sampling_params(
            max_new_tokens=max_tokens,
            temperature=request.temperature,
            stop=[*defaults.stop, *stop],  # the run's stop strings always apply, as EOS does
        )

    def _validate_chat_template_kwargs(self, request: BaseRequest) -> None:
        overrides = (
            request.chat_template_kwargs if isinstance(request, ChatCompletionRequest) else {}
        )
        renderer = self.llm.prompt_encoder.renderer
        if overrides and not renderer:
            message = "This run has data.chat=false, so no chat template applies. Omit them."
            raise ApiError(400, f"chat_template_kwargs: {message}", "chat_template_kwargs")
        if renderer and request.template and renderer.kwargs | overrides != renderer.kwargs:
            message = "template: true applies the run's own chat_template_kwargs. Omit either."
            raise ApiError(400, message, "chat_template_kwargs")

    def _encode_with_template(self, request: BaseRequest) -> tuple[list[NDArray], bool]:
        """Return the prompts under the run's template, and whether any was truncated."""
        is_conversational = self.data_config.conversational
        sources: list[Any]
        if isinstance(request, CompletionRequest):
            sources = request.prompts
            if not all(isinstance(source, str) for source in sources):
                raise ApiError(400, "With template: true, the prompt must be text.", "prompt")
            if is_conversational:
                sources = [[make_message("user", source)] for source in sources]
        elif is_conversational:
            sources = [_get_messages(request)]
        else:
            sources = [_get_single_user_text(request)]
        if sorted(request.columns) != self.extra_columns:
            message = f"The template takes the columns {self.extra_columns} besides the source."
            raise ApiError(400, f"{message} Pass exactly those in columns.", "columns")
        prompts = self.llm.encode_examples(
            [request.columns | {self.data_config.source_column: source} for source in sources]
        )
        is_truncated = any(prompt.is_truncated for prompt in prompts)
        return [prompt.token_ids_T for prompt in prompts], is_truncated

    def _tokenize_prompts(self, request: BaseRequest) -> list[NDArray]:
        if isinstance(request, CompletionRequest):
            prompts = request.prompts
        else:
            prompts = [self._apply_chat_template(request)]
        vocab_size = len(self.llm.policy.head_VW)
        max_characters = self.server_config.max_prompt_tokens * MAX_CHARACTERS_PER_TOKEN
        add_bos = not self.data_config.chat  # a chat template has its own BOS
        encoded = []
        for prompt in prompts:
            if isinstance(prompt, str):
                _validate_length(len(prompt), max_characters, "characters")
                prompt = self.tokenizer.encode(prompt, add_special_tokens=add_bos, verbose=False)
            if not prompt or max(prompt) >= vocab_size:
                message = f"A prompt needs at least one token, and ids below {vocab_size}."
                raise ApiError(400, message, "prompt")
            encoded.append(np.array(prompt, dtype=np.int32))
        return encoded

    def _apply_chat_template(self, request: BaseRequest) -> str:
        assert isinstance(request, ChatCompletionRequest)
        escape = self.llm.prompt_encoder.escape
        if not (renderer := self.llm.prompt_encoder.renderer):  # the run was trained on plain text
            return escape(_get_single_user_text(request))
        messages = [{k: escape(v) for k, v in m.items()} for m in _get_messages(request)]
        system = self.data_config.system or ""
        if not get_field_names(system):  # only template: true supplies columns
            messages = add_system_prompt(messages, fill_template(system, {}))
        return renderer.render_messages(messages, request.chat_template_kwargs)


def _validate_length(length: int, max_length: int, unit: str) -> None:
    if length > max_length:
        message = f"The prompt has {length} {unit}, and the limit is {max_length}. Shorten it."
        raise ApiError(400, message, code="context_length_exceeded")


def _get_messages(request: BaseRequest) -> list[Message]:
    assert isinstance(request, ChatCompletionRequest)
    return [
        message.model_dump(exclude_none=True)
        | make_message("system" if message.role == "developer" else message.role, message.text)
        for message in request.messages
    ]


def _get_single_user_text(request: BaseRequest) -> str:
    assert isinstance(request, ChatCompletionRequest)
    if [message.role for message in request.messages] != ["user"]:
        message = (
            "This run was trained on text, so with template: true or data.chat=false, messages "
            "must be one user message."
        )
        raise ApiError(400, message, "messages")
    return request.messages[0].text
