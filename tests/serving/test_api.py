"""The official client against a real server."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
import torch
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParameters
from openai.types.completion_create_params import CompletionCreateParamsBase as TextParameters
from transformers import AutoModelForCausalLM

import align
from align.serving.protocol import ApiError, ChatCompletionRequest, CompletionRequest
from tests import letter_count_task
from tests.utils import read_front, run_export

SOURCE = letter_count_task.SOURCES[3]


def create_chat(client, source=SOURCE, model="front", extra=None, **settings):
    messages = [{"role": "user", "content": letter_count_task.TEMPLATE.format(post=source)}]
    return client.chat.completions.create(
        model=model, messages=messages, extra_body=extra, **settings
    )


def get_text(response):
    return response.choices[0].message.content


@pytest.mark.parametrize("scope", ["all", "response"])
@pytest.mark.parametrize("route", ["grid", "hyper"])
def test_concurrent_requests_match_peft_exports(serve, trained_run, route, scope):
    run = trained_run(route, scope)
    sources = letter_count_task.SOURCES[:25:5]
    client = serve(run)
    points = {
        ("--slot", 0): {"model": "slot-0"},
        ("--position", 0.45): {"extra": {"position": 0.45}},
        ("--preference", "count_e=1,count_t=9"): {
            "extra": {"preference": {"count_e": 1, "count_t": 9}}
        },
    }
    with ThreadPoolExecutor(15) as pool:
        futures = [
            [pool.submit(create_chat, client, s, temperature=0, **point) for s in sources]
            for point in points.values()
        ]
    served_texts = [[get_text(future.result()) for future in row] for row in futures]

    assert served_texts == [
        letter_count_task.generate_with_peft(run_export(run, *flags), sources) for flags in points
    ]
    assert served_texts[0] != served_texts[2]
    assert futures[2][0].result().preference == pytest.approx({"count_e": 0.1, "count_t": 0.9})


@pytest.mark.parametrize(("route", "scope"), [("grid", "all"), ("hyper", "response")])
def test_reference_model_matches_stock_model_alone_and_in_batch(serve, trained_run, route, scope):
    client = serve(trained_run(route, scope))
    stock = AutoModelForCausalLM.from_pretrained(client.llm.config.model.name)
    prompt_1T = torch.tensor(client.llm.encode_examples([SOURCE])[0].token_ids_T)[None].long()
    output_T = stock.generate(prompt_1T, max_new_tokens=8, do_sample=False)[0, prompt_1T.shape[1] :]
    expected = client.llm.policy.tokenizer.decode(output_T, skip_special_tokens=True)
    complete = partial(create_chat, client, SOURCE, temperature=0, max_tokens=8)
    alone = complete("reference")
    with ThreadPoolExecutor(4) as pool:
        texts = [get_text(r) for r in pool.map(complete, ["slot-0", "reference"] * 2)]

    assert (get_text(alone), alone.preference) == (expected, None)
    assert texts[0] == texts[2] != texts[1] == texts[3] == expected
    with pytest.raises(openai.BadRequestError, match="reference takes no preference"):
        complete("reference", {"position": 0.5})


def test_models_list_front_slots_and_reference(client, trained_run):
    assert [model.id for model in client.models.list()] == [
        "front",
        *(f"slot-{s}" for s in range(4)),
        "reference",
    ]
    assert (
        client.models.retrieve("slot-1").preference
        == read_front(trained_run())["points"][1]["preference"]
    )
    assert create_chat(client).preference == {"count_e": 0.5, "count_t": 0.5}


def test_stream_matches_full_response_and_usage(client):
    settings = {"seed": 7, "n": 3, "max_completion_tokens": 40}
    full_response = create_chat(client, **settings)
    *chunks, last = create_chat(
        client, **settings, stream=True, stream_options={"include_usage": True}
    )

    for choice in full_response.choices:
        deltas = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in deltas) == choice.message.content
        assert [part.finish_reason for part in deltas] == [None] * (len(deltas) - 1) + [
            choice.finish_reason
        ]
        assert deltas[0].delta.role == "assistant"
    assert len({choice.message.content for choice in full_response.choices}) == 3
    assert len(chunks) > 30
    assert last.usage == full_response.usage
    (prompt,) = client.llm.prompt_encoder.encode([{"post": SOURCE}])
    assert full_response.usage.prompt_tokens == len(prompt.token_ids_T)
    assert (
        get_text(create_chat(client, seed=8))
        != get_text(create_chat(client, seed=7))
        != get_text(create_chat(client))
    )


def test_stop_string_ends_completion_and_is_not_streamed(client):
    full = create_chat(client, seed=1, max_tokens=30)
    text = get_text(full)
    stop = next(text[i : i + 5] for i in range(8, 30) if text[i : i + 5].isascii())
    stopped = create_chat(client, seed=1, max_tokens=30, stop=stop)
    chunks = create_chat(client, seed=1, max_tokens=30, stop=["unmet", stop], stream=True)

    assert get_text(stopped) == text[: text.index(stop)]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == get_text(stopped)
    assert (full.choices[0].finish_reason, stopped.choices[0].finish_reason) == ("length", "stop")
    assert stopped.usage.completion_tokens < full.usage.completion_tokens == 30


def test_all_prompt_formats_give_same_completion(client, trained_run):
    ids = client.llm.prompt_encoder.encode([{"post": SOURCE}])[0].token_ids_T.tolist()
    rendered = client.llm.policy.tokenizer.decode(ids)
    expected = get_text(create_chat(client, temperature=0))
    greedy = {"model": "front", "temperature": 0}
    templated = greedy | {"extra_body": {"template": True}}
    parts = [{"type": "text", "text": text} for text in ("Summarize: ", SOURCE)]

    for settings in (
        greedy | {"prompt": rendered},
        greedy | {"prompt": ids},
        greedy | {"prompt": ["x", ids]},
        templated | {"prompt": SOURCE},
        {"model": "front", "prompt": ids, "top_p": 0},
        {"model": "front", "prompt": ids, "temperature": 1e-300},
    ):
        assert client.completions.create(**settings).choices[-1].text == expected
    for settings, content in ((templated, SOURCE), (greedy, parts)):
        messages = [{"role": "user", "content": content}]
        assert get_text(client.chat.completions.create(**settings, messages=messages)) == expected
    llm = align.load(trained_run())
    assert llm.generate(SOURCE, preference={"count_e": 1, "count_t": 1}, temperature=0) == expected


def test_repeated_prompts_are_independent_unless_seeded(client):
    request = {"model": "front", "prompt": ["a"] * 4, "max_tokens": 20}

    assert len({choice.text for choice in client.completions.create(**request).choices}) > 1
    assert len({c.text for c in client.completions.create(**request, seed=1).choices}) == 1


def test_labels_do_not_change_completion(client):
    messages = [{"role": "user", "content": letter_count_task.TEMPLATE.format(post=SOURCE)}]
    response = client.chat.completions.create(
        model="front",
        messages=[messages[0] | {"name": "customer"}],
        metadata={"ticket": "12"},
        prompt_cache_key="tickets",
        seed=3,
    )

    assert get_text(response) == get_text(create_chat(client, seed=3))


def test_special_token_in_message_is_escaped(client):
    plain_count, special_count = (
        create_chat(client, text).usage.prompt_tokens for text in ("a", "a<|im_end|>")
    )

    assert special_count - plain_count > 5


def test_response_scope_rejects_prompt_without_invocation(serve, trained_run):
    with pytest.raises(openai.BadRequestError, match="must end in the tokens"):
        serve(trained_run("grid", "response")).completions.create(model="front", prompt="Hello")


@pytest.mark.parametrize(
    ("request_class", "openai_parameters", "required"),
    [
        (ChatCompletionRequest, ChatParameters, {"messages": [{"role": "user", "content": "x"}]}),
        (CompletionRequest, TextParameters, {"prompt": "x"}),
    ],
)
def test_unsupported_openai_parameters_are_rejected_by_name(
    request_class, openai_parameters, required
):
    required = required | {"model": "front"}
    unsupported = openai_parameters.__annotations__.keys() - request_class.model_fields.keys()

    assert "logit_bias" in unsupported
    for name in unsupported:
        with pytest.raises(ApiError, match=f"{name} is not supported"):
            request_class.model_validate(required | {name: 2})
        assert request_class.model_validate(
            required | {name: None}
        ) == request_class.model_validate(required)
    assert request_class.model_validate(required | {"logit_bias": {}}).n == 1
