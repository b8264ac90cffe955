import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

from align.config.schema import Config, ModelConfig
from align.lora.peft_files import save_adapter
from align.lora.weights import slice_adapters
from align.models.lm_head import LMHead, compute_token_logprobs
from align.models.loader import load_base_model
from align.models.logprobs import (
    compute_completion_logprobs,
    compute_reference_logprobs,
    make_micro_batches,
)
from scripts.random_models import save_policy
from tests.utils import (
    generate_completions,
    get_completion_mask,
    make_policy,
    make_random_adapters,
    make_random_prompts,
    recompute_logprobs,
)

SCOPES = ["all", "response"]
STOP = ["e", " t"]  # frequent enough to give completions of uneven length
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def compute_stock_logprobs(model, prompt, completion):
    ids = torch.tensor([[*prompt, *completion]])
    logits = model(input_ids=ids).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(dim=1).gather(1, completion[:, None])[:, 0].detach()


@pytest.mark.parametrize("scope", SCOPES)
def test_duplicate_completions_get_their_own_prompts_reference_logprobs(tiny_model, scope):
    policy = make_policy(tiny_model, scope)
    prompts = make_random_prompts(5, 9, 7)
    rng = np.random.default_rng(0)
    tokens = rng.integers(10, 12, (6, 3, 2))
    lengths = rng.integers(1, 3, (6, 3))
    reference = compute_reference_logprobs(
        policy, policy.prefill({}, prompts), tokens, lengths, 1.0
    )

    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    for (slot, row), length in np.ndenumerate(lengths):
        expected = compute_stock_logprobs(
            base, prompts[row], torch.tensor(tokens[slot, row, :length])
        )
        assert reference[slot, row, :length] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize(
    ("family", "overrides"),
    [("qwen2", {}), ("qwen3", {"head_dim": 8}), ("llama", {"rope_parameters": LLAMA3_ROPE})],
)
def test_exported_adapter_matches_stock_peft(tmp_path, family, overrides, scope):
    model = save_policy(tmp_path / "model", "tiny", family, initializer_range=0.2, **overrides)
    policy = make_policy(model, scope)
    prompts = make_random_prompts(5, 30, 11)
    adapters = make_random_adapters(policy, slots=2)
    output = generate_completions(policy, adapters, prompts, max_new_tokens=7)
    tokens = output.tokens_SBT.numpy()
    lengths = output.lengths_SB.numpy()
    reference = compute_reference_logprobs(
        policy, policy.prefill({}, prompts), tokens, lengths, 1.0
    )
    config = Config.model_construct(model=ModelConfig(name=model))
    save_adapter(
        tmp_path / "a", slice_adapters(adapters, slice(1, 2)), config, None, policy.invocation
    )

    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "a")
    for row, prompt in enumerate(prompts):
        index = (1, row, slice(lengths[1, row]))
        completion = output.tokens_SBT[index]
        actual = output.logprobs_SBT[index]
        assert actual == pytest.approx(
            compute_stock_logprobs(adapted, prompt, completion), abs=1e-4
        )
        assert reference[index] == pytest.approx(
            compute_stock_logprobs(base, prompt, completion), abs=1e-4
        )
        assert (actual - reference[index]).abs().max() > 0.1


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("static_shapes", [False, True])
@pytest.mark.parametrize("budget", [1, 50, 10_000])
def test_ratio_is_one_before_any_update(tiny_model, scope, static_shapes, budget):
    policy = make_policy(tiny_model, scope, static_shapes=static_shapes)
    adapters = make_random_adapters(policy, slots=3)
    prompts = make_random_prompts(3, 30, 8, 14, 3)
    output = generate_completions(
        policy, adapters, prompts, max_new_tokens=11, temperature=0.7, stop=STOP
    )
    recomputed = recompute_logprobs(policy, adapters, prompts, output, 0.7, budget)

    assert output.lengths_SB.unique().numel() > 3
    assert (recomputed - output.logprobs_SBT)[get_completion_mask(output)].abs().max() < 1e-4


def test_packed_gradients_match_per_sequence_gradients(tiny_model):
    policy = make_policy(tiny_model)
    prompts = make_random_prompts(9, 20, 12)
    adapters = make_random_adapters(policy, slots=2)
    output = generate_completions(policy, adapters, prompts, max_new_tokens=6, stop=STOP)
    factors = [factor.requires_grad_() for lora in adapters.values() for factor in lora]

    def compute_gradient(budget):
        logprobs_SBT = recompute_logprobs(policy, adapters, prompts, output, budget=budget)
        loss = logprobs_SBT[get_completion_mask(output)].sum()
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, factors)])

    torch.testing.assert_close(compute_gradient(10_000), compute_gradient(1), atol=1e-3, rtol=1e-3)


def test_micro_batch_has_no_padding_and_one_copy_of_a_shared_prefix(tiny_model):
    prompts = make_random_prompts(10, 50, 20)
    lengths = np.array([[4, 1, 2]])
    completions = np.full((1, 3, 4), 30)
    ((*_, batch),) = make_micro_batches(
        make_policy(tiny_model), prompts, completions, lengths, 10_000
    )

    assert batch.model_input.tokens_NT.shape == (1, (10 + 50 + 20) + (3 + 0 + 1) - 2 * 3)
    assert batch.labels_A.shape == (4 + 1 + 2,)


