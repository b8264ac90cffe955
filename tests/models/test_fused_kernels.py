"""The fused GPU kernels on a CPU, with Triton's interpreter and a reference FlashAttention."""

import json
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from align.engine.generator import GenerationOutput
from tests import reference_attention  # noqa: F401
from tests.utils import (
    get_completion_mask,
    make_policy,
    make_random_adapters,
    make_random_prompts,
    recompute_logprobs,
    run_module,
)


@pytest.mark.skipif(not find_spec("triton"), reason="needs triton")
@pytest.mark.parametrize("scope", ["all", "response"])
def test_interpreted_kernels_match_the_plain_path(tmp_path, scope):
    process = run_module(tmp_path, "tests.compare_kernels", "cpu", scope, TRITON_INTERPRET="1")
    assert process.returncode == 0, process.stderr
    errors = json.loads(process.stdout)["fused"]

    assert errors.keys() == {"sampling", "logprobs", "gradient"}
    assert all(error < 1e-5 for error in errors.values()), errors


def compute_logprobs_and_gradient(policy, adapters, prompts, output, budget):
    logprobs_SBT = recompute_logprobs(policy, adapters, prompts, output, 0.7, budget)
    logprobs = logprobs_SBT[get_completion_mask(output)]
    loss = logprobs @ torch.linspace(-1, 1, len(logprobs))
    gradients = torch.autograd.grad(loss, tree_leaves(adapters))
    return logprobs, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("scope", ["all", "response"])
@pytest.mark.parametrize("static_shapes", [False, True])
def test_varlen_attention_matches_padded_attention(tiny_model, scope, static_shapes):
    fused = make_policy(tiny_model, scope, fused_kernels=True, static_shapes=static_shapes)
    plain = make_policy(tiny_model, scope)
    for seed in range(12):
        rng = np.random.default_rng(seed)
        slot_count, prompt_count, max_length = map(int, rng.integers(1, [5, 6, 9]))
        # A prompt of 3 tokens is only the invocation, so response scope caches no prefix for it.
        prompt_lengths = rng.choice([3, 4, 6, 9, 17, 40, 70], prompt_count)
        prompts = make_random_prompts(*prompt_lengths, seed=seed)
        tokens_SBT = torch.tensor(rng.integers(20, 400, (slot_count, prompt_count, max_length)))
        lengths_SB = torch.tensor(rng.integers(1, max_length + 1, (slot_count, prompt_count)))
        output = GenerationOutput(tokens_SBT, None, None, lengths_SB, None)
        budget = int(2 ** rng.uniform(2, 10))
        adapters = make_random_adapters(plain, slot_count, seed=seed)
        for factor in tree_leaves(adapters):
            factor.requires_grad_()

        inputs = adapters, prompts, output
        logprobs, gradient = compute_logprobs_and_gradient(fused, *inputs, budget)
        expected_logprobs, expected_gradient = compute_logprobs_and_gradient(plain, *inputs, 10_000)

        assert (logprobs - expected_logprobs).abs().max() < 1e-4, f"{seed=}"
        assert (gradient - expected_gradient).norm() < 1e-4 * expected_gradient.norm(), f"{seed=}"
