import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from align.config.schema import ModelConfig
from align.models.device import DeviceConfig
from align.models.loader import load_base_model
from align.models.logprobs import compute_completion_logprobs, make_micro_batches
from align.models.memory import CPU_BUDGETS, estimate_token_bytes
from align.recipe import load_config
from scripts.random_models import save_policy
from scripts.tiny_architectures import save_tiny_architecture
from tests.utils import (
    CPU,
    generate_completions,
    get_completion_mask,
    make_policy,
    make_random_adapters,
    make_random_prompts,
    recompute_logprobs,
)


@pytest.mark.parametrize("scope", ["all", "response"])
@pytest.mark.parametrize("group_size", [1, 2])
@pytest.mark.parametrize("backend", ["packed", "padded"])
def test_checkpointing_gives_the_same_gradients(tiny_model, scope, group_size, backend):
    assert_same_gradients(tiny_model, scope, group_size, backend)


@pytest.mark.parametrize("model_type", ["gemma4_text", "gpt_oss", "qwen3_5", "lfm2"])
def test_checkpointing_supports_shared_keys_experts_and_recurrent_states(tmp_path, model_type):
    model = save_tiny_architecture(tmp_path, model_type)
    assert_same_gradients(model, "all", group_size=2)
    assert_same_gradients(model, "response", group_size=1)


@pytest.mark.parametrize(("quantization", "scope"), [("nf4", "all"), ("int8", "response")])
def test_checkpointing_supports_a_quantized_base(tiny_model, quantization, scope):
    assert_same_gradients(tiny_model, scope, group_size=2, quantization=quantization)


def assert_same_gradients(model, scope, group_size, backend=None, quantization=None):
    plain, checkpointed = (
        make_policy(model, scope, quantization, backend=backend, saved_tokens=limit)
        for limit in (10**6, 0)
    )
    adapters = make_random_adapters(plain, slots=2)
    prompts = make_random_prompts(9, 30, 14)
    seeds = range(3 * group_size)
    output = generate_completions(plain, adapters, prompts, seeds, max_new_tokens=6, stop=["e"])
    factors = [factor.requires_grad_() for factor in tree_leaves(adapters)]

    def compute_gradients(policy):
        logprobs = recompute_logprobs(policy, adapters, prompts, output)
        calls = []
        next(iter(policy.model.linears.values())).register_forward_pre_hook(
            lambda *_: calls.append(None)
        )
        loss = logprobs[get_completion_mask(output)].mean()
        return torch.autograd.grad(loss, factors, materialize_grads=True), calls

    actual, recomputations = compute_gradients(checkpointed)
    expected, plain_recomputations = compute_gradients(plain)
    assert recomputations
    assert not plain_recomputations
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("scope", ["all", "response"])
def test_prompts_that_the_padded_back_end_recomputes_count_against_the_budget(tiny_model, scope):
    policy = make_policy(tiny_model, scope, backend="padded", saved_tokens=0)
    adapters, prompts = make_random_adapters(policy, slots=2), make_random_prompts(40, 40, 40)
    output = generate_completions(policy, adapters, prompts, range(12), max_new_tokens=4)
    token_counts = []
    policy.model.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: token_counts.append(inputs[0].numel() * torch.is_grad_enabled())
    )
    recompute_logprobs(policy, adapters, prompts, output, budget=100)

    assert max(token_counts) == 2 * (40 + 3)


def measure_peak_bytes(policy, token_count):
    """Return the most memory that one sequence's forward and backward pass holds."""
    adapters = make_random_adapters(policy, slots=1)
    for factor in tree_leaves(adapters):
        factor.requires_grad_()
    completion = np.full((1, 1, 8), 30), np.full((1, 1), 8)
    ((*_, batch),) = make_micro_batches(policy, make_random_prompts(token_count - 7), *completion)
    with torch.profiler.profile(profile_memory=True) as profile:
        compute_completion_logprobs(policy, adapters, batch, 1.0).sum().backward()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max()


def test_checkpointing_saves_three_quarters_at_24_layers_and_2048_tokens(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    model = save_policy(tmp_path, "tiny", num_hidden_layers=24, **sizes)
    plain, checkpointed = (make_policy(model, saved_tokens=limit) for limit in (2048, 2047))
    peak_bytes = measure_peak_bytes(checkpointed, 2048)
    ratio = measure_peak_bytes(plain, 2048) / peak_bytes
    print(f"checkpointing lowers the peak {ratio:.1f} times")

    assert ratio > 4
    assert (
        peak_bytes
        < 2048
        * estimate_token_bytes(
            load_base_model(ModelConfig(name=model), torch.float32).model
        ).checkpointed
    )


@pytest.mark.parametrize(
    ("setting", "expected"), [(None, [False, True]), (True, [True, True]), (False, [False, False])]
)
def test_checkpointing_starts_where_a_sequence_would_not_fit(config_file, setting, expected):
    config = load_config(config_file(runtime={"activation_checkpointing": setting}))
    model = load_base_model(config.model, torch.float32).model
    device_config = DeviceConfig.from_device(CPU.device, model, config)

    assert [device_config.needs_checkpointing(count) for count in (100, 10**12)] == expected
    assert device_config.get_backward_tokens(100) == CPU_BUDGETS.backward_tokens
