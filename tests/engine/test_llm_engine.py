import hashlib
from dataclasses import replace

import numpy as np
import pytest
import torch

import align
from align.config.schema import SamplingParams
from align.engine.request import GenerationRequest
from align.engine.sampler import apply_top_p
from align.errors import UserError
from align.models.device import DeviceConfig
from tests import exact_model, letter_count_task
from tests.fake_cuda_graph import FakeCUDAGraph
from tests.utils import CPU, generate_completions, run_export, run_training

ROUTES_AND_SCOPES = [("grid", "all"), ("grid", "response"), ("hyper", "all"), ("hyper", "response")]


def make_random_requests(llm, count, seed=0):
    rng = np.random.default_rng(seed)
    requests = []
    for index in range(count):
        (prompt,) = llm.prompt_encoder.encode(
            [{"post": letter_count_task.SOURCES[rng.integers(12)]}]
        )
        preference_K = llm.trained_front.resolve_preference(
            position=rng.choice([0, 1, rng.random()])
        )
        sampling_params = SamplingParams(
            max_new_tokens=rng.integers(1, 14), temperature=rng.choice([0, 0.7, 1])
        )
        requests.append(GenerationRequest(prompt.token_ids_T, preference_K, sampling_params, index))
    return requests


def run_staggered(llm, requests):
    llm.engine.scheduler.max_batch_size = 7
    for start in range(0, len(requests), 3):
        llm.engine.scheduler.add_requests(requests[start : start + 3])
        llm.engine.step()
    while llm.engine.scheduler.get_num_unfinished_requests():
        llm.engine.step()
    return [request.output_token_ids for request in requests]


@pytest.mark.parametrize(("route", "scope"), ROUTES_AND_SCOPES)
def test_continuous_batching_matches_batch_generator(trained_run, route, scope):
    llm = align.load(trained_run(route, scope))
    requests = make_random_requests(llm, 30)

    for request, ids in zip(requests, run_staggered(llm, requests), strict=True):
        adapter = llm.trained_front.build_adapter(request.preference_K)
        expected = generate_completions(
            llm.policy,
            adapter,
            [request.prompt_token_ids],
            [request.seed],
            **dict(request.sampling_params),
        )
        assert ids == expected.tokens_SBT[0, 0, : expected.lengths_SB[0, 0]].tolist()


@pytest.mark.parametrize(("route", "scope"), [("grid", "all"), ("hyper", "response")])
def test_static_shapes_and_cuda_graphs_sample_same_tokens(trained_run, monkeypatch, route, scope):
    eager_llm = align.load(trained_run(route, scope))
    expected = run_staggered(eager_llm, make_random_requests(eager_llm, 30))
    monkeypatch.setattr(
        DeviceConfig,
        "from_device",
        lambda *_: replace(CPU, static_shapes=True, graph_capturer=FakeCUDAGraph),
    )
    monkeypatch.setattr(FakeCUDAGraph, "replay_count", 0)
    llm = align.load(trained_run(route, scope))

    assert run_staggered(llm, make_random_requests(llm, 30)) == expected
    assert FakeCUDAGraph.replay_count > 15


@pytest.mark.parametrize(("scope", "prefill_count"), [("all", 2), ("response", 1)])
def test_prefix_cache_hits_match_uncached_requests(trained_run, scope, prefill_count):
    run = trained_run("grid", scope)
    source = letter_count_task.SOURCES[0]
    positions = (0, 1, 0)
    uncached = [align.load(run).generate(source, position=p, temperature=0) for p in positions]
    sequential_llm = align.load(run)
    batched_llm = align.load(run)
    (prompt,) = batched_llm.prompt_encoder.encode([{"post": source}])
    preferences = [batched_llm.trained_front.get_preference_at(position) for position in positions]
    greedy = batched_llm.make_sampling_params(temperature=0)
    requests = [GenerationRequest(prompt.token_ids_T, w, greedy, 0) for w in preferences]
    run_staggered(batched_llm, requests)

    assert uncached[0] != uncached[1]
    assert [
        sequential_llm.generate(source, position=p, temperature=0) for p in positions
    ] == uncached
    assert [request.output_text for request in requests] == uncached
    for llm in (sequential_llm, batched_llm):
        assert llm.engine.kv_cache_manager.prefix_cache.hit_count == 3 - prefill_count


