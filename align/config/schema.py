"""Every setting of a run. The field docstrings are the text of `align train --help`."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    field_validator,
    model_validator,
)

from align.config.constraints import Bound, ConstraintConfig, resolve_bounds, validate_bound
from align.errors import format_suggestion
from align.pareto.rays import lattice
from align.utils.base_config import BaseConfig
from align.utils.template_date import DEFAULT_DATE_STRING
from align.utils.templates import get_field_names
from reward_models.specs import ObjectiveSpec

DEFAULT_HYPER_RANK = 32
MAX_DEFAULT_COOLDOWN_ROUNDS = 4
DEFAULT_CHAT_TEMPLATE_KWARGS = {"enable_thinking": False, "date_string": DEFAULT_DATE_STRING}
DEFAULT_SOURCE_COLUMN = "prompt"
# The values of data.train and data.eval for rows that are passed from Python.
IN_MEMORY_TRAIN = "<train_dataset>"
IN_MEMORY_EVAL = "<eval_dataset>"
SUMMARY_INSTRUCTION = "Summarize this post in one sentence.\n\n"
SUMMARY_PATTERN = re.compile(r"(?i)summar|tl;?dr")
DATA_SUFFIXES = (
    *(".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".zip", ".xlsx"),
    *(".gz", ".bz2", ".xz", ".zst"),
)

PositiveFraction = Annotated[float, Field(gt=0, le=1)]
NonEmptyStr = Annotated[str, Field(min_length=1)]
StrTuple = Annotated[
    tuple[NonEmptyStr, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)
]
ObjectiveName = Annotated[str, Field(pattern=r"^\w[\w-]*$")]


class ModelConfig(BaseConfig):
    name: NonEmptyStr
    """A Hub id or a local directory: a causal language model that transformers ships."""
    revision: str | None = None
    """The Hub commit to load. A run records the one that it used."""
    adapter: str | None = None
    """A PEFT LoRA adapter to initialize from. It becomes part of the reference policy."""
    quantization: Literal["nf4", "int8"] | None = None
    """Store the frozen linear layers in 4 or 8 bits, with bitsandbytes. Exports need that base."""


class DataConfig(BaseConfig):
    train: NonEmptyStr
    """A data file, a directory of them, or a Hub id."""
    eval: str | None = None
    """The held-out data. By default, it is split off train by a hash of the source."""
    train_split: str = "train"
    """The split to read when train is a Hub id or a directory with splits."""
    eval_split: str = "validation"
    """The split to read when eval is a Hub id or a directory with splits."""
    name: NonEmptyStr | None = None
    """The configuration of a Hub data set, or the sheet of a workbook."""
    revision: NonEmptyStr | None = None
    """The branch, tag or commit of a Hub data set."""
    encoding: NonEmptyStr = "utf-8"
    """The encoding of the text files in train and eval, such as utf-16 or cp1252."""
    csv_quoting: bool | None = None
    """Whether quotes enclose CSV and TSV cells. By default they do, and ambiguity is an error."""
    directory_reader: Literal["files", "datasets"] = "files"
    """files reads each file of a directory as it is read alone; datasets uses load_dataset."""
    source_column: NonEmptyStr = DEFAULT_SOURCE_COLUMN
    """The column of the prompt, as text or messages, or of the source that is to be summarized."""
    conversational: bool | None = None
    """Whether source_column holds lists of messages, as in TRL. By default, it is detected."""
    task: Literal["summarization", "general"] | None = None
    """summarization adds its prompt, ROUGE and checks for copying. By default, it is inferred."""
    reference_column: str | None = None
    """The column of the target, a gold completion, for `align sft` and evaluation.metrics."""
    extract: dict[str, re.Pattern[str]] = Field(default_factory=dict)
    """For a column, a regular expression whose named groups become new columns."""
    template: NonEmptyStr | None = None
    """The prompt template, with column names in braces. For a conversation, of its last message."""
    system: NonEmptyStr | None = None
    """A system prompt, with column names in braces. A conversation's own takes precedence."""
    chat: bool = True
    """Apply the model's chat template to the prompt."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Chat template variables. By default thinking is off and the date fixed; null unsets one."""
    stop_at_end_of_turn: bool = True
    """The token that ends a turn in the chat template also ends a completion, like EOS."""
    strip_reasoning: bool = True
    """With thinking on, the text that rewards score excludes the <think>...</think> block."""
    allow_chat_markup: bool = False
    """Treat a column that looks like a rendered chat prompt as plain text, and not as an error."""
    max_prompt_tokens: PositiveInt = 2048
    """A longer prompt loses its oldest turns, then the end of its source."""
    min_source_characters: PositiveInt = 1
    """Rows with a shorter source are skipped."""
    max_source_characters: PositiveInt | None = None
    """Rows with a longer source are skipped."""
    train_size: PositiveInt | None = None
    """The maximum number of training rows."""
    eval_size: PositiveInt | None = None
    """The number of held-out rows. By default all of eval, or else 10% of train, up to 512."""

    @model_validator(mode="before")
    @classmethod
    def apply_default_source(cls, values: Any) -> Any:
        """Without source_column there is nothing to summarize, and a template may name any one."""
        if not isinstance(values, dict) or "source_column" in values:
            return values
        defaults = {"task": "general"}
        with suppress(ValueError):  # validate_template reports it
            if len(names := set(get_field_names(str(values.get("template"))))) == 1:
                defaults["source_column"] = names.pop()
        return defaults | values

    @field_validator("system")
    @classmethod
    def validate_system(cls, system: str | None) -> str | None:
        _parse_field_names(system or "")
        return system

    @field_validator("template")
    @classmethod
    def validate_template(cls, template: str | None) -> str | None:
        names = _parse_field_names(template or "{source}")
        if not names or not all(names):
            raise ValueError("it must contain a column name in braces, as in 'Summarize: {text}'.")
        return template

    @field_validator("chat_template_kwargs")
    @classmethod
    def validate_enable_thinking(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(value := kwargs.get("enable_thinking"), bool | None):
            raise ValueError(f"enable_thinking={value!r} must be true, false or null, unquoted.")
        return kwargs

    @property
    def prompt_template(self) -> str:
        is_summary = self.task == "summarization" or not (self.task or self.system)
        instruction = SUMMARY_INSTRUCTION if is_summary and not self.conversational else ""
        return self.template or f"{instruction}{{{self.source_column}}}"

    @property
    def prompt_columns(self) -> list[str]:
        """The column of each field in the prompt template and the system prompt."""
        return get_field_names(self.prompt_template) + get_field_names(self.system or "")

    def resolve_format(self, is_conversational: bool) -> Self:
        """Return a copy in which `conversational`, unless it is set, is what the rows hold."""
        if self.conversational is not None:
            return self
        return self.model_copy(update={"conversational": is_conversational})

    @property
    def resolved_chat_template_kwargs(self) -> dict[str, Any]:
        return (DEFAULT_CHAT_TEMPLATE_KWARGS if self.chat else {}) | self.chat_template_kwargs


class LoRAConfig(BaseConfig):
    rank: PositiveInt = 16
    """The rank of every linear layer but the LM head. The hyper route's default is 32."""
    alpha: PositiveFloat = 32
    """The update is scaled by alpha / rank."""
    scope: Literal["all", "response"] = "all"
    """all is ordinary LoRA; response adapts only from the assistant header on, and is faster."""


class SamplingParams(BaseConfig):
    max_new_tokens: PositiveInt = 32
    """The maximum completion length in tokens, including EOS."""
    stop: StrTuple = ()
    """Literal strings that end a completion, like EOS. They are excluded from its text."""
    strip_leading_space: bool = False
    """Decode a completion as the start of a text, where a SentencePiece tokenizer drops a space."""
    temperature: NonNegativeFloat = 1.0
    """The sampling temperature."""


class GenerationConfig(SamplingParams):
    """Sampling for held-out evaluation. Unset fields follow ppo; temperature 0 is greedy."""


class PPOConfig(SamplingParams):
    temperature: PositiveFloat = 1.0
    """The temperature for sampling, and for both policies in the KL penalty."""
    kl_coef: NonNegativeFloat = 0.05
    """The reward penalty per nat of KL divergence from the reference policy."""
    missing_eos_penalty: NonNegativeFloat = 1.0
    """The reward penalty for a completion that is truncated at max_new_tokens."""
    learning_rate: PositiveFloat = 5e-5
    """Adam's learning rate for the adapters."""
    critic_learning_rate: PositiveFloat = 3e-3
    """Adam's learning rate for the critic."""
    hyper_learning_rate: PositiveFloat = 1e-3
    """Adam's learning rate for the hyper route's MLP."""
    batch_size: PositiveInt = 64
    """Prompts per step, over all processes. Every slot completes each prompt."""
    minibatch_size: PositiveInt = 16
    """Prompts per optimizer step."""
    num_generations: PositiveInt = 1
    """Completions per slot and prompt. They share one forward pass over the prompt."""
    advantage: Literal["gae", "rloo"] = "gae"
    """The baseline: gae trains a critic; rloo uses the prompt's other completions, and has none."""
    epochs: PositiveInt = 4
    """Passes over each batch of rollouts."""
    clip: PositiveFloat = 0.2
    """PPO's clip range: the probability ratio is clipped to 1 ± clip."""
    value_clip: PositiveFloat = 0.2
    """The clip range of a value prediction around its old value."""
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    """GAE's lambda: 0 has the lowest variance, 1 the lowest bias. Rewards are not discounted."""
    max_grad_norm: PositiveFloat = 1.0
    """Each slot's gradient is clipped to this norm."""
    calibration_size: int = Field(default=256, ge=2)
    """Completions of the reference policy used to estimate each objective's mean and scale."""

    @model_validator(mode="after")
    def validate_minibatch_size(self) -> Self:
        if self.batch_size % self.minibatch_size:
            raise ValueError(
                f"ppo.minibatch_size={self.minibatch_size} does not divide "
                f"ppo.batch_size={self.batch_size}; choose a divisor, such as "
                f"{math.gcd(self.batch_size, self.minibatch_size)}."
            )
        return self

    @model_validator(mode="after")
    def validate_group_size(self) -> Self:
        if self.advantage == "rloo" and self.num_generations < 2:
            raise ValueError(
                "ppo.advantage=rloo compares a prompt's completions, but ppo.num_generations=1. "
                "Set ppo.num_generations to 2 or more, such as 4, or use ppo.advantage=gae."
            )
        return self


class FrontConfig(BaseConfig):
    route: Literal["grid", "hyper"] = "grid"
    """grid trains one adapter per slot; hyper trains one hypernetwork for all preferences."""
    slots: PositiveInt = 6
    """Points on the front, and preferences per step. For 3 or more objectives, a lattice size."""
    controller: Literal["surf", "uniform"] | None = None
    """How preferences are assigned to slots. By default surf for two objectives, else uniform."""
    scalarization: Literal["linear", "chebyshev", "utility"] = "linear"
    """How a preference reduces the objectives' expected J to a scalar."""
    smoothing: PositiveFloat = 0.05
    """The temperature of Chebyshev's smooth maximum, as a fraction of ideal - floor."""
    ideal: dict[str, float] = Field(default_factory=dict)
    """An upper bound on J, by objective. By default, set with a margin after the warm-up."""
    floor: dict[str, float] = Field(default_factory=dict)
    """A lower bound on J, by objective. By default, set with a margin after the warm-up."""
    damping: PositiveFraction = 0.3
    """The weight of a round's measurement in SURF's update of the arc-length CDF."""
    handover: bool = True
    """A slot inherits the weights at its new preference or, without SURF, a dominant slot's."""
    wait_for_ends: bool = True
    """On the grid, SURF keeps all preferences until the front's endpoints differ significantly."""
    warmup_steps: NonNegativeInt = 64
    """Steps before the first round. The grid trains one shared adapter, at equal weights."""
    warmup_from: NonEmptyStr | None = None
    """Another run's directory, whose warm-up checkpoint replaces this run's warm-up."""
    init_from: NonEmptyStr | None = None
    """A finished run, whose front, reference policy and calibration replace the warm-up."""
    rounds: PositiveInt = 12
    """The number of rounds, between which the controller updates. May be raised on resume."""
    cooldown_rounds: NonNegativeInt | None = None
    """Final rounds that each halve the adapters' learning rate. By default a third, up to 4."""
    steps_per_round: PositiveInt = 64
    """Steps between two controller updates."""
    estimate_share: PositiveFraction = 0.5
    """The final fraction of a round, over which points are estimated and weights averaged."""
    hypervolume_reference: float = -3.0
    """The hypervolume's reference point, in J, on every objective."""

    @field_validator("scalarization", mode="before")
    @classmethod
    def validate_scalarization(cls, name: object) -> object:
        if name in ("kl", "cauchy", "cosine", "hypervolume", "epo"):
            raise ValueError(
                f"{name} is not monotone, so lowering every score could raise PPO's reward. "
                "Use linear, chebyshev or utility."
            )
        return name

    def get_cooldown_rounds(self) -> int:
        default = min(MAX_DEFAULT_COOLDOWN_ROUNDS, self.rounds // 3)
        return default if self.cooldown_rounds is None else self.cooldown_rounds

    def get_lr_multiplier(self, round_number: int) -> float:
        """Return the multiplier of the adapters' learning rate in this round."""
        return 0.5 ** max(0, round_number - max(0, self.rounds - self.get_cooldown_rounds()))


class EvaluationConfig(BaseConfig):
    """Measurements in addition to the objectives. They do not affect training."""

    judges: dict[ObjectiveName, ObjectiveSpec] = Field(default_factory=dict)
    """Additional scores by name, each configured like an objective."""
    metrics: StrTuple = ()
    """Names or directories of `evaluate` metrics, computed against data.reference_column."""
    metric_arguments: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Keyword arguments by metric name, such as bertscore: {lang: en}."""


class RuntimeConfig(BaseConfig):
    """Settings that change speed and memory, and results only by rounding."""

    micro_batch_tokens: PositiveInt | None = None
    """Tokens per backward pass. By default, derived from free memory."""
    activation_checkpointing: bool | None = None
    """Recompute each layer in the backward pass. By default, if a pass would not fit otherwise."""
    threads: PositiveInt | None = None
    """CPU threads per process. By default, the cores are divided among the processes."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The dtype of the base and reward models. By default bfloat16 where a GPU has it."""
    backend: Literal["packed", "padded"] | None = None
    """How the model runs. By default packed, if that reproduces the stock forward pass."""
    compile: bool | None = None
    """Apply torch.compile to the model's layers. By default, for unquantized training on a GPU."""
    cuda_graphs: bool | None = None
    """On a GPU, replay decoding and response-scope updates as graphs. By default if unquantized."""
    fused_kernels: bool = False
    """On a GPU in bfloat16, use variable-length FlashAttention and fused layers. Experimental."""
    checkpoint_minutes: NonNegativeFloat = 10
    """The checkpoint interval, checked after each step. Every round also ends with a checkpoint."""
    collective_timeout_minutes: float = Field(default=60, gt=0, le=525_600)
    """How long a process waits for the others, such as one that is scoring, before it fails."""
    trackers: StrTuple = ()
    """accelerate's trackers to log to, such as tensorboard."""


class Config(BaseConfig):
    output_dir: Path
    """The run directory."""
    seed: NonNegativeInt = 0
    """Seeds the data order, adapter initialization and all sampling."""
    model: ModelConfig
    data: DataConfig
    objectives: dict[ObjectiveName, ObjectiveSpec]
    """Two or more objectives, by name."""
    constraints: dict[str, ConstraintConfig] = Field(default_factory=dict)
    """By objective or measure, at_least or at_most: a bound on its mean that every slot holds."""
    lora: LoRAConfig = LoRAConfig()
    ppo: PPOConfig = PPOConfig()
    front: FrontConfig = FrontConfig()
    generation: GenerationConfig = GenerationConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    # By dotted key, the values that came from the schema or a shipped recipe, not from the user.
    _defaults: dict[str, Any] = PrivateAttr(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def apply_default_hyper_rank(cls, values: Any) -> Any:
        match values:
            case {"front": {"route": "hyper"}} if isinstance(values.get("lora", {}), dict):
                return values | {"lora": {"rank": DEFAULT_HYPER_RANK} | values.get("lora", {})}
        return values

    @field_validator("constraints", mode="before")
    @classmethod
    def remove_null_constraints(cls, constraints: Any) -> Any:
        if isinstance(constraints, dict):
            return {name: value for name, value in constraints.items() if value is not None}
        return {} if constraints is None else constraints

    @model_validator(mode="after")
    def validate_constraints(self) -> Self:
        for bound in self.constraint_bounds:
            validate_bound(bound)
        return self

    @model_validator(mode="after")
    def validate_hyper_rank(self) -> Self:
        objective_count = len(self.objectives)
        if self.front.route == "hyper" and self.lora.rank < objective_count:
            raise ValueError(
                f"lora.rank={self.lora.rank} is too low: front.route=hyper needs one rank per "
                f"objective. Use at least {objective_count}."
            )
        return self

    @model_validator(mode="after")
    def validate_sections(self) -> Self:
        objective_count = len(self.objectives)
        if objective_count < 2:
            raise ValueError(
                f"objectives has {objective_count}, but a trade-off needs two or more. Add one."
            )
        if objective_count > 2 and self.front.controller == "surf":
            raise ValueError(
                f"front.controller=surf needs two objectives, not {objective_count}. "
                "Use front.controller=uniform."
            )
        try:
            lattice(objective_count, self.front.slots)
        except ValueError as error:
            raise ValueError(f"front.slots={self.front.slots}: {error}") from error
        for name in (self.front.ideal | self.front.floor).keys() - self.objectives.keys():
            suggestion = format_suggestion(name, self.objectives)
            raise ValueError(f"{name} in front.ideal or front.floor is unknown. {suggestion}")
        for name in self.evaluation.judges.keys() & self.objectives.keys():
            raise ValueError(f"evaluation.judges.{name} has an objective's name. Rename it.")
        if self.evaluation.metrics and not self.data.reference_column:
            raise ValueError("evaluation.metrics need targets. Set data.reference_column.")
        if self.lora.scope == "response" and self.model.adapter:
            raise ValueError(
                "lora.scope=response cannot start from model.adapter: an activated LoRA cannot "
                "also adapt the prompt. Use lora.scope=all, or merge that adapter into the model."
            )
        return self

    def record_defaults(self, is_set: Callable[[str], bool]) -> None:
        self._defaults = {key: value for key, value in _iterate_values(self) if not is_set(key)}

    def is_default(self, key: str, value: Any) -> bool:
        """Return whether the loader supplied `value`, which `model_copy` may have replaced."""
        return (key, value) in self._defaults.items()

    def resolve_defaults(self, revision: str | None) -> Self:
        """Return a copy in which every default that depends on other fields is explicit."""
        controller = "surf" if self.uses_surf else "uniform"
        data = {"chat_template_kwargs": self.data.resolved_chat_template_kwargs}
        sections = {
            "model": self.model.model_copy(update={"revision": revision}),
            "data": self.data.model_copy(update=data),
            "front": self.front.model_copy(update={"controller": controller}),
            "generation": GenerationConfig(**self.evaluation_sampling_params.model_dump()),
        }
        return self.model_copy(update=sections)

    def resolve_data(self, is_conversational: bool) -> Self:
        """Return a copy in which the defaults that depend on the rows' format are explicit."""
        data = self.data.resolve_format(is_conversational)
        is_summary = not (data.conversational or data.system) and self._suggests_summarization()
        task = data.task or ("summarization" if is_summary else "general")
        data = data.model_copy(update={"task": task, "template": data.prompt_template})
        return self.model_copy(update={"data": data})

    def _suggests_summarization(self) -> bool:
        """Return whether the prompt asks for a summary, or a score needs a source or a target."""
        specs = [*self.objectives.values(), *self.evaluation.judges.values()]
        return bool(
            SUMMARY_PATTERN.search(self.data.prompt_template)
            or self.data.reference_column
            or any(spec.type in ("embedding", "entailment") for spec in specs)
            or any("{source}" in str(getattr(spec, "input", "")) for spec in specs)
        )

    @property
    def constraint_bounds(self) -> list[Bound]:
        return resolve_bounds(self.constraints, self.objectives)

    @property
    def uses_surf(self) -> bool:
        return self.front.controller != "uniform" and len(self.objectives) == 2

    @property
    def uses_cuda_graphs(self) -> bool:
        is_requested = self.runtime.cuda_graphs
        return not self.model.quantization if is_requested is None else is_requested

    @property
    def training_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self.ppo.model_dump(include=set(SamplingParams.model_fields)))

    @property
    def evaluation_sampling_params(self) -> SamplingParams:
        overrides = self.generation.model_dump(exclude_unset=True)
        return self.training_sampling_params.model_copy(update=overrides)

    @property
    def total_steps(self) -> int:
        return self.front.warmup_steps + self.front.rounds * self.front.steps_per_round


def _parse_field_names(template: str) -> list[str]:
    try:
        return get_field_names(template)
    except ValueError as error:
        raise ValueError(f"{error}. Write a literal brace twice.") from error


def _iterate_values(
    section: BaseModel | dict[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    for name, value in dict(section).items():
        yield f"{prefix}{name}", value
        if isinstance(value, BaseModel | dict):
            yield from _iterate_values(value, f"{prefix}{name}.")