def test_logit_memory_does_not_grow_with_the_prompt(tmp_path):
    vocab_size = 151_936
    policy = make_policy(save_policy(tmp_path, "tiny", vocab_size=vocab_size))
    adapters = make_random_adapters(policy, slots=2)
    next(iter(adapters.values())).lora_b_SOR.requires_grad_()

    def measure_largest_allocation(length):
        prompts = make_random_prompts(length, length)
        with torch.profiler.profile(profile_memory=True) as profile:
            output = generate_completions(policy, adapters, prompts, max_new_tokens=4)
            recompute_logprobs(policy, adapters, prompts, output).sum().backward()
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert (
        measure_largest_allocation(10)
        == measure_largest_allocation(300)
        == 2 * 2 * 4 * vocab_size * 4
    )


@pytest.mark.parametrize("cap", [None, 1.5])
def test_lm_head_gradient_matches_log_softmax(cap):
    torch.manual_seed(0)
    hidden = torch.randn(5, 3, requires_grad=True)
    head = LMHead(torch.randn(7, 3), torch.randn(7), 0.5, cap)
    tokens = torch.arange(5)
    weights = torch.randn(5)
    logits = 0.5 * (hidden @ head.weight_VW.T + head.bias_V)
    logits = logits if cap is None else cap * (logits / cap).tanh()
    expected = (logits / 0.7).log_softmax(dim=1)[range(5), tokens]
    actual = compute_token_logprobs(hidden, head, tokens, 0.7)

    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x @ weights, hidden) for x in (actual, expected))
    )


@pytest.mark.parametrize("scope", SCOPES)
def test_large_bfloat16_logits_give_float32_logprobs_and_finite_gradients(tiny_model, scope):
    policy = make_policy(tiny_model, scope, dtype=torch.bfloat16)
    prompts = make_random_prompts(6, 9)
    adapters = make_random_adapters(policy, slots=2)
    output = generate_completions(policy, adapters, prompts, max_new_tokens=4)
    policy.model.model.model.norm.weight.data *= 50
    factors = [factor.requires_grad_() for lora in adapters.values() for factor in lora]
    context = policy.prefill({}, prompts) if policy.invocation else prompts
    completions = output.tokens_SBT.numpy(), output.lengths_SB.numpy()
    ((*_, batch),) = make_micro_batches(policy, context, *completions, 10_000)
    logprobs = compute_completion_logprobs(policy, adapters, batch, 1.0)

    assert logprobs.dtype == output.logprobs_SBT.dtype == torch.float32
    assert -torch.inf < logprobs.min() < -100
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(logprobs.sum(), factors))


def test_hub_model_revision_is_recorded(tiny_model, tmp_path, monkeypatch):
    commit = "a" * 40
    repository = tmp_path / "models--someone--tiny"
    shutil.copytree(tiny_model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    assert load_base_model(ModelConfig(name="someone/tiny"), torch.float32).revision == commit


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("backend", ["packed", "padded"])
@pytest.mark.parametrize("max_row_length", [1, 30, 1024])
def test_groups_match_repeated_prompts(tiny_model, monkeypatch, scope, backend, max_row_length):
    monkeypatch.setattr("align.models.packed.MAX_SHARED_ROW_LENGTH", max_row_length)
    policy = make_policy(tiny_model, scope, backend=backend)
    adapters = make_random_adapters(policy, slots=2)
    prompts = make_random_prompts(9, 40, 3)
    repeated = [prompt for prompt in prompts for _ in range(4)]
    output, expected = (
        generate_completions(policy, adapters, batch, range(12), max_new_tokens=6, stop=STOP)
        for batch in (prompts, repeated)
    )
    mask_SBT = get_completion_mask(expected)
    factors = [factor.requires_grad_() for lora in adapters.values() for factor in lora]

    def compute_results(batch, budget):
        completions = output.tokens_SBT.numpy(), output.lengths_SB.numpy()
        reference = compute_reference_logprobs(policy, policy.prefill({}, batch), *completions, 1)
        logprobs_A = recompute_logprobs(policy, adapters, batch, output, budget=budget)[mask_SBT]
        return reference[mask_SBT], logprobs_A, torch.autograd.grad(logprobs_A.mean(), factors)

    assert output.lengths_SB.equal(expected.lengths_SB)
    assert output.tokens_SBT[mask_SBT].equal(expected.tokens_SBT[mask_SBT])
    for budget in (52, 10_000):  # the first divides the longest prompt's group
        torch.testing.assert_close(
            compute_results(prompts, budget), compute_results(repeated, 1), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("backend", ["packed", "padded"])
def test_group_computes_its_prompt_once(tiny_model, backend):
    policy = make_policy(tiny_model, backend=backend)
    completions = np.arange(30, 30 + 4 * 5).reshape(1, 4, 5)
    ((*_, batch),) = make_micro_batches(
        policy, make_random_prompts(50), completions, np.full((1, 4), 5), 10_000
    )
    token_counts = []
    policy.model.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: token_counts.append(inputs[0].numel())
    )
    compute_completion_logprobs(policy, {}, batch, 1.0)

    assert sum(token_counts) == {"packed": 50 + 4 * 4, "padded": 49 + 4 * 5}[backend]
