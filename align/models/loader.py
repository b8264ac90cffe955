"""Loading the frozen base model."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file, extract_commit_hash

from align.config.schema import Config, ModelConfig
from align.errors import UserError
from align.lora.linear import get_weight
from align.lora.quantized_linear import QuantizedLinear
from align.lora.weights import Adapters
from align.models.initial_adapter import load_initial_adapter
from align.models.quantization import (
    make_quantization_options,
    release_quantized_matrices,
    replace_bitsandbytes_layers,
    validate_saved_quantization,
)
from align.utils.loading import load_tokenizer

UNLIMITED_CONTEXT = 2**20  # for a model without position embeddings


class BaseModelBundle(NamedTuple):
    model: Any  # a stock causal language model, with the initial adapter merged in
    tokenizer: PreTrainedTokenizerBase
    initial_adapter: Adapters  # every export must include it
    revision: str | None
    saved_factors: Adapters  # of model.adapter's file, which identify it on resume


def load_base_model(
    config: ModelConfig, dtype: torch.dtype, initial_adapter: Adapters | None = None
) -> BaseModelBundle:
    """Load the model with `initial_adapter` merged in or, if it is None, with `config.adapter`."""
    # An adapter is merged, and codes are computed, in float32: the weights are then rounded once.
    loads_float32 = bool(config.adapter or initial_adapter or config.quantization)
    model_config, tokenizer = _load_config_and_tokenizer(config)
    with _wrap_loading_errors(config):
        quantization_options = make_quantization_options(config, model_config)
        revision = extract_commit_hash(
            cached_file(config.name, "config.json", revision=config.revision), None
        )
        with release_quantized_matrices() if config.quantization else nullcontext():
            loaded: Any = get_auto_class(model_config).from_pretrained(
                config.name,
                revision=config.revision,
                dtype=torch.float32 if loads_float32 else dtype,
                output_loading_info=True,
                **quantization_options,
            )
    model, loading_info = loaded
    if missing := sorted(loading_info["missing_keys"]):
        raise UserError(
            f"model.name={config.name} has no weights for {missing[0]}. "
            "Name a complete causal language model."
        )
    if config.quantization:
        replace_bitsandbytes_layers(model)
    saved_factors: Adapters = {}
    if initial_adapter is None and config.adapter:
        initial_adapter, saved_factors = load_initial_adapter(model, config.adapter)
    initial_adapter = initial_adapter or {}
    for name, ((lora_a_RI,), (lora_b_OR,)) in initial_adapter.items():
        linear = model.get_submodule(name)
        if isinstance(linear, QuantizedLinear):
            linear.set_frozen_update(lora_a_RI, lora_b_OR)
        else:
            get_weight(linear).data.add_(lora_b_OR @ lora_a_RI)
    if loads_float32:
        for parameter in model.parameters():  # not the buffers: rotary frequencies stay in float32
            parameter.data = parameter.data.to(dtype)
    model.eval().requires_grad_(False)
    revision = revision or config.revision
    return BaseModelBundle(model, tokenizer, initial_adapter, revision, saved_factors)


def load_meta_model(config: ModelConfig) -> BaseModelBundle:
    """Return the unquantized model on the meta device, without downloading its weights."""
    model_config, tokenizer = _load_config_and_tokenizer(config)
    validate_saved_quantization(config, model_config)
    with _wrap_loading_errors(config), torch.device("meta"):
        model = get_auto_class(model_config).from_config(model_config)
    return BaseModelBundle(model, tokenizer, {}, config.revision, {})


def _load_config_and_tokenizer(config: ModelConfig) -> tuple[Any, PreTrainedTokenizerBase]:
    if Path(config.name).is_absolute() and not Path(config.name).is_dir():
        raise UserError(
            f"model.name={config.name} is not a directory. Give a directory or a Hub id."
        )
    with _wrap_loading_errors(config):
        model_config = AutoConfig.from_pretrained(
            config.name, revision=config.revision, trust_remote_code=False
        )
        tokenizer = load_tokenizer(config.name, config.revision)
        is_multimodal = type(model_config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if is_multimodal and not tokenizer.chat_template:
            tokenizer.chat_template = _load_processor_template(config)
    return model_config, tokenizer


@contextmanager
def _wrap_loading_errors(config: ModelConfig) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(f"cannot load model.name={config.name}: {error}") from error


def _load_processor_template(config: ModelConfig) -> str | None:
    """Some multimodal checkpoints have their chat template only in their processor's file."""
    path = cached_file(
        config.name,
        "chat_template.json",
        revision=config.revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return json.loads(Path(path).read_bytes()).get("chat_template") if path else None


def get_max_prompt_length(base: BaseModelBundle, config: Config) -> int:
    """Return the model's context length less the longest completion."""
    max_new_tokens = max(
        config.ppo.max_new_tokens, config.evaluation_sampling_params.max_new_tokens
    )
    context_length = get_context_length(base.model.config)
    if max_new_tokens >= context_length:
        raise UserError(
            f"max_new_tokens={max_new_tokens} leaves no prompt tokens in the context of "
            f"{context_length} tokens. Lower it."
        )
    return context_length - max_new_tokens


def get_context_length(config: Any) -> int:
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # beyond this, its frequencies depend on the batch
        return (
            rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
        )
    lengths = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((length for length in lengths if length and length > 0), UNLIMITED_CONTEXT)


def get_auto_class(config: Any) -> Any:
    """Return the checkpoint's own class, whose layer names TRL and the servers expect."""
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM
