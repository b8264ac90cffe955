import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from align.config.schema import ModelConfig
from align.errors import UserError
from align.models.initial_adapter import is_base_component
from align.models.loader import load_base_model
from scripts.tiny_architectures import save_tiny_architecture

INPUT_IDS = torch.arange(5, 25)[None]


def save_trained_adapter(directory, model_directory, **settings):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "up_proj"], **settings)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model_directory), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    return ModelConfig(name=model_directory, adapter=str(directory))


@pytest.mark.filterwarnings("ignore:.*changes the base weights")
@pytest.mark.parametrize("initialization", [False, "orthogonal", "pissa", "olora", "pissa_niter_4"])
def test_update_of_unmodified_base_equals_peft_load(tiny_model, tmp_path, initialization):
    config = save_trained_adapter(
        tmp_path, tiny_model, init_lora_weights=initialization, use_rslora=True
    )
    trained = load_base_model(config, torch.float32)
    reloaded = load_base_model(config, torch.float32, trained.initial_adapter)
    stock = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    is_component = is_base_component(stock, trained.saved_factors)
    torch.manual_seed(0)  # of the randomized SVD
    expected = peft.PeftModel.from_pretrained(stock, tmp_path)(INPUT_IDS).logits

    assert is_component == (initialization in ("pissa", "olora", "pissa_niter_4"))
    for base in (trained, reloaded):
        torch.testing.assert_close(base.model(INPUT_IDS).logits, expected, atol=2e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:.*unexpected adapter keys")
@pytest.mark.parametrize(
    ("model_type", "auto_class"),
    [
        ("qwen3_5", AutoModelForImageTextToText),
        ("qwen3_5", AutoModelForCausalLM),
        ("mistral3", AutoModelForImageTextToText),
    ],
)
def test_multimodal_adapter_that_was_trained_on_text_loads(tmp_path, model_type, auto_class):
    name = save_tiny_architecture(tmp_path / "model", model_type)
    lora_config = peft.LoraConfig(r=2, target_modules="all-linear")
    stock = peft.get_peft_model(auto_class.from_pretrained(name), lora_config)
    stock(input_ids=INPUT_IDS + 20, labels=INPUT_IDS, use_cache=False).loss.backward()
    torch.optim.SGD(stock.parameters(), lr=1).step()
    stock.save_pretrained(tmp_path / "adapter")
    config = ModelConfig(name=name, adapter=str(tmp_path / "adapter"))

    actual = load_base_model(config, torch.float32).model(INPUT_IDS).logits
    torch.testing.assert_close(actual, stock(input_ids=INPUT_IDS).logits, atol=2e-4, rtol=0)


def test_replicated_layers_are_rejected(tiny_model, tmp_path):
    config = save_trained_adapter(tmp_path, tiny_model, layer_replication=[(0, 1), (0, 1)])

    with pytest.raises(UserError, match="not a plain LoRA"):
        load_base_model(config, torch.float32)


def test_loftq_is_rejected(tiny_model, tmp_path):
    config = save_trained_adapter(tmp_path, tiny_model)
    adapter_config = peft.PeftConfig.from_pretrained(tmp_path)
    adapter_config.init_lora_weights = "loftq"
    adapter_config.loftq_config = {"loftq_bits": 2, "loftq_iter": 1}
    adapter_config.save_pretrained(tmp_path)

    with pytest.raises(UserError, match="Merge it into the model"):
        load_base_model(config, torch.float32)
