"""The least memory with which a run trains, from the models' configs and no weights.

With more, the token budgets grow and the run is faster.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Self

import torch
from transformers import AutoConfig, AutoModel

from align.config.schema import Config
from align.lora.linear import LINEAR_TYPES
from align.models.lm_head import CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS
from align.models.memory import (
    BYTES_PER_CHUNK_LOGIT,
    count_layers,
    count_linear_features,
    count_training_bytes,
    estimate_token_bytes,
    get_text_layer_sizes,
)
from align.models.sharding import GATHERED_LAYER_COUNT
from reward_models.specs import ModelSpec

QUANTIZED_WEIGHT_BYTES = {"nf4": 0.5 + 4 / 64, "int8": 1.0}  # nf4 has a scale for 64 weights
RUNTIME_BYTES = 2**30  # the CUDA context and fragmentation, or the Python process
SHARD_COUNTS = 2, 4, 8
MIN_SUGGESTED_RANK = 4
MIN_SUGGESTED_BATCH_SIZE = 8
KV_PROJECTIONS = ".k_proj", ".v_proj"
FUSED_QKV_PROJECTIONS = ".qkv_proj", ".query_key_value", ".c_attn", ".Wqkv"


class ModelSizes(NamedTuple):
    """Counts of values, which do not depend on the dtype."""

    linear_weights: int  # which can be quantized
    layer_weights: int  # which can be sharded
    total_weights: int
    layer_count: int
    linear_features: int
    cached_per_token: int
    checkpointed_per_token: int
    reward_weights: int

    @classmethod
    def from_model(cls, model: Any, reward_weights: int) -> Self:
        head = model.get_output_embeddings()
        embeddings = {head.weight, model.get_input_embeddings().weight}
        linears = [m for m in model.modules() if isinstance(m, LINEAR_TYPES) and m is not head]
        total_weights = model.num_parameters()
        return cls(
            linear_weights=sum(linear.weight.numel() for linear in linears),
            layer_weights=total_weights - sum(weight.numel() for weight in embeddings),
            total_weights=total_weights,
            layer_count=count_layers(model),
            linear_features=count_linear_features(model),
            cached_per_token=_count_cached_values(model),
            checkpointed_per_token=estimate_token_bytes(model).checkpointed // model.dtype.itemsize,
            reward_weights=reward_weights,
        )


def _count_cached_values(model: Any) -> int:
    """Return the size of one token's keys and values, over all layers."""
    sizes = get_text_layer_sizes(model).items()
    separate = sum(outputs for name, (_, outputs) in sizes if name.endswith(KV_PROJECTIONS))
    # This assumes that the queries are as wide as the input.
    fused = sum(o - i for name, (i, o) in sizes if name.endswith(FUSED_QKV_PROJECTIONS))
    if count := separate or max(0, fused):
        return count
    # With other names, assume a key head for each query head. A recurrent model has neither.
    config = model.config.get_text_config()
    has_attention = "num_attention_heads" in config.to_dict() | config.attribute_map
    return has_attention * 2 * count_layers(model) * model.get_output_embeddings().weight.shape[1]


class MemorySettings(NamedTuple):
    """What a run's memory depends on, other than the models."""

    is_gpu: bool
    dtype: torch.dtype
    quantization: str | None
    slots: int
    rank: int
    batch_size: int
    group_size: int
    prompt_tokens: int  # of the longest prompt
    max_new_tokens: int
    process_count: int = 1
    is_sharded: bool = False
    route: str = "grid"
    is_checkpoint_quantized: bool = False  # so `quantization` cannot change

    @classmethod
    def from_config(
        cls, config: Config, is_gpu: bool, dtype: torch.dtype, prompt_tokens: int
    ) -> Self:
        return cls(
            is_gpu,
            dtype,
            config.model.quantization,
            config.front.slots,
            config.lora.rank,
            config.ppo.batch_size,
            config.ppo.num_generations,
            prompt_tokens,
            config.ppo.max_new_tokens,
            route=config.front.route,
        )


def count_reward_weights(config: Config) -> int:
    """Omit a model whose config cannot be read here. Loading it reports the cause."""
    count = 0
    for spec in config.objectives.values():
        if isinstance(spec, ModelSpec):
            with suppress(OSError, ValueError), torch.device("meta"):
                architecture = AutoConfig.from_pretrained(
                    spec.model, revision=spec.revision, trust_remote_code=False
                )
                model = AutoModel.from_config(architecture, trust_remote_code=False)
                count += model.num_parameters()
    return count


