"""The bodies of OpenAI's completion requests, with extra fields that select a preference.

To add a request field, declare it on `BaseRequest` (and remove it from `no_op_values`), pass it
from `InputProcessor` to `GenerationRequest`, and apply it in `engine/request_sampler.py` or
`engine/stop_rule.py`.
"""

import re
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

MAX_CHOICES = 64
MAX_ENTRIES = 64
MAX_MESSAGES = 1000
MAX_TOP_LOGPROBS = 20
UNION_MEMBER = re.compile(r"\[|^(constrained-)?(str|int|float)$")

StopString = Annotated[str, Field(min_length=1, max_length=256)]
TokenCount = Annotated[int, Field(ge=1)]
LogprobCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, fail_fast=True)]

# Unsupported parameters are accepted only at these values, which have no effect.
NO_OP_VALUES: dict[str, tuple[Any, ...]] = {"logit_bias": ({},)}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        error_type = "invalid_request_error" if status < 500 else "server_error"
        error_type = "rate_limit_error" if status == 429 else error_type
        self.body = {
            "error": {"message": message, "type": error_type, "param": param, "code": code}
        }


class OpenAIBaseModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    no_op_values: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def drop_default_parameters(cls, raw_value: Any) -> Any:
        if not isinstance(raw_value, dict):
            return raw_value
        for key, value in raw_value.items():  # before pydantic builds an error for each entry
            if isinstance(value, dict) and len(value) > MAX_ENTRIES:
                raise ApiError(400, f"{key[:80]} has more than {MAX_ENTRIES} entries.", key[:80])
        parameters = {
            k: v for k, v in raw_value.items() if v not in (None, *cls.no_op_values.get(k, ()))
        }
        if unknown_key := next((key for key in parameters if key not in cls.model_fields), None):
            message = f"{unknown_key[:80]} is not supported. Omit it."
            raise ApiError(400, message, unknown_key[:80], "unsupported_parameter")
        return parameters


class TextPart(OpenAIBaseModel):
    type: Literal["text"]
    text: str


class ChatMessage(OpenAIBaseModel):
    no_op_values = {"annotations": ([],), "tool_calls": ([],)}  # present in an echoed response
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]
    name: str | None = None
    reasoning_content: str | None = None

    @property
    def text(self) -> str:
        return (
            self.content if isinstance(self.content, str) else "".join(p.text for p in self.content)
        )


class StreamOptions(OpenAIBaseModel):
    no_op_values = {"include_obfuscation": (False,)}
    include_usage: bool = False


class BaseRequest(OpenAIBaseModel):
    model: str
    preference: dict[str, float] | None = None
    position: float | None = None
    template: bool = False
    columns: dict[str, str | int | float] = {}
    max_tokens: TokenCount | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    stop: StopString | Annotated[list[StopString], Field(max_length=4, fail_fast=True)] = []
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None  # a label with no effect

    @property
    @abstractmethod
    def top_logprob_count(self) -> int | None:
        """None if the response has no log-probabilities."""

    @classmethod
    def parse_body(cls, body: bytes) -> Self:
        try:
            raw_value = from_json(body, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not JSON in UTF-8: {error}.") from error
        try:
            return cls.model_validate(raw_value)
        except ValidationError as error:
            # Among a union's errors, report that of the member which matched best.
            best = max(
                error.errors(), key=lambda e: (not e["type"].endswith("_type"), len(e["loc"]))
            )
            # A location also names the members of unions, which are internal.
            parts = [str(p)[:80] for p in best["loc"] if not UNION_MEMBER.search(str(p))]
            param = ".".join(parts) or None
            raise ApiError(400, f"{param or 'The body'}: {best['msg']}.", param) from error

    @model_validator(mode="after")
    def validate_field_combinations(self) -> Self:
        if self.preference is not None and self.position is not None:
            raise ApiError(400, "Pass preference or position, not both.", "position")
        if self.columns and not self.template:
            raise ApiError(400, "columns fill the run's template: add template: true.", "columns")
        if self.stream_options and not self.stream:
            raise ApiError(400, "stream_options needs stream: true.", "stream_options")
        return self


class ChatCompletionRequest(BaseRequest):
    no_op_values = NO_OP_VALUES | {
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "tools": ([],),
        "tool_choice": ("none",),
        "parallel_tool_calls": (False, True),
        "verbosity": ("medium",),
        "prompt_cache_retention": ("in_memory",),
        "store": (False,),
        "service_tier": ("auto", "default"),
    }
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    chat_template_kwargs: dict[str, Any] = {}
    # Labels with no effect, as `user`.
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, str] = {}

    @property
    def top_logprob_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @model_validator(mode="after")
    def validate_top_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs: true.", "top_logprobs")
        return self

    @model_validator(mode="after")
    def resolve_max_tokens(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "Pass max_tokens or max_completion_tokens, not both.", "max_tokens")
        self.max_tokens = self.max_tokens or self.max_completion_tokens
        return self


class CompletionRequest(BaseRequest):
    no_op_values = NO_OP_VALUES | {"echo": (False,), "best_of": (1,), "suffix": ("",)}
    prompt: (
        str
        | TokenIds
        | Annotated[
            list[str | TokenIds], Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)
        ]
    )
    logprobs: LogprobCount | None = None

    @property
    def top_logprob_count(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[Any]:
        is_single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_single else list(self.prompt)