def test_weights_are_unchanged_after_1000_preferences(trained_run):
    def compute_checksum():
        weights = [
            *llm.policy.model.model.model.parameters(),
            *sum(llm.trained_front.adapter_provider.factors_by_range[None].values(), ()),
        ]
        return hashlib.sha256(b"".join(w.numpy().tobytes() for w in weights)).hexdigest()

    llm = align.load(trained_run())
    before = compute_checksum()
    (request,) = make_random_requests(llm, 1)
    preferences = np.random.default_rng(0).dirichlet([1, 1], 1000)
    llm.engine.scheduler.add_requests(
        [
            GenerationRequest(request.prompt_token_ids, w, SamplingParams(max_new_tokens=1), 0)
            for w in preferences
        ]
    )
    while llm.engine.scheduler.get_num_unfinished_requests():
        llm.engine.step()

    assert compute_checksum() == before
    assert len(llm.engine.kv_cache_manager.prefix_cache.entries) == 64


def test_initial_adapter_is_applied(config_file, exact_model_directory, tmp_path):
    exact_model.save_initial_adapter(tmp_path / "start", exact_model_directory)
    run = run_training(config_file(model={"adapter": "start"}))
    completions = align.load(run).generate(["abc"] * 2000, position=0.4)
    (exact_N,) = np.exp(
        exact_model.compute_exact_logprobs(
            exact_model_directory, ["abc"], run_export(run, "--position", 0.4)
        )
    )

    for token_id in (exact_model.A, exact_model.B, exact_model.C):
        expected = exact_N @ [ids.count(token_id) for ids in exact_model.COMPLETIONS]
        counts = [completion.count(exact_model.TOKENS[token_id]) for completion in completions]
        assert np.mean(counts) == pytest.approx(expected, abs=0.06)


def test_small_kv_cache_queues_requests_and_keeps_completions(trained_run, monkeypatch):
    default_llm = align.load(trained_run())
    expected = run_staggered(default_llm, make_random_requests(default_llm, 12))
    monkeypatch.setattr(DeviceConfig, "from_device", lambda *_: replace(CPU, cache_bytes=1))
    limited_llm = align.load(trained_run())

    assert run_staggered(limited_llm, make_random_requests(limited_llm, 12)) == expected
    assert limited_llm.engine.kv_cache_manager.shape[0] == 1


@pytest.mark.parametrize(
    ("top_p", "expected_ids"), [(0, [1]), (0.5, [1]), (0.7, [1, 2]), (0.99, [0, 1, 2])]
)
def test_top_p_keeps_smallest_set_that_reaches_it(top_p, expected_ids):
    logprobs_1V = torch.tensor([[0.1, 0.6, 0.3]]).log()
    filtered_V = apply_top_p(logprobs_1V, torch.tensor([[top_p]]))[0]

    assert filtered_V.isfinite().nonzero()[:, 0].tolist() == expected_ids


@pytest.mark.parametrize(
    ("examples", "settings", "message"),
    [
        ("a source", {}, "exactly one"),
        ("a source", {"position": 0.5, "slot": 1}, "exactly one"),
        ([None], {"slot": 0}, "example 0 is None"),
        ("a source", {"slot": 0, "seed": 1.5}, "not an integer"),
        ("a source", {"slot": 9}, "from 0 to 3"),
        (["a source", " "], {"slot": 0}, "example 1 has no text in its post column"),
        ([{"text": "a source"}], {"slot": 0}, "no column post"),
        ("a source", {"slot": 0, "temperature": -1}, "temperature=-1"),
        ("a source", {"slot": 0, "top_k": 3}, "top_k"),
        ("a source", {"slot": 0, "max_new_tokens": 10**6}, "exceed the model's context"),
    ],
)
def test_generate_rejects_invalid_arguments(trained_run, examples, settings, message):
    with pytest.raises(UserError, match=message):
        align.load(trained_run()).generate(examples, **settings)