def estimate_memory(sizes: ModelSizes, settings: MemorySettings) -> dict[str, float]:
    """Return one process's bytes, by component."""
    itemsize = settings.dtype.itemsize
    model_bytes: float = sizes.total_weights * itemsize
    if settings.quantization:
        saved_bytes = itemsize - QUANTIZED_WEIGHT_BYTES[settings.quantization]
        model_bytes -= sizes.linear_weights * saved_bytes
    if settings.is_sharded:
        fraction = 1 / settings.process_count + GATHERED_LAYER_COUNT / sizes.layer_count
        model_bytes -= sizes.layer_weights * itemsize * (1 - fraction)
    sequence_tokens = settings.prompt_tokens + settings.max_new_tokens
    prompt_count = -(-settings.batch_size // settings.process_count)
    token_cache_bytes = sizes.cached_per_token * itemsize
    # Decoding and the update alternate. The least of each is one group, and one sequence.
    token_bytes = max(
        settings.group_size * token_cache_bytes, sizes.checkpointed_per_token * itemsize
    )
    adapter_bytes = count_training_bytes(
        settings.rank * sizes.linear_features, settings.slots, settings.route, settings.is_gpu
    )
    chunk_logits = GPU_CHUNK_LOGITS if settings.is_gpu else CPU_CHUNK_LOGITS
    return {
        "base model": model_bytes,
        "reward models": sizes.reward_weights * itemsize,
        "adapters and optimizer": adapter_bytes,
        "prompts' KV cache": prompt_count * settings.prompt_tokens * token_cache_bytes,
        "one sequence's pass": sequence_tokens * token_bytes + chunk_logits * BYTES_PER_CHUNK_LOGIT,
        "runtime": RUNTIME_BYTES,
    }


def find_fitting_changes(sizes: ModelSizes, settings: MemorySettings, limit: float) -> list[str]:
    """Return each single change with which the run fits `limit` bytes, or else one combination."""

    def count_bytes(*changes: dict[str, Any]) -> float:
        merged = {name: value for change in changes for name, value in change.items()}
        return sum(estimate_memory(sizes, settings._replace(**merged)).values())

    series = list(_iterate_change_series(settings))
    fitting = [[flag for flag, change in s.items() if count_bytes(change) <= limit] for s in series]
    if singles := [flags[0] for flags in fitting if flags]:
        return singles
    # Take the step that saves the most, until the run fits. Sharding excludes quantization.
    steps = [list(s.items()) for s in series if not any("is_sharded" in c for c in s.values())]
    chosen: dict[int, tuple[str, dict[str, Any]]] = {}
    while count_bytes(*(changes := [change for _, change in chosen.values()])) > limit:
        if not (indices := [index for index, remaining in enumerate(steps) if remaining]):
            return []
        best = min(indices, key=lambda index: count_bytes(*changes, steps[index][0][1]))
        chosen[best] = steps[best].pop(0)
    return [" ".join(flag for flag, _ in chosen.values())]


def _iterate_change_series(settings: MemorySettings) -> Iterator[dict[str, dict[str, Any]]]:
    """Yield the changes of one setting by their flags, from the smallest change on."""
    if not (settings.is_sharded or settings.is_checkpoint_quantized):
        names = {None: ["int8", "nf4"], "int8": ["nf4"]}.get(settings.quantization, [])
        yield {f"--model.quantization {name}": {"quantization": name} for name in names}
    if settings.dtype == torch.float32:
        yield {"--runtime.dtype bfloat16": {"dtype": torch.bfloat16}}
    ranks = _list_halves(settings.rank, MIN_SUGGESTED_RANK)
    yield {f"--lora.rank {rank}": {"rank": rank} for rank in ranks}
    minibatch_size = max(MIN_SUGGESTED_BATCH_SIZE, settings.process_count)
    yield {
        f"--ppo.batch_size {size} --ppo.minibatch_size {minibatch_size}": {"batch_size": size}
        for size in _list_halves(settings.batch_size, minibatch_size)
        if size % minibatch_size == 0
    }
    if settings.is_gpu and not settings.quantization:
        yield {
            f"accelerate launch --use_fsdp --fsdp_version 2 --num_processes {count}": {
                "process_count": count,
                "is_sharded": True,
            }
            for count in SHARD_COUNTS
            if count >= settings.process_count
        }


def _list_halves(value: int, minimum: int) -> list[int]:
    return [value >> shift for shift in range(1, value.bit_length()) if value >> shift >= minimum]
