import json
import shutil

import numpy as np
import pytest
import torch

from align.engine.sampler import sample_tokens
from align.engine.stop_checker import StopChecker
from align.models.logprobs import compute_reference_logprobs
from tests import exact_model
from tests.utils import (
    generate_completions,
    get_completion_mask,
    make_policy,
    make_random_adapters,
    make_random_prompts,
)


def get_masked_tokens(output):
    return (output.tokens_SBT + 1) * get_completion_mask(output)


@pytest.mark.parametrize("vocab_size", [1, 5, 16, 23])
def test_sampled_tokens_follow_the_distribution(vocab_size):
    torch.manual_seed(vocab_size)
    logprobs = (2 * torch.randn(vocab_size)).log_softmax(dim=0)
    count = 200_000
    noise = torch.empty(count, 2, int(np.ceil(vocab_size**0.5))).exponential_()
    tokens = sample_tokens(logprobs.expand(count, -1), noise)

    assert tokens.bincount(minlength=vocab_size) / count == pytest.approx(logprobs.exp(), abs=0.004)


def test_sampled_kl_agrees_with_enumerated_kl(exact_model_directory):
    policy = make_policy(exact_model_directory)
    adapters = make_random_adapters(policy, slots=1, rank=8)
    prompts = [np.array([2, 3, 0, 1, 4])] * 6000
    output = generate_completions(policy, adapters, prompts, max_new_tokens=3, temperature=1.5)
    tokens = output.tokens_SBT.numpy()
    lengths = output.lengths_SB.numpy()
    reference = compute_reference_logprobs(
        policy, policy.prefill({}, prompts), tokens, lengths, 1.5
    )
    log_ratios = ((output.logprobs_SBT - reference) * get_completion_mask(output)).sum(dim=2)

    exact_reference = exact_model.compute_exact_logprobs(
        exact_model_directory, ["ab"], temperature=1.5
    )
    exact = exact_model.compute_exact_logprobs(
        exact_model_directory, ["ab"], temperature=1.5, updates=adapters
    )
    expected = exact_model.compute_kl(exact, exact_reference)
    assert expected > 0.5
    assert log_ratios.mean() == pytest.approx(expected, abs=3 * log_ratios.std().item() / 6000**0.5)


def test_checkpoint_sampling_defaults_do_not_affect_rollouts(tiny_model, tmp_path):
    file = shutil.copytree(tiny_model, tmp_path / "model") / "generation_config.json"
    defaults = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0}
    file.write_text(json.dumps(json.loads(file.read_text()) | defaults))
    prompts = make_random_prompts(5, 9)
    expected, actual = (
        generate_completions(make_policy(str(m)), {}, prompts) for m in (tiny_model, file.parent)
    )

    assert torch.equal(get_masked_tokens(expected), get_masked_tokens(actual))


@pytest.mark.parametrize("scope", ["all", "response"])
def test_completions_are_independent_of_batch_and_device_config(tiny_model, scope):
    prompts = make_random_prompts(4, 25, 9, 13)
    sampling_params = {"max_new_tokens": 12, "stop": ["th", "e "]}
    policy = make_policy(tiny_model, scope)
    adapters = make_random_adapters(policy, slots=3)
    batched = get_masked_tokens(generate_completions(policy, adapters, prompts, **sampling_params))

    unbatched = get_masked_tokens(
        generate_completions(policy, adapters, prompts[2:3], seeds=[2], **sampling_params)
    )
    assert torch.equal(unbatched, batched[:, 2:3])
    for device_config in [{"static_shapes": True}, {"cache_bytes": 1}, {"forward_tokens": 20}]:
        other = make_policy(tiny_model, scope, **device_config)
        assert torch.equal(
            get_masked_tokens(generate_completions(other, adapters, prompts, **sampling_params)),
            batched,
        )


def test_only_paired_sampling_shares_noise_between_slots(tiny_model):
    policy = make_policy(tiny_model)
    prompts = make_random_prompts(6, 8)
    adapter = make_random_adapters(policy, slots=1)
    duplicated = {
        name: type(lora)(*(f.repeat(2, 1, 1) for f in lora)) for name, lora in adapter.items()
    }

    assert torch.equal(
        *get_masked_tokens(generate_completions(policy, duplicated, prompts, paired=True))
    )
    assert not torch.equal(*get_masked_tokens(generate_completions(policy, duplicated, prompts)))


def test_finished_sequences_leave_the_batch(tiny_model):
    policy = make_policy(tiny_model)
    widths = []
    policy.model.model.model.embed_tokens.register_forward_pre_hook(
        lambda _, ids: widths.append(ids[0].numel())
    )
    output = generate_completions(policy, {}, make_random_prompts(*[6] * 8), stop=["th", "e "])
    decode_widths = widths[-int(output.lengths_SB.max()) :]

    assert sum(decode_widths) == output.lengths_SB.sum() < 8 * len(decode_widths)


def test_completion_ends_at_any_eos_id_and_ignores_eos_in_the_prompt(tiny_model):
    policy = make_policy(tiny_model)
    output = generate_completions(
        policy, {}, make_random_prompts(*[8] * 300), max_new_tokens=40, temperature=3.0
    )
    tokens = output.tokens_SBT[0]
    lengths = output.lengths_SB[0]
    is_finished = output.is_finished_SB[0]
    last_tokens = tokens[range(300), lengths - 1]

    assert set(last_tokens[is_finished].tolist()) == {0, 2}
    assert (lengths[~is_finished] == 40).all()
    is_eos = torch.isin(tokens, torch.tensor([0, 2])) & get_completion_mask(output)[0]
    assert torch.equal(is_eos.sum(dim=1), is_finished.long())


@pytest.mark.parametrize("stop", [["."], ["é t", "\n"], ["é"], ["ing th"]])
def test_completion_ends_at_the_token_that_completes_a_stop_string(tiny_model, stop):
    policy = make_policy(tiny_model)
    stop_checker = StopChecker(policy, stop)
    ids = policy.tokenizer.encode("making the café tidy.\nDone")
    is_stopped = [
        bool(stop_checker.check_stop(torch.tensor([ids]), torch.tensor([i])))
        for i in range(len(ids))
    ]
    contains_stop = [
        any(s in policy.tokenizer.decode(ids[: i + 1]) for s in stop) for i in range(len(ids))
    ]

    assert is_stopped.index(True) == contains_stop.index(True)
