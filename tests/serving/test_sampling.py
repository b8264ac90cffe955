"""Log-probabilities, top_k and the penalties, against stock transformers with PEFT."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from tests.letter_count_task import SOURCES
from tests.utils import run_export

TOKEN_COUNT = 16
GREEDY = {"model": "slot-1", "temperature": 0, "max_tokens": TOKEN_COUNT}
CHAT = {"messages": [{"role": "user", "content": SOURCES[3]}], "extra_body": {"template": True}}


@pytest.fixture(scope="module")
def stock(trained_run):
    adapter = run_export(trained_run(), "--slot", 1)
    return peft.AutoPeftModelForCausalLM.from_pretrained(adapter).requires_grad_(False)


@pytest.fixture
def prompt_ids(client):
    return client.llm.encode_examples([SOURCES[3]])[0].token_ids_T.tolist()


def generate_greedy(
    stock, prompt_ids, repetition_penalty=1, presence_penalty=0, frequency_penalty=0
):
    """Return the token ids and the unpenalized `logprobs_TV`, by OpenAI's documented formula."""
    token_ids, logprobs = [], []
    while len(token_ids) < TOKEN_COUNT and not {0, 2} & {*token_ids}:
        input_ids = torch.tensor([prompt_ids + token_ids])
        logits_1V = stock(input_ids=input_ids).logits[:, -1]
        logprobs.append(logits_1V[0].log_softmax(dim=0))
        logits_1V = RepetitionPenaltyLogitsProcessor(float(repetition_penalty))(
            input_ids, logits_1V
        )
        for token_id, count in Counter(token_ids).items():
            logits_1V[0, token_id] -= count * frequency_penalty + presence_penalty
        token_ids.append(int(logits_1V.argmax()))
    return token_ids, torch.stack(logprobs)


def test_concurrent_penalties_match_stock_model_and_leave_logprobs_raw(client, stock, prompt_ids):
    cases = [
        {},
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.6},
        {"presence_penalty": 0.3},
        {"presence_penalty": -0.7},
        {"frequency_penalty": -0.7},
        {"repetition_penalty": 0.7, "presence_penalty": -1, "frequency_penalty": 0.9},
    ]

    def complete(penalties):
        settings = GREEDY | {"prompt": prompt_ids, "logprobs": 0, "extra_body": penalties}
        return client.completions.create(**settings).choices[0]

    with ThreadPoolExecutor(len(cases)) as pool:
        choices = list(pool.map(complete, cases))

    for penalties, choice in zip(cases, choices, strict=True):
        token_ids, logprobs_TV = generate_greedy(stock, prompt_ids, **penalties)
        expected = logprobs_TV[range(len(token_ids)), token_ids].tolist()
        assert choice.text == client.llm.policy.tokenizer.decode(token_ids, True)
        assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)
    assert len({choice.text for choice in choices}) == len(cases)


def test_top_logprobs_match_stock_model_on_both_endpoints(client, stock, prompt_ids):
    token_ids, logprobs_TV = generate_greedy(stock, prompt_ids)
    chat = client.chat.completions.create(**GREEDY, **CHAT, logprobs=True, top_logprobs=20)
    text = client.completions.create(**GREEDY, prompt=prompt_ids, logprobs=5).choices[0].logprobs
    content = chat.choices[0].logprobs.content
    actual_TC = torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in content])

    torch.testing.assert_close(actual_TC, logprobs_TV.topk(20).values, rtol=0, atol=1e-4)
    assert text.tokens == [entry.token for entry in content]
    for entry, token_id, top_logprobs in zip(content, token_ids, text.top_logprobs, strict=True):
        expected = {top.token: top.logprob for top in entry.top_logprobs[:5]}
        assert top_logprobs == pytest.approx(expected, abs=1e-4)
        assert bytes(entry.bytes).decode(errors="replace") == client.llm.policy.tokenizer.decode(
            token_id
        )
    assert client.chat.completions.create(**GREEDY, **CHAT).choices[0].logprobs is None


def test_streamed_logprobs_add_up_to_full_response(client, prompt_ids):
    """Samples at a high temperature have partial characters, and prefixes of the stop string."""
    settings = {"model": "front", "seed": 1, "temperature": 2, "max_tokens": 24, "n": 2}
    settings["stop"] = "e#"
    for create, fields in (
        (client.chat.completions.create, CHAT | {"logprobs": True, "top_logprobs": 2}),
        (client.completions.create, {"prompt": prompt_ids, "logprobs": 2}),
    ):
        response = create(**settings, **fields)
        with create.__self__.with_streaming_response.create(
            **settings, **fields, stream=True
        ) as stream:
            events = [line[6:] for line in stream.iter_lines() if line.startswith("data: {")]
        chunks = [json.loads(event)["choices"][0] for event in events]
        token_count = 0
        for choice in response.choices:
            parts = [c["logprobs"] for c in chunks if c["index"] == choice.index and c["logprobs"]]
            expected = choice.logprobs.model_dump(exclude={"refusal"})
            assert {key: [v for part in parts for v in part[key]] for key in expected} == expected
            assert len(parts) == len(next(iter(expected.values())))  # a chunk for each token
            token_count += len(parts)
            if content := expected.get("content"):
                text_bytes = bytes(value for entry in content for value in entry["bytes"] or ())
                assert text_bytes.decode(errors="replace") == choice.message.content
                assert "\ufffd" in choice.message.content
            else:
                for token, offset in zip(expected["tokens"], expected["text_offset"], strict=True):
                    assert not token.isalpha() or token in choice.text[offset:][: len(token) + 1]
        assert token_count == response.usage.completion_tokens


@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1), (4, 1), (6, 0.6)])
def test_top_k_samples_distribution_of_stock_warpers(client, stock, prompt_ids, top_k, top_p):
    logits_1V = stock(input_ids=torch.tensor([prompt_ids])).logits[:, -1]
    warped_1V = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, logits_1V / 2))
    raw_V = logits_1V[0].log_softmax(dim=0)
    settings = {"prompt": prompt_ids, "temperature": 2, "max_tokens": 1, "n": 64, "logprobs": 0}
    sampled_N = torch.tensor(
        [
            choice.logprobs.token_logprobs[0]
            for seed in range(4)
            for choice in client.completions.create(
                model="slot-1", **settings, seed=seed, top_p=top_p, extra_body={"top_k": top_k}
            ).choices
        ]
    )
    token_ids_N = (sampled_N[:, None] - raw_V).abs().argmin(dim=1)
    frequencies_V = token_ids_N.bincount(minlength=len(raw_V)) / len(token_ids_N)

    assert torch.equal(frequencies_V > 0, warped_1V[0].isfinite())
    torch.testing.assert_close(frequencies_V, warped_1V[0].softmax(dim=0), rtol=0, atol=0.1)


def test_disabled_top_k_does_not_change_sample(client):
    settings = {"model": "front", "prompt": "a", "seed": 0}
    texts = {
        client.completions.create(**settings, extra_body={"top_k": top_k}).choices[0].text
        for top_k in (None, 0, -1, 10**30)
    }

    assert len(texts) == 1
