"""The GPU code path on a CPU: padded shapes, compiled layers and replayed graphs."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

from align.config.schema import SamplingParams
from align.engine.generator import BatchGenerator
from align.errors import UserError
from align.models.device import DeviceConfig
from align.models.lm_head import GPU_CHUNK_LOGITS
from align.models.memory import compute_gpu_budgets, estimate_activation_bytes
from align.recipe import load_config
from scripts.random_models import POLICIES, save_policy
from tests import reference_attention  # noqa: F401
from tests.fake_cuda_graph import FakeCUDAGraph
from tests.utils import (
    CPU,
    generate_completions,
    get_completion_mask,
    make_policy,
    make_random_adapters,
    make_random_prompts,
    read_exported_weights,
    recompute_logprobs,
    run_training,
)


@pytest.mark.parametrize(
    ("scope", "route"), [("all", "grid"), ("response", "grid"), ("response", "hyper")]
)
def test_replayed_graphs_train_the_same_adapters(config_file, tmp_path, monkeypatch, scope, route):
    ppo = {
        "minibatch_size": 16,
        "epochs": 2,
        "max_new_tokens": 10,
        "stop": ["ab"],
        "missing_eos_penalty": 1.0,
    }
    path = config_file(
        lora={"scope": scope}, front={"route": route}, ppo=ppo | {"learning_rate": 1e-4}
    )
    run_training(path, "--output_dir", tmp_path / "plain")
    monkeypatch.setattr(
        DeviceConfig,
        "from_device",
        lambda *_, **__: replace(CPU, static_shapes=True, graph_capturer=FakeCUDAGraph),
    )
    monkeypatch.setattr(FakeCUDAGraph, "replay_count", 0)
    replayed = read_exported_weights(run_training(path))

    # 11 batches of completions, each with 8 tokens after the first two.
    assert FakeCUDAGraph.replay_count > 11 * 8
    torch.testing.assert_close(
        replayed, read_exported_weights(tmp_path / "plain"), atol=2e-5, rtol=0
    )


@pytest.mark.parametrize("scope", ["all", "response"])
@pytest.mark.parametrize("fused_kernels", [False, True])
def test_uneven_prompts_cause_no_recompilation(tiny_model, scope, fused_kernels):
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    policy = make_policy(
        tiny_model, scope, static_shapes=True, compiler=record_graph, fused_kernels=fused_kernels
    )
    plain = make_policy(tiny_model, scope)
    rng = np.random.default_rng(0)
    for _ in range(5):
        adapters = make_random_adapters(policy, slots=int(rng.integers(2, 6)))
        prompts = make_random_prompts(*rng.integers(8, 200, rng.integers(2, 7)))
        output = generate_completions(
            policy, adapters, prompts, max_new_tokens=int(rng.integers(3, 12))
        )
        for lora in adapters.values():
            lora.lora_b_SOR.requires_grad_()
        actual, expected = (
            recompute_logprobs(p, adapters, prompts, output) for p in (policy, plain)
        )
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)

    # A layer has one graph each for decoding, the update and, with scope all, the prefill. The
    # head has one for the update and, with fused kernels, one for sampling.
    assert len(graphs) == {"all": 3, "response": 2}[scope] + 1 + fused_kernels


@pytest.mark.parametrize("scope", ["all", "response"])
def test_nothing_compiles_during_graph_capture(config_file, monkeypatch, scope):
    graphs = []
    compilation_counts = []

    class CountingCapturer:
        def run_warmup(self, function):
            return function()

        def capture_graph(self, function):
            def replay():
                graph_count = len(graphs)
                result = function()
                compilation_counts.append(len(graphs) - graph_count)
                return result

            return replay

    torch.compiler.reset()
    device_config = replace(
        CPU,
        static_shapes=True,
        compiler=lambda g, _: graphs.append(g) or g.forward,
        graph_capturer=CountingCapturer,
    )
    monkeypatch.setattr(DeviceConfig, "from_device", lambda *_, **__: device_config)
    ppo = {
        "batch_size": 8,
        "minibatch_size": 4,
        "epochs": 2,
        "max_new_tokens": 5,
        "calibration_size": 8,
    }
    run_training(config_file(lora={"scope": scope}, ppo=ppo, front={"warmup_steps": 0}))

    assert graphs
    assert set(compilation_counts) == {0}


@pytest.mark.parametrize("scope", ["all", "response"])
def test_captured_decode_step_is_reused_for_similar_batches(tiny_model, monkeypatch, scope):
    policy = make_policy(tiny_model, scope, static_shapes=True, graph_capturer=FakeCUDAGraph)
    plain = make_policy(tiny_model, scope)
    generator = BatchGenerator(policy, SamplingParams(max_new_tokens=6))
    replay_counts = []
    batches = [(90, 30, 50), (20, 75, 41), (90, 9, 9), (130, 9, 9), (9, 9, 9)]
    for seed, lengths in enumerate(batches):
        adapters = make_random_adapters(policy, 2, seed=seed)
        prompts = make_random_prompts(*lengths)
        monkeypatch.setattr(FakeCUDAGraph, "replay_count", 0)
        seeds = seed + np.arange(3)
        actual = generator.generate(adapters, prompts, policy.prefill({}, prompts), seeds)
        replay_counts.append(FakeCUDAGraph.replay_count)

        expected = generate_completions(plain, adapters, prompts, seeds, max_new_tokens=6)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(adapters, make_random_adapters(policy, 2, seed=seed))

    # A cache that is too narrow or too wide needs a new warm-up step and capture.
    assert replay_counts == [4, 5, 5, 4, 4]


def test_captured_decode_step_is_not_reused_for_other_adapted_layers(tiny_model):
    policy = make_policy(tiny_model, static_shapes=True, graph_capturer=FakeCUDAGraph)
    generator = BatchGenerator(policy, SamplingParams(max_new_tokens=4))
    prompts = make_random_prompts(9, 12)
    for kind in ("gate_proj", "up_proj"):
        adapters = {n: lora for n, lora in make_random_adapters(policy, 2).items() if kind in n}
        actual = generator.generate(adapters, prompts, policy.prefill({}, prompts), np.arange(2))

        expected = generate_completions(
            make_policy(tiny_model), adapters, prompts, max_new_tokens=4
        )
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_batch_at_the_cache_budget_holds_one_cache_at_a_time(tiny_model, monkeypatch):
    policy = make_policy(
        tiny_model, static_shapes=True, graph_capturer=FakeCUDAGraph, cache_bytes=1
    )
    prompts = make_random_prompts(20, 20, 20)
    caches = []
    live_counts = []
    reference_kv_cache = policy.prefill({}, prompts)
    allocate_kv_cache = policy.allocate_kv_cache

    def allocate_and_track(*sizes):
        cache = allocate_kv_cache(*sizes)
        caches.append(weakref.ref(cache[0]))
        live_counts.append(sum(reference() is not None for reference in caches))
        return cache

    monkeypatch.setattr(policy, "allocate_kv_cache", allocate_and_track)
    generator = BatchGenerator(policy, SamplingParams(max_new_tokens=4))
    generator.generate(make_random_adapters(policy, 2), prompts, reference_kv_cache, np.arange(3))

    assert live_counts == [1] * 6  # one for each slot and prompt
    assert caches[-1]() is None


@pytest.mark.parametrize("scope", ["all", "response"])
def test_compiled_gradients_match_eager_gradients(tiny_model, scope):
    torch.compiler.reset()
    plain = make_policy(tiny_model, scope)
    adapters = make_random_adapters(plain, 2)
    prompts = make_random_prompts(9, 30, 14)
    output = generate_completions(plain, adapters, prompts, max_new_tokens=5)
    output.lengths_SB[0, 1] = 2
    factors = [factor.requires_grad_() for factor in tree_leaves(adapters)]
    compiled = make_policy(tiny_model, scope, static_shapes=True, compiler="aot_eager")

    def compute_gradients(policy):
        logprobs = recompute_logprobs(policy, adapters, prompts, output, 0.7)
        return torch.autograd.grad(logprobs[get_completion_mask(output)].sum(), factors)

    actual = compute_gradients(compiled)
    torch.testing.assert_close(actual, compute_gradients(plain), atol=1e-3, rtol=1e-3)


def test_buckets_are_few_and_waste_at_most_an_eighth():
    sizes = np.arange(64, 4096)
    buckets = np.array([replace(CPU, static_shapes=True).get_padded_length(size) for size in sizes])

    assert ((sizes <= buckets) & (buckets <= 1.125 * sizes) & (buckets % 8 == 0)).all()
    assert len(set(buckets)) == 6 * 8 + 1


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_memory_estimate_bounds_saved_activations(tmp_path, family):
    shape = POLICIES["qwen2.5-0.5b"][1] | {
        "num_hidden_layers": 2,
        "vocab_size": 400,
        "head_dim": 64,
    }
    model = save_policy(tmp_path, "tiny", family, **shape)
    policy = make_policy(model, dtype=torch.bfloat16)
    prompts = make_random_prompts(40, 40)
    adapters = make_random_adapters(policy, slots=1, rank=16)
    output = generate_completions(policy, adapters, prompts, max_new_tokens=1)
    weights = [
        *policy.model.model.model.parameters(),
        *(f.requires_grad_() for f in tree_leaves(adapters)),
    ]
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.setdefault(t.untyped_storage().data_ptr(), t), lambda t: t
    ):
        recompute_logprobs(policy, adapters, prompts, output)
    for weight in weights:
        saved.pop(weight.untyped_storage().data_ptr(), None)
    bytes_per_token = sum(t.untyped_storage().nbytes() for t in saved.values()) / (2 * 77)
    estimate = estimate_activation_bytes(
        transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    )

    assert estimate / 2 < bytes_per_token < estimate


def test_paper_workload_budgets_fit_in_16_gib():
    family, sizes = POLICIES["qwen2.5-0.5b"]
    with torch.device("meta"):
        architecture = transformers.AutoConfig.for_model(family, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(architecture, dtype=torch.bfloat16)
    budgets = compute_gpu_budgets(15 * 2**30, model, load_config("paper"))

    assert (
        6 * 362 < budgets.backward_tokens < 15 * 2**30 / (24 * estimate_activation_bytes(model)) / 2
    )
    assert budgets.cache_bytes > 64 * 6 * 362 * 24 * 2 * 128 * 2
    with pytest.raises(UserError, match=r"front\.slots=6 adapters .* more than the GPU has free"):
        compute_gpu_budgets(2 * 2**30, model, load_config("paper"))


def test_serving_reserves_no_memory_for_an_optimizer():
    with torch.device("meta"):
        architecture = transformers.AutoConfig.for_model("qwen2", **POLICIES["qwen2.5-0.5b"][1])
        model = transformers.AutoModelForCausalLM.from_config(architecture, dtype=torch.bfloat16)
    adapter_bytes = 6 * 8_798_208 * 2  # six rank-16 adapters in bfloat16
    required_bytes = model.get_memory_footprint() + adapter_bytes + 12 * GPU_CHUNK_LOGITS
    budgets = compute_gpu_budgets(required_bytes + 2**30, model, load_config("paper"), trains=False)

    assert budgets.cache_bytes == 2**28
