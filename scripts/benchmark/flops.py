"""The matrix FLOPs that a step needs, and the rate at which the device multiplies matrices."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from scripts.benchmark.worker import exclusive
from scripts.benchmark.workload import LORA_RANK, Workload


def count_reward_weights(directory: Path) -> int:
    """Return the linear layers' weight count in GPT-2 and in BART's encoder and decoder."""
    gpt2 = json.loads((directory / "quality/config.json").read_text())
    bart = json.loads((directory / "faithfulness/config.json").read_text())
    bart_squares = 12 * bart["encoder_layers"] + 16 * bart["decoder_layers"]
    return 12 * gpt2["n_layer"] * gpt2["n_embd"] ** 2 + bart_squares * bart["d_model"] ** 2


def count_step_flops(
    workload: Workload, directory: Path, scope: str, prompt_length: float
) -> float:
    policy = json.loads((directory / "policy/config.json").read_text())
    return count_flops(workload, policy, count_reward_weights(directory), scope, prompt_length)


def count_flops(
    workload: Workload,
    policy: dict[str, Any],
    reward_weights: int,
    scope: str,
    prompt_length: float,
) -> float:
    """Count the linear layers of one step of all slots, without attention or padding."""
    width = policy["hidden_size"]
    kv_width = width // policy["num_attention_heads"] * policy["num_key_value_heads"]
    output_widths = [width] * 2 + [kv_width] * 2 + [policy["intermediate_size"]] * 3
    base_weights = policy["num_hidden_layers"] * width * sum(output_widths)
    lora_weights = policy["num_hidden_layers"] * LORA_RANK * sum(width + w for w in output_widths)
    head_weights = width * policy["vocab_size"]

    prompt_tokens = workload.batch_size / workload.num_generations * prompt_length
    completion_tokens = workload.slots * workload.batch_size * workload.answer_tokens
    all_tokens = workload.slots * prompt_tokens + completion_tokens
    adapted_tokens = all_tokens if scope == "all" else completion_tokens

    frozen = adapted_tokens * base_weights + completion_tokens * head_weights
    lora = adapted_tokens * lora_weights
    reference = prompt_tokens * base_weights + completion_tokens * (base_weights + head_weights)
    rewards = all_tokens * reward_weights
    # The backward pass takes one product for a frozen weight, and two for a trained weight.
    update = workload.epochs * (2 * frozen + 3 * lora)
    return 2 * (frozen + lora + reference + rewards + update)


def measure_matmul() -> Iterator[dict[str, Any]]:
    """Time square products of random data: zeros draw less power, and so run faster."""
    is_gpu = torch.cuda.is_available()
    size, dtype, device = (8192, torch.bfloat16, "cuda") if is_gpu else (512, torch.float32, "cpu")
    left, right = torch.randn(2, size, size, dtype=dtype, device=device)

    def time_products(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            product = left @ right
        product[0, 0].item()  # synchronizes
        return (time.perf_counter() - start) / count

    time_products(1)
    with exclusive():
        time_products(3)
        seconds = time_products(10)
    yield {"tflops_per_second": 2 * size**3 / seconds / 1e12}
