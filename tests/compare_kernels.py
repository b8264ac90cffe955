"""Prints, as JSON, the errors of the fused and the unfused path against float32 on the CPU.

Usage: python -m tests.compare_kernels DEVICE SCOPE. It needs a process of its own, because on a CPU
TRITON_INTERPRET=1 must be set before Triton is imported.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from align.lora.weights import cast_adapters, slice_adapters
from align.models.logprobs import compute_completion_logprobs, make_micro_batches
from scripts.random_models import save_policy
from tests import reference_attention  # noqa: F401
from tests.utils import generate_completions, make_policy, make_random_adapters, make_random_prompts


def compute_gradients(policy, adapters, prompts, completion_ids, lengths):
    """Return the completion tokens' log-probabilities, and the gradient of a weighted sum."""
    adapters = cast_adapters(adapters, policy.head_VW)
    adapters = tree_map(lambda factor: factor.clone().requires_grad_(), adapters)
    context = policy.prefill({}, prompts) if policy.invocation else prompts
    ((slots, _, batch),) = make_micro_batches(policy, context, completion_ids, lengths, 10_000)
    logprobs = compute_completion_logprobs(policy, slice_adapters(adapters, slots), batch, 0.7)
    logprobs = logprobs.cpu()[np.arange(completion_ids.shape[2]) < lengths[..., None]]
    loss = logprobs @ torch.linspace(-1, 1, len(logprobs))
    gradients = torch.autograd.grad(loss, tree_leaves(adapters))
    return logprobs.detach(), torch.cat([gradient.flatten() for gradient in gradients]).cpu()


def measure_errors(model, scope, **settings):
    exact = make_policy(model, scope)
    policy = make_policy(model, scope, **settings)
    adapters = tree_map(lambda factor: factor / 2, make_random_adapters(exact, 3, rank=5))
    prompts = make_random_prompts(9, 150, 31, 4 if scope == "all" else 3)  # 3 has no prefix
    on_device = cast_adapters(adapters, policy.head_VW)
    output = generate_completions(policy, on_device, prompts, max_new_tokens=6, temperature=0.7)
    completion_ids = output.tokens_SBT.cpu().numpy()
    lengths = np.minimum(output.lengths_SB.cpu().numpy(), [[6, 6, 6, 6], [1, 2, 6, 3], [1] * 4])
    inputs = adapters, prompts, completion_ids, lengths
    logprobs, gradient = compute_gradients(policy, *inputs)
    expected_logprobs, expected_gradient = compute_gradients(exact, *inputs)
    sampled_logprobs = output.logprobs_SBT.cpu()[np.arange(6) < lengths[..., None]]
    pairs = {
        "sampling": (sampled_logprobs, expected_logprobs),
        "logprobs": (logprobs, expected_logprobs),
        "gradient": (gradient, expected_gradient),
    }
    return {key: ((a - b).norm() / b.norm()).item() for key, (a, b) in pairs.items()}


def main(device, scope):
    is_gpu = device == "cuda"
    plain = {
        "device": torch.device(device),
        "dtype": torch.bfloat16 if is_gpu else torch.float32,
        "static_shapes": True,
    }
    fused = plain | {
        "fused_kernels": True,
        "fused_mlp": True,
        "compiler": "inductor" if is_gpu else "aot_eager",
    }
    with tempfile.TemporaryDirectory() as directory:
        sizes = {"hidden_size": 48, "intermediate_size": 272, "initializer_range": 0.1}
        model = save_policy(Path(directory), "tiny", **sizes)
        errors = {
            "fused": measure_errors(model, scope, **fused),
            "plain": measure_errors(model, scope, **plain),
        }
    print(json.dumps(errors))


if __name__ == "__main__":
    main(*sys.argv[1:])
