"""The config schema of each reward type. Imports no model code, so that configs load quickly."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from align.utils.base_config import BaseConfig
from align.utils.templates import get_field_names

DEFAULT_INPUT = ("{prompt}", "{completion}")
# A callable is saved as this prefix and its name, so that a run contains no pickled code.
CALLABLE_PREFIX = "<callable>:"

# Defaults by model: a classifier with the wrong input format still returns plausible scores.
KNOWN_CLASSIFIERS: dict[str, dict[str, Any]] = {
    "Tristan/gpt2_reward_summarization": {"input": ["{completion} {bos_token} {source}"]},
    "CogComp/bart-faithful-summary-detector": {
        "input": ["{completion}", "{source}"],
        "num_labels": 2,
        "label": 1,
        "minus_label": 0,
    },
}


class Spec(BaseConfig):
    scale: PositiveFloat | Literal["auto"] = "auto"
    """The score difference that is one unit; auto is the reference policy's standard deviation."""
    clip_outliers: bool = True
    """Omit scores that lie far below all others from the scale, and clip them in J."""


class ModelSpec(Spec):
    model: str
    """A Hub id or a local directory."""
    revision: str | None = None
    """A branch, tag or commit of the model on the Hub."""
    max_tokens: PositiveInt | None = None
    """The maximum input length; only the source is truncated. By default, the model's limit."""
    trust_remote_code: bool = False
    """Run the custom Python code in the model's repository."""
    legacy_scoring: bool = False
    """Score as runs of format 1 were trained. It is set when such a run is loaded."""

    @model_validator(mode="after")
    def validate_revision(self) -> Self:
        if self.revision and Path(self.model).is_absolute():
            raise ValueError(
                f"revision={self.revision} has no effect on the directory {self.model}. Unset it."
            )
        return self


class ClassifierSpec(ModelSpec):
    type: Literal["classifier"] = "classifier"
    input: tuple[str] | tuple[str, str] | None = None
    """One template, or two for a text pair. By default the model's, or its chat template."""
    label: int | str | None = None
    """The label whose logit is the score, by index or name. Required with several labels."""
    minus_label: int | str | None = None
    """A label whose logit is subtracted."""
    probability: bool = False
    """Score with probabilities instead of logits."""
    num_labels: PositiveInt | None = None
    """Overrides an incorrect num_labels in the checkpoint's config."""

    @model_validator(mode="before")
    @classmethod
    def apply_model_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        settings = KNOWN_CLASSIFIERS.get(str(values.get("model")), {}) | values
        if isinstance(settings.get("input"), str):
            settings["input"] = [settings["input"]]
        return settings


class EntailmentSpec(ModelSpec):
    type: Literal["entailment"] = "entailment"
    label: int | str = "entailment"
    """The model's label for "the source entails the completion", by index or name."""
    min_words: int = Field(5, ge=0)
    """The score scales down if fewer distinct content words of the source are in the completion."""
    sentences: PositiveInt | None = None
    """The maximum number of source sentences in the premise, chosen by overlap. By default, all."""
    windows: bool = True
    """Score a source over max_tokens by the best of its overlapping windows, not truncated."""


class EmbeddingSpec(ModelSpec):
    type: Literal["embedding"] = "embedding"
    pooling: Literal["mean", "cls"] | None = None
    """Overrides the pooling that the checkpoint declares."""
    prefix: str | None = None
    """Text before the completion and the source. By default, the checkpoint's default prompt."""


def get_callable_name(function: Callable[..., Any]) -> str:
    """Return a name that is the same in every process, unlike a repr."""
    while isinstance(function, partial):
        function = function.func
    return re.sub(r"\W", "", str(getattr(function, "__name__", ""))) or type(function).__name__


