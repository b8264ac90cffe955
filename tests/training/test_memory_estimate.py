import json
import re

import pytest
import torch
import transformers

from align.config.schema import ModelConfig
from align.models.loader import load_base_model, load_meta_model
from align.training.memory_estimate import MemorySettings, ModelSizes, estimate_memory
from scripts.random_models import POLICIES, save_policy
from scripts.tiny_architectures import save_tiny_architecture
from tests.utils import make_policy, make_random_prompts, run_command


@pytest.mark.parametrize("quantization", [None, "int8", "nf4"])
def test_estimate_matches_the_loaded_weights_and_cache(tmp_path, quantization):
    model = save_policy(tmp_path, "tiny", hidden_size=192, intermediate_size=256)
    config = ModelConfig(name=model, quantization=quantization)
    sizes = ModelSizes.from_model(load_meta_model(config).model, reward_weights=0)
    settings = MemorySettings(False, torch.float32, quantization, 2, 4, 3, 1, 20, 5)
    components = estimate_memory(sizes, settings)
    footprint = load_base_model(config, torch.float32).model.get_memory_footprint()
    cache = make_policy(model).prefill({}, make_random_prompts(9))

    assert components["base model"] == pytest.approx(footprint, rel=0.02)
    assert components["prompts' KV cache"] == 3 * 20 * cache.count_token_bytes()


@pytest.mark.parametrize("model_type", ["phi3", "gpt2", "gemma3"])
def test_estimate_handles_fused_projections_and_omits_a_vision_tower(tmp_path, model_type):
    model = save_tiny_architecture(tmp_path, model_type)
    sizes = ModelSizes.from_model(load_meta_model(ModelConfig(name=model)).model, reward_weights=0)
    policy = make_policy(model)
    cache = policy.prefill({}, make_random_prompts(9))

    assert 4 * sizes.cached_per_token == cache.count_token_bytes()
    assert sizes.linear_features == sum(map(sum, policy.layer_sizes.values()))


@pytest.mark.parametrize(("route", "trained_count"), [("grid", 6), ("hyper", 1)])
def test_hyper_route_has_the_optimizer_state_of_one_adapter(route, trained_count):
    sizes = ModelSizes(0, 0, 0, 1, 100, 0, 0, 0)
    settings = MemorySettings(False, torch.float32, None, 6, 4, 3, 1, 20, 5, route=route)
    expected = 4 * 100 * (36 * trained_count + 12 * 6)

    assert estimate_memory(sizes, settings)["adapters and optimizer"] == expected


@pytest.fixture
def large_config(config_file, tiny_model, tmp_path):
    """A config whose model has Qwen3-8B's shape, and no weights."""
    directory = tmp_path / "large"
    family, dimensions = POLICIES["qwen3-8b"]
    transformers.AutoConfig.for_model(family, **dimensions).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(tiny_model).save_pretrained(directory)
    return config_file(model={"name": str(directory)}, front={"slots": 6}, lora={"rank": 16})


@pytest.mark.parametrize(("gib", "change_count"), [(24, 3), (14, 1)])
def test_suggested_settings_make_the_run_fit(capsys, large_config, gib, change_count):
    command = "check", large_config, "--gpu-memory", gib
    error = run_command(capsys, *command, status=2)
    changes = re.findall(r"^\s+(?:or )?(--.*|accelerate.*)", error, re.MULTILINE)

    assert len(changes) == change_count
    for flags in changes:
        if flags.startswith("--"):
            assert f"of {gib}.0 available" in run_command(capsys, *command, *flags.split())


def test_a_quantized_checkpoint_is_estimated_only_in_its_own_format(capsys, large_config, tmp_path):
    path = tmp_path / "large/config.json"
    saved = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_8bit": True}}
    path.write_text(json.dumps(json.loads(path.read_text()) | saved))
    command = "check", large_config, "--gpu-memory"

    assert "Set model.quantization=int8" in run_command(capsys, *command, 80, status=2)
    error = run_command(capsys, *command, 18, "--model.quantization", "int8", status=2)
    assert "--lora.rank" in error
    assert "nf4" not in error


def test_a_run_that_cannot_fit_is_refused_before_its_weights_are_read(capsys, large_config):
    error = run_command(capsys, "check", large_config, "--front.slots", 10**4, status=2)

    assert re.search(r"needs at least [\d.]+ GiB of RAM.*Use a smaller model", error, re.DOTALL)
