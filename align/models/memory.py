"""What a model, its adapters and one token take of a device's memory, and the budgets that follow.

It reads only shapes, so the model may be on the meta device.
"""

import os
import sys
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from align.config.schema import Config
from align.errors import UserError
from align.lora.linear import LINEAR_TYPES, get_feature_counts
from align.models.lm_head import GPU_CHUNK_LOGITS
from align.models.sharding import count_gathered_bytes, is_sharded

# Fractions of free GPU memory. The KV cache is live during a backward pass; a forward pass and the
# reward models' batches are not. The remainder holds the reference policy's KV cache.
BACKWARD_FRACTION = 0.6
CACHE_FRACTION = 0.25
FORWARD_FRACTION = 0.15
BYTES_PER_TRAINED_WEIGHT = 5 * 4  # a LoRA weight, its gradient, Adam's two moments and its average
BYTES_PER_SLOT_WEIGHT = 3 * 4  # the working copies of each slot's adapter
# The snapshot that a signal saves has four of these. A large one is kept on the CPU.
BYTES_PER_SNAPSHOT_WEIGHT = 4 * 4
MAX_GPU_SNAPSHOT_BYTES = 2**30
BYTES_PER_CHUNK_LOGIT = 12
VALUES_PER_FEATURE = 1.5  # saved by a layer, for each input and output of its linear layers
MAX_PADDING_FACTOR = 1.25  # by which a pass may exceed its budget and still save its activations


class Budgets(NamedTuple):
    backward_tokens: int  # in one pass that saves its activations
    saved_tokens: int  # a pass with more tokens is checkpointed
    checkpointed_tokens: int  # in one pass, if a single sequence exceeds saved_tokens
    forward_tokens: int  # in one pass without gradients
    cache_bytes: int  # for one batch of completions that are being generated


# Larger passes gain nothing, and exceed the CPU's cache.
CPU_BUDGETS = Budgets(2048, sys.maxsize, 2048, 2048, 2**32)


class TokenBytes(NamedTuple):
    """Bounds on one token's activations, in each kind of pass."""

    forward: int
    backward: int
    checkpointed: int


def estimate_activation_bytes(model: Any, fused_mlp: bool = False) -> int:
    """Return a bound on what one layer saves of one token for the backward pass."""
    config = model.config.get_text_config()
    expert_count = int(np.max(getattr(config, "num_experts_per_tok", None) or 0))
    expert_features = sum(sum(p.shape[1:]) for p in model.parameters() if p.ndim == 3)
    feature_count = count_linear_features(model) + expert_count * expert_features
    value_count = int(VALUES_PER_FEATURE * feature_count / count_layers(model))
    # A fused layer saves the gate and up projections, and half of the narrow activations.
    return model.dtype.itemsize * value_count // (2 if fused_mlp else 1)


def estimate_token_bytes(model: Any, fused_mlp: bool = False) -> TokenBytes:
    width = model.get_output_embeddings().weight.shape[1]
    layer_bytes = estimate_activation_bytes(model)
    # Each layer's input, and one layer's activations with their gradients.
    input_bytes = count_layers(model) * width * model.dtype.itemsize
    return TokenBytes(
        forward=layer_bytes,
        backward=count_layers(model) * estimate_activation_bytes(model, fused_mlp),
        checkpointed=input_bytes + 2 * layer_bytes,
    )


def count_training_bytes(adapter_weights: int, slot_count: int, route: str, is_gpu: bool) -> int:
    """`adapter_weights` are those of one slot. The hyper route trains one adapter for all slots."""
    trained_weights = adapter_weights * (slot_count if route == "grid" else 1)
    snapshot_bytes = trained_weights * BYTES_PER_SNAPSHOT_WEIGHT
    is_offloaded = is_gpu and snapshot_bytes > MAX_GPU_SNAPSHOT_BYTES
    return (
        trained_weights * BYTES_PER_TRAINED_WEIGHT
        + slot_count * adapter_weights * BYTES_PER_SLOT_WEIGHT
        + (0 if is_offloaded else snapshot_bytes)
    )