class PythonSpec(Spec):
    type: Literal["python"] = "python"
    function: str | Callable[..., Any]
    """`file.py:name` or `package.module:name`. In the Python API, also the callable itself."""
    arguments: dict[str, JsonValue] | None = None
    """If set, `function` is a factory or a class, and is called once with these keywords."""
    threaded: bool = False
    """Call a slow synchronous function on its own thread, concurrently with all other work."""

    @field_validator("function", mode="before")
    @classmethod
    def validate_function(cls, function: Any) -> Any:
        if callable(function) or (isinstance(function, str) and re.fullmatch(r".+:\w+", function)):
            return function
        raise ValueError(f"expected file.py:name or package.module:name, not {function!r:.80}.")

    @field_serializer("function", when_used="json")
    def serialize_function(self, function: str | Callable[..., Any]) -> str:
        return self.function_name

    @property
    def function_name(self) -> str:
        if isinstance(self.function, str):
            return self.function
        return CALLABLE_PREFIX + get_callable_name(self.function)

    @property
    def is_callable_missing(self) -> bool:
        """Whether this is the saved form of a callable, which the caller must supply again."""
        return isinstance(self.function, str) and self.function.startswith(CALLABLE_PREFIX)


class ServiceSpec(Spec):
    url: str
    """For http, the endpoint that receives each batch. For a judge, the API's base URL."""
    token_env: str | None = None
    """The name of the environment variable that contains a bearer token."""
    timeout: PositiveFloat = 60
    """Seconds to wait for a connection, for the response to begin, and for it to end."""
    retries: NonNegativeInt = 4
    """Retries after a timeout, a connection error or a transient HTTP status."""
    backoff: NonNegativeFloat = 1.0
    """Retries wait 0, 2, 4, 8, ... times this many seconds."""

    # No error message includes the value, which may be a secret.
    @field_validator("url")
    @classmethod
    def validate_url(cls, url: str) -> str:
        if re.search(r"[@?#]", url):
            raise ValueError(
                "it is saved with the run, so it must contain no user, password or query (no @, ? "
                "or #). Put the token in an environment variable, and set token_env to its name."
            )
        if not re.fullmatch(r"https?://([^\s/:\[\]]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/\S*)?", url):
            raise ValueError("expected a URL like https://host:8000/score.")
        return url

    @field_validator("token_env")
    @classmethod
    def validate_token_env(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z\d_]*", name):
            raise ValueError("expected an uppercase variable name like JUDGE_TOKEN, not the token.")
        return name


class HttpSpec(ServiceSpec):
    type: Literal["http"] = "http"
    columns: tuple[str, ...] = ()
    """Data columns to send with each completion."""
    batch_size: int = Field(64, ge=1, le=10_000)
    """Completions per request."""


class JudgeSpec(ServiceSpec):
    type: Literal["judge"] = "judge"
    model: str
    """The model's name at the endpoint."""
    input: str
    """The judge's prompt: a template with {completion}, and {prompt}, {source} or any column."""
    pattern: str | None = None
    """A regular expression with at most one group, whose last match is the score."""
    score_range: tuple[float, float] | None = None
    """The lowest and highest valid score. Any other is a missing score."""
    generation_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Further request fields, such as max_tokens. temperature is 0 unless set; null omits it."""
    concurrency: int = Field(32, ge=1, le=512)
    """The maximum number of simultaneous requests from each process."""

    @field_validator("input")
    @classmethod
    def validate_input(cls, template: str) -> str:
        try:
            field_names = get_field_names(template)
        except ValueError as error:
            raise ValueError(f"{error}. Write a literal brace twice.") from error
        if "completion" not in field_names:
            raise ValueError("it must contain {completion}, or the score cannot depend on it.")
        return template

    @field_validator("pattern")
    @classmethod
    def validate_pattern(cls, pattern: str | None) -> str | None:
        try:
            group_count = re.compile(pattern or "").groups
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}.") from error
        if group_count > 1:
            raise ValueError(f"it has {group_count} groups. Write all but the score's as (?:...).")
        return pattern

    @model_validator(mode="after")
    def validate_request(self) -> Self:
        if self.url.rstrip("/").endswith("/chat/completions"):
            raise ValueError("url must be the API's base URL. Remove /chat/completions from it.")
        if self.score_range and self.score_range[0] >= self.score_range[1]:
            raise ValueError(f"score_range={list(self.score_range)} must be [lowest, highest].")
        for key in self.generation_kwargs.keys() & {"model", "messages", "stream", "n", "api_key"}:
            raise ValueError(f"generation_kwargs.{key} cannot be set. Remove it.")
        return self


# Each member's `type` is a key of `registry.REWARD_TYPES`.
ObjectiveSpec = Annotated[
    ClassifierSpec | EntailmentSpec | EmbeddingSpec | PythonSpec | HttpSpec | JudgeSpec,
    Field(discriminator="type"),
]
