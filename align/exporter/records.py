"""The schema of an export's pareto_align.json."""

from typing import Annotated, Any

from pydantic import Field

from align.run.records import NullableFloat, StoredRecord

RECORD_NAME = "pareto_align.json"


class MeasuredPoint(StoredRecord):
    name: str
    preference: dict[str, float] | None = None  # None for the reference policy
    scores: dict[str, float]
    standard_errors: dict[str, NullableFloat]
    kl: float


class ConversionRecord(StoredRecord):
    """An ordinary LoRA that was distilled from a response-scope adapter, on held-out prompts."""

    kl: float  # KL(export ‖ original), in nats per completion
    kl_standard_error: NullableFloat
    max_kl: float
    temperature: float
    step_count: Annotated[int, Field(alias="steps")]
    heldout_count: Annotated[int, Field(alias="heldout_prompts")]
    measured: MeasuredPoint | None  # None if the objectives could not be loaded
    unscored_count: int = 0  # completions that lack a score, and are excluded from `measured`


class ExportRecord(StoredRecord):
    """The schema of pareto_align.json. It holds no example and no path, so it can be shared."""

    base_model: str
    preference: dict[str, float]
    scope: str
    rank: int | None  # None for a merged model
    template: str
    system: str | None = None
    conversational: bool = False
    chat: bool
    chat_template_kwargs: dict[str, Any]
    strip_reasoning: bool
    opens_reasoning: bool  # the prompt ends in <think>
    strip_leading_space: bool
    generation_kwargs: Annotated[dict[str, Any], Field(alias="generate")]
    stop_strings: list[str]
    is_measured: bool
    heldout_count: Annotated[int, Field(alias="heldout_posts")]
    measured: list[MeasuredPoint]
    scores_origin: str
    findings: list[str]
    logit_gap: float  # nats, between the export and the reloaded policy
    trainer_gap: float | None  # nats, between the reloaded slots and the trainer's record, if any
    conversion: ConversionRecord | None = None
    auto_class: str = "AutoModelForCausalLM"  # loads the base model, or the merged one
    is_base_local: bool = False  # base_model is a directory's name, not a Hub id
    quantization: str | None = None  # of the base model that was trained and scored
    quantization_config: dict[str, Any] | None = None  # BitsAndBytesConfig's, for an adapter's base
    is_checkpoint_quantized: bool = False  # base_model's files hold the quantized weights

    def format_preference(self) -> str:
        """Return the preference as --preference takes it."""
        return ",".join(f"{name}={weight:.4g}" for name, weight in self.preference.items())
