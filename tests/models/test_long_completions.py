"""Completions beyond one noise block: their rows, masks, micro-batches and memory."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from align.config.schema import SamplingParams
from align.engine.generator import BatchGenerator
from align.models.logprobs import make_micro_batches
from tests.fake_cuda_graph import FakeCUDAGraph
from tests.utils import (
    generate_completions,
    get_completion_mask,
    make_policy,
    make_random_adapters,
    make_random_prompts,
    recompute_logprobs,
)

SCOPES = ["all", "response"]


@pytest.fixture
def short_blocks(monkeypatch):
    """Make 8 tokens a block, and any more a long completion."""
    for module in ("engine.sampler", "engine.generator"):
        monkeypatch.setattr(f"align.{module}.NOISE_BLOCK_TOKENS", 8)
    for module in ("models.packed", "models.logprobs"):
        monkeypatch.setattr(f"align.{module}.MAX_SHORT_COMPLETION", 8)


def record_cache_shapes(policy):
    """Return a list that receives the rows and columns of the KV cache in each pass."""
    shapes = []
    policy.attention_calls[0].module.register_forward_pre_hook(
        lambda module, _: shapes.append(module.kv_cache.shape[1::2])
    )
    return shapes


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("max_row_length", [1, 1024, 2**14])
def test_finished_rows_leave_the_cache_and_change_no_token(
    tiny_model, short_blocks, monkeypatch, scope, max_row_length
):
    monkeypatch.setattr("align.models.packed.MAX_SHARED_ROW_LENGTH", max_row_length)
    prompts = make_random_prompts(4, 12, 9, 13, 5)
    settings = {"seeds": range(10), "max_new_tokens": 36, "stop": ["th", "e "]}
    padded = make_policy(tiny_model, scope, backend="padded")
    adapters = make_random_adapters(padded, slots=3)
    expected = generate_completions(padded, adapters, prompts, **settings)
    mask = get_completion_mask(expected)

    for device_config in [{}, {"static_shapes": True, "graph_capturer": FakeCUDAGraph}]:
        policy = make_policy(tiny_model, scope, **device_config)
        shapes = record_cache_shapes(policy)
        output = generate_completions(policy, adapters, prompts, **settings)

        assert output.lengths_SB.equal(expected.lengths_SB)
        assert output.tokens_SBT[mask].equal(expected.tokens_SBT[mask])
        torch.testing.assert_close(
            output.logprobs_SBT[mask], expected.logprobs_SBT[mask], atol=1e-4, rtol=0
        )
        if max_row_length == 1:
            last_count = int((output.lengths_SB > 32).sum())
            assert 0 < shapes[-1][0] <= policy.device_config.get_padded_length(last_count) < 30


def test_noise_blocks_continue_one_stream(tiny_model, monkeypatch):
    policy = make_policy(tiny_model)
    prompts = make_random_prompts(6, 9)
    expected = generate_completions(policy, {}, prompts, max_new_tokens=30)
    for module in ("sampler", "generator"):
        monkeypatch.setattr(f"align.engine.{module}.NOISE_BLOCK_TOKENS", 8)

    output = generate_completions(policy, {}, prompts, max_new_tokens=30)
    assert output.tokens_SBT.equal(expected.tokens_SBT)


@pytest.mark.parametrize("scope", SCOPES)
def test_a_completion_attends_over_columns_that_do_not_grow_with_the_slots(tiny_model, scope):
    policy = make_policy(tiny_model, scope)
    shapes = record_cache_shapes(policy)
    for slot_count in (2, 16):
        adapters = make_random_adapters(policy, slot_count)
        stop = list("aeiou ")
        generate_completions(
            policy, adapters, make_random_prompts(9), max_new_tokens=512, stop=stop
        )

        assert shapes[-1][1] < 9 + 20


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("static_shapes", [False, True])
@pytest.mark.parametrize("budget", [60, 10_000])
def test_long_completions_have_the_padded_back_ends_gradients(
    tiny_model, short_blocks, scope, static_shapes, budget
):
    padded = make_policy(tiny_model, scope, backend="padded")
    adapters = make_random_adapters(padded, slots=2)
    prompts = make_random_prompts(4, 12, 9)
    output = generate_completions(
        padded, adapters, prompts, range(6), max_new_tokens=30, stop=["th"]
    )
    mask = get_completion_mask(output)
    factors = [factor.requires_grad_() for factor in tree_leaves(adapters)]

    def compute_results(policy, budget):
        logprobs = recompute_logprobs(policy, adapters, prompts, output, budget=budget)[mask]
        return logprobs, torch.autograd.grad(logprobs.mean(), factors)

    actual = compute_results(make_policy(tiny_model, scope, static_shapes=static_shapes), budget)
    torch.testing.assert_close(actual, compute_results(padded, 10_000), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(actual[0], output.logprobs_SBT[mask], atol=1e-4, rtol=0)


@pytest.mark.parametrize("scope", SCOPES)
def test_uneven_long_completions_need_no_mask_and_little_padding(tiny_model, scope):
    policy = make_policy(tiny_model, scope)
    prompts = make_random_prompts(*[20] * 32)
    context = policy.prefill({}, prompts) if policy.invocation else prompts
    rng = np.random.default_rng(0)
    lengths, tokens = rng.integers(130, 1025, (4, 32)), rng.integers(20, 400, (4, 32, 1024))
    inputs = [b.model_input for *_, b in make_micro_batches(policy, context, tokens, lengths)]

    assert all(item.metadata.biases is None for item in inputs)
    assert sum(item.tokens_NT.numel() for item in inputs) < (lengths + 20).sum()
    assert sum(item.metadata.gather_index_NQ.numel() for item in inputs) < 1.2 * lengths.sum()


def test_a_part_of_shorter_prompts_stays_within_the_cache_budget(tiny_model):
    """Three slots' 300 columns share a row with a prompt of 100 tokens, but not with one of 99."""
    policy = make_policy(tiny_model, "response")
    prompts = make_random_prompts(100, *[99] * 7)
    reference = policy.prefill({}, prompts)
    budget = 2300 * reference.count_token_bytes()
    policy.device_config = replace(policy.device_config, cache_bytes=budget)
    shapes = record_cache_shapes(policy)
    generator = BatchGenerator(policy, SamplingParams(max_new_tokens=100, stop=list("aeiou ")))
    generator.generate(make_random_adapters(policy, 3), prompts, reference, np.arange(8))

    assert max(rows * columns for rows, columns in shapes) <= 2300


def test_largest_allocation_of_a_rollout_is_its_kv_cache(tiny_model):
    policy = make_policy(tiny_model)
    policy.device_config = replace(policy.device_config, cache_bytes=2**30)
    generator = BatchGenerator(policy, SamplingParams(max_new_tokens=4096, stop=list("aeiou ")))
    prompts = make_random_prompts(9, 9)
    arguments = make_random_adapters(policy, 4), prompts, policy.prefill({}, prompts), np.arange(2)
    with torch.profiler.profile(profile_memory=True) as profile:
        generator.generate(*arguments, hidden_states="discard")

    layer_bytes = 2 * (8 + 1) * 2 * (9 + 4096) * 4 * 4  # 8 sequences; 2 key heads of width 4
    assert max(event.self_cpu_memory_usage for event in profile.events()) == layer_bytes
