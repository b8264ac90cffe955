"""Prompts that are prefilled in chunks beside a running stream, on both back ends."""

from functools import cache

import numpy as np
import pytest

from align.config.schema import SamplingParams
from align.engine.llm_engine import LLMEngine
from align.engine.request import GenerationRequest
from align.run.trained_front import TrainedFront
from align.serving.llm import FrontLLM
from tests.letter_count_task import SOURCES

CHUNK_TOKENS = 7


@cache
def load_llm(run, backend):
    return FrontLLM(TrainedFront(run, {"runtime": {"backend": backend}}))


@pytest.fixture(params=["packed-grid-all", "packed-hyper-response", "padded-hyper-all"])
def llm(request, trained_run):
    backend, route, scope = request.param.split("-")
    llm = load_llm(trained_run(route, scope), backend)
    assert llm.policy.backend_name == backend
    llm.engine = LLMEngine(llm.policy, llm.trained_front.adapter_provider)
    llm.engine.scheduler.chunk_tokens = CHUNK_TOKENS
    return llm


def make_request(llm, source, position=0.3, token_count=4, **settings):
    (prompt,) = llm.encode_examples([source])
    preference_K = llm.trained_front.get_preference_at(position)
    params = SamplingParams(max_new_tokens=token_count, temperature=0)
    return GenerationRequest(prompt.token_ids_T, preference_K, params, 0, logprobs=0, **settings)


def start_request(llm, token_count=200, stream=True):
    request = make_request(llm, "a", 1, token_count, stream=stream)
    llm.engine.scheduler.add_requests([request])
    llm.engine.step()
    return request


def run_requests(engine, *requests):
    """Return the count of steps."""
    engine.scheduler.add_requests(requests)
    step_count = 0
    while any(request.is_running for request in requests):
        engine.step()
        step_count += 1
    return step_count


def assert_matches_unchunked(llm, *requests):
    for request in requests:
        params = SamplingParams(max_new_tokens=len(request.output_token_ids), temperature=0)
        expected = GenerationRequest(
            request.prompt_token_ids, request.preference_K, params, 0, logprobs=0
        )
        run_requests(LLMEngine(llm.policy, llm.trained_front.adapter_provider), expected)
        np.testing.assert_allclose(request.output_logprobs, expected.output_logprobs, 0, 1e-4)


def test_stream_gets_a_token_after_each_chunk_and_completions_are_unchanged(llm):
    stream = start_request(llm)
    requests = [make_request(llm, SOURCES[9]), make_request(llm, SOURCES[9], position=0.9)]
    token_counts = []
    with llm.policy.model.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: token_counts.append(inputs[0].numel())
    ):
        step_count = run_requests(llm.engine, *requests)

    assert step_count > len(requests[0].prompt_token_ids) / CHUNK_TOKENS
    assert len(stream.output_token_ids) == 1 + step_count
    assert max(token_counts) <= CHUNK_TOKENS * 3**0.5 + 2 * (llm.policy.suffix_length - 1)
    assert_matches_unchunked(llm, stream, *requests)


def test_prompt_is_not_split_without_a_stream(llm):
    start_request(llm, stream=False)

    assert run_requests(llm.engine, make_request(llm, SOURCES[9], token_count=1)) == 1


def test_prefill_continues_after_the_stream_finishes(llm):
    start_request(llm, token_count=3)
    request = make_request(llm, SOURCES[9])

    assert run_requests(llm.engine, request) == 2 + 4
    assert_matches_unchunked(llm, request)


@pytest.mark.parametrize("fits_prefix_cache", [True, False])
def test_chunked_prefix_is_computed_once(llm, monkeypatch, fits_prefix_cache):
    if not fits_prefix_cache:
        monkeypatch.setattr("align.engine.kv_cache.MAX_PREFIX_BYTES", 0)
    start_request(llm)
    first, second, third = (make_request(llm, SOURCES[9], token_count=1) for _ in range(3))
    step_count = run_requests(llm.engine, first, second)
    llm.engine.step()

    assert llm.engine.kv_cache_manager.partial_prefix is None
    assert run_requests(llm.engine, third) == (1 if fits_prefix_cache else step_count)
    assert_matches_unchunked(llm, first, second, third)


@pytest.mark.parametrize("next_source", [SOURCES[9], SOURCES[8]], ids=["same", "other"])
def test_aborted_prefill_does_not_affect_the_next_request(llm, next_source):
    engine = llm.engine
    start_request(llm)
    aborted, request = make_request(llm, SOURCES[9]), make_request(llm, next_source)
    engine.scheduler.add_requests([aborted])
    for _ in range(3):
        engine.step()
    assert engine.kv_cache_manager.partial_prefix.length == 3 * (CHUNK_TOKENS - 1) + 1
    engine.scheduler.abort_requests([aborted])
    assert engine.scheduler.get_num_unfinished_requests() == 1
    run_requests(engine, request)

    assert not aborted.output_token_ids
    assert len(engine.kv_cache_manager.prefix_cache.entries) == 2
    assert_matches_unchunked(llm, request)


def test_failed_chunk_is_discarded(llm):
    stream = start_request(llm)
    request = make_request(llm, SOURCES[9])
    llm.engine.scheduler.add_requests([request])
    llm.engine.step()
    last_layer = llm.policy.model.model.model.layers[-1]
    with last_layer.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        llm.engine.step()
    llm.engine.reset_batch()
    while request.is_running:
        llm.engine.step()

    assert stream.finish_reason == "failed"
    assert_matches_unchunked(llm, request)
