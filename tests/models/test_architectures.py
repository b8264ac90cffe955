import pytest
import torch
import transformers

from align.config.schema import ModelConfig
from align.errors import UserError
from align.models.loader import load_base_model
from align.models.memory import estimate_activation_bytes
from scripts.sweep_models import compare_with_peft
from scripts.tiny_architectures import save_tiny_architecture
from tests.utils import make_policy

PACKED = [
    *("gemma2", "gemma3", "gemma4_text"),  # windows, soft caps, a vision tower, shared keys
    *("mistral", "mistral3", "phi3", "smollm3", "granite", "olmo3", "gpt2", "gpt_neox"),
    *("qwen3_moe", "gpt_oss", "deepseek_v3"),  # experts, attention sinks, latent attention
]
PADDED = ["qwen3_5", "lfm2", "mamba2", "bloom"]


@pytest.mark.parametrize("model_type", PACKED + PADDED)
def test_training_export_and_serving_match_peft(tmp_path, model_type):
    model = save_tiny_architecture(tmp_path, model_type)
    expected_backend = "packed" if model_type in PACKED else "padded"

    assert estimate_activation_bytes(load_base_model(ModelConfig(name=model), torch.float32).model)
    assert compare_with_peft(model, "all") == expected_backend
    assert compare_with_peft(model, "response") == expected_backend


def test_empty_prefix_leaves_no_padding_in_recurrent_states(tmp_path):
    model = save_tiny_architecture(tmp_path, "lfm2")

    assert compare_with_peft(model, "response", lengths=(0, 1, 0)) == "padded"


@pytest.mark.parametrize(
    ("model_type", "backend"),
    [
        ("gemma3_text", "packed"),
        ("qwen3_moe", "packed"),
        ("lfm2", "padded"),
        ("qwen3_5_text", "padded"),
    ],
)
def test_bfloat16_selects_the_same_backend(tmp_path, model_type, backend):
    model = save_tiny_architecture(tmp_path, model_type)

    assert make_policy(model, dtype=torch.bfloat16).backend_name == backend


@pytest.mark.parametrize(
    ("model_type", "backend", "reason"),
    [
        ("lfm2", "packed", "the packed back end gives states that differ"),
        ("rwkv", None, "the padded back end needs a model that returns a cache"),
        ("mamba", None, "the padded back end gives states behind a cache that differ"),
        ("bart", None, "the padded back end gives states behind a cache that differ"),
    ],
)
def test_model_that_differs_from_stock_is_refused(tmp_path, model_type, backend, reason):
    model = save_tiny_architecture(tmp_path, model_type)
    with pytest.raises(UserError, match=f"a {model_type} model, exactly: .*{reason}"):
        make_policy(model, backend=backend, dtype=torch.bfloat16)


def test_batch_dependent_rotary_frequencies_limit_the_context(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    sizes = {"original_max_position_embeddings": 64}
    model = save_tiny_architecture(tmp_path, "phi3", rope_parameters=rope, **sizes)

    assert transformers.AutoConfig.from_pretrained(model).max_position_embeddings == 256
    assert make_policy(model).context_length == 64


def test_chat_template_of_a_processor_is_loaded(tmp_path):
    model = save_tiny_architecture(tmp_path, "mistral3")
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')

    tokenizer = load_base_model(ModelConfig(name=model), torch.float32).tokenizer
    assert tokenizer.chat_template == "{{ messages }}"