def _count_adapter_bytes(model: Any, config: Config, trains: bool, is_gpu: bool) -> int:
    adapter_weights = config.lora.rank * count_linear_features(model)
    if not trains:
        return config.front.slots * adapter_weights * model.dtype.itemsize
    return count_training_bytes(adapter_weights, config.front.slots, config.front.route, is_gpu)


def count_layers(model: Any) -> int:
    return getattr(model.config.get_text_config(), "num_hidden_layers", 1)


def count_linear_features(model: Any) -> int:
    return sum(map(sum, get_text_layer_sizes(model).values()))


def get_text_layer_sizes(model: Any) -> dict[str, tuple[int, int]]:
    """Return each linear layer's features in and out, except the LM head's and a vision tower's."""
    decoder = model if model.config.get_text_config() is model.config else model.get_decoder()
    head = model.get_output_embeddings()
    return {
        name: get_feature_counts(module)
        for name, module in decoder.named_modules()
        if isinstance(module, LINEAR_TYPES) and module is not head
    }


def compute_cpu_budgets(free_bytes: int, model: Any, config: Config) -> Budgets:
    """Only `saved_tokens` follows free memory. It changes rounding only on the padded back end."""
    available_bytes = free_bytes - _count_adapter_bytes(model, config, trains=True, is_gpu=False)
    saved_tokens = int(BACKWARD_FRACTION * available_bytes) // estimate_token_bytes(model).backward
    return CPU_BUDGETS._replace(saved_tokens=max(0, saved_tokens))


def compute_gpu_budgets(
    free_bytes: int, model: Any, config: Config, trains: bool = True, fused_mlp: bool = False
) -> Budgets:
    """Divide the memory that the weights, the LM head and, if `trains`, the optimizer leave."""
    # A shard is on the device already, so `free_bytes` excludes it.
    model_bytes = count_gathered_bytes(model) if is_sharded(model) else model.get_memory_footprint()
    available_bytes = (
        free_bytes
        - model_bytes
        - _count_adapter_bytes(model, config, trains, is_gpu=True)
        - GPU_CHUNK_LOGITS * BYTES_PER_CHUNK_LOGIT
    )
    if available_bytes <= 0:
        raise UserError(
            f"the model and front.slots={config.front.slots} adapters of lora.rank="
            f"{config.lora.rank} need {-available_bytes / 2**30:.1f} GiB more than the GPU has "
            "free. Free GPU memory, or run `align check` for the settings that would fit."
        )
    token_bytes = estimate_token_bytes(model, fused_mlp)
    backward_bytes = BACKWARD_FRACTION * available_bytes
    # A graph keeps its activations' memory while a new shape warms up.
    copy_count = 2 if config.lora.scope == "response" and config.uses_cuda_graphs else 1
    return Budgets(
        backward_tokens=max(1, int(backward_bytes / copy_count / token_bytes.backward)),
        saved_tokens=int(MAX_PADDING_FACTOR * backward_bytes / token_bytes.backward),
        checkpointed_tokens=max(1, int(backward_bytes / token_bytes.checkpointed)),
        forward_tokens=max(1, int(FORWARD_FRACTION * available_bytes / token_bytes.forward)),
        cache_bytes=max(1, int(CACHE_FRACTION * available_bytes)),
    )


def get_free_bytes(device: torch.device) -> int:
    """Return the memory that this process can still allocate on `device`."""
    if device.type != "cuda":
        return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    index = torch.cuda.current_device() if device.index is None else device.index
    free_bytes, total_bytes = torch.cuda.mem_get_info(index)
    limit = int(torch.cuda.get_per_process_memory_fraction(index) * total_bytes)
    usable_bytes = min(free_bytes + torch.cuda.memory_reserved(index), limit)
    return usable_bytes - torch.cuda.memory_allocated(index)
