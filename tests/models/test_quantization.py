"""A quantized base model, compared with bitsandbytes' own layers in stock transformers and PEFT."""

import json
import re
import sys

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import align
from align.config.schema import ModelConfig
from align.errors import UserError
from align.lora.quantized_linear import QuantizedLinear
from align.models.loader import load_base_model
from align.models.quantization import BITSANDBYTES_KWARGS, dequantize_layers
from align.recipe import load_config
from align.training.sft import train_sft
from align.training.trl_utils import TrainingSchedule
from tests import letter_count_task
from tests.utils import (
    generate_completions,
    get_completion_mask,
    make_policy,
    make_random_adapters,
    make_random_prompts,
    recompute_logprobs,
    run_export,
    run_failing_command,
    run_training,
)

TOKENS_BT = torch.arange(20, 44).view(2, 12)
SHORT_RUN = (
    *("--front.rounds", 1, "--front.steps_per_round", 1, "--front.slots", 2),
    *("--ppo.batch_size", 8, "--ppo.minibatch_size", 8, "--data.eval_size", 4),
    *("--generation.temperature", 0),
)


def load_model(name, quantization, dtype=torch.float32, **settings):
    config = ModelConfig(name=str(name), quantization=quantization, **settings)
    return load_base_model(config, dtype).model


def load_stock_model(name, quantization, **kwargs):
    config = BitsAndBytesConfig(**BITSANDBYTES_KWARGS[quantization], **kwargs)
    model = AutoModelForCausalLM.from_pretrained(
        name, quantization_config=config, dtype=torch.float32
    )
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model


def save_model(directory, model, tokenizer_directory):
    model.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(tokenizer_directory).save_pretrained(directory)
    return directory


def assert_same_logits(model, expected_model):
    actual, expected = (each(TOKENS_BT).logits for each in (model, expected_model))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def run_card_example(directory, monkeypatch):
    monkeypatch.chdir(directory)
    card = (directory / "README.md").read_text()
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], namespace := {})
    return namespace


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
def test_logits_match_bitsandbytes_and_differ_from_unquantized_model(tiny_model, quantization):
    model = load_model(tiny_model, quantization)
    errors = model(TOKENS_BT).logits - load_model(tiny_model, None)(TOKENS_BT).logits

    assert_same_logits(model, load_stock_model(tiny_model, quantization))
    assert errors.abs().max() > 1e-2


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
def test_dequantized_conv1d_model_with_biases_has_same_logits(tiny_model, tmp_path, quantization):
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=512)
    stock = transformers.GPT2LMHeadModel(config)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    model = load_model(save_model(tmp_path / "base", stock, tiny_model), quantization)
    assert_same_logits(model, load_stock_model(tmp_path / "base", quantization))
    dequantize_layers(model)
    merged = load_model(save_model(tmp_path / "merged", model, tiny_model), None)

    assert_same_logits(merged, load_stock_model(tmp_path / "base", quantization))


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(("quantization", "bit_count"), [("nf4", 4), ("int8", 8)])
def test_backward_pass_is_exact_and_saves_only_codes(tiny_model, quantization, bit_count, compiles):
    layer = load_model(tiny_model, quantization).model.layers[0].mlp.up_proj
    weight_OI = layer.dequantize_layer().weight
    forward = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiles else layer
    inputs_TI = torch.randn(3, layer.in_features, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        outputs_TO = forward(inputs_TI)
    gradient_TO = torch.randn_like(outputs_TO)
    outputs_TO.backward(gradient_TO)

    torch.testing.assert_close(inputs_TI.grad, gradient_TO @ weight_OI)
    assert {t.data_ptr() for t in saved} == {t.data_ptr() for t in layer.buffers()}
    assert 8 * layer.weight.nbytes == bit_count * weight_OI.numel()
    assert len(layer.scales) == weight_OI.numel() / layer.block_size


@pytest.mark.parametrize(
    ("quantization", "scope", "backend"),
    [("nf4", "response", "packed"), ("int8", "all", "packed"), ("int8", "response", "padded")],
)
def test_update_reproduces_sampled_logprobs_in_other_batches(
    tiny_model, quantization, scope, backend
):
    policy = make_policy(tiny_model, scope, quantization, backend=backend)
    adapters, prompts = make_random_adapters(policy, 2), make_random_prompts(9, 20, 13)
    output = generate_completions(policy, adapters, prompts, max_new_tokens=5)
    logprobs_SBT = recompute_logprobs(policy, adapters, prompts, output, budget=30)

    assert policy.layer_sizes == make_policy(tiny_model, scope).layer_sizes
    assert (logprobs_SBT - output.logprobs_SBT)[get_completion_mask(output)].abs().max() < 1e-4


def test_bfloat16_model_has_the_codes_of_float32(tiny_model):
    policy = make_policy(tiny_model, "all", "nf4", dtype=torch.bfloat16)
    expected = load_model(tiny_model, "nf4")

    assert (policy.backend_name, policy.head_VW.dtype) == ("packed", torch.bfloat16)
    for name, linear in policy.model.linears.items():
        assert torch.equal(linear.base.scales, expected.get_submodule(name).scales)
        assert torch.equal(linear.weight, expected.get_submodule(name).weight)


def test_run_from_sft_adapter_is_served_and_exported_on_its_base(
    tiny_model, tmp_path, monkeypatch, capsys
):
    path = letter_count_task.write_config(tmp_path, tiny_model)
    config = load_config(path, {"model.quantization": "nf4", "data.train_size": 8})
    train_sft(config, TrainingSchedule(2, 1e-2, 8, 0), torch.device("cpu"), tmp_path / "sft")
    assert_same_logits(
        load_model(tiny_model, "nf4", adapter=str(tmp_path / "sft")),
        peft.PeftModel.from_pretrained(load_stock_model(tiny_model, "nf4"), tmp_path / "sft"),
    )
    settings = *SHORT_RUN, "--model.adapter", tmp_path / "sft"
    run = run_training(path, *settings, "--model.quantization", "nf4")
    expected = align.load(run).generate("...", slot=1, temperature=0)
    adapter, merged = (
        run_card_example(run_export(run, "--slot", 1, *flags), monkeypatch)
        for flags in ([], ["--merge"])
    )

    assert adapter["text"] == merged["text"] == expected
    assert adapter["base"].is_loaded_in_4bit
    assert_same_logits(merged["model"], adapter["model"])
    settings = *settings, "--model.quantization", "int8"
    for flag in (None, "--front.init_from", "--front.warmup_from"):
        origin = (flag, run, "--output_dir", tmp_path / "other") if flag else ()
        error = run_failing_command(capsys, path, *settings, *origin)
        assert "model.quantization=nf4, not int8" in error


@pytest.mark.parametrize(
    ("quantization", "saved_settings"),
    [
        ("nf4", {"bnb_4bit_compute_dtype": "bfloat16"}),
        ("int8", {"llm_int8_threshold": 6.0}),
    ],
)
def test_quantized_checkpoint_trains_and_exports_in_response_scope(
    tiny_model, tmp_path, monkeypatch, capsys, quantization, saved_settings
):
    stock = load_stock_model(tiny_model, quantization, bnb_4bit_use_double_quant=True)
    base = save_model(tmp_path / "base", stock, tiny_model)
    architecture = json.loads((base / "config.json").read_text())
    architecture["quantization_config"] |= saved_settings
    (base / "config.json").write_text(json.dumps(architecture))
    path = letter_count_task.write_config(tmp_path, str(base), scope="response")
    assert f"Set model.quantization={quantization}" in run_failing_command(capsys, path)
    run = run_training(path, *SHORT_RUN, "--model.quantization", quantization)
    example = run_card_example(run_export(run, "--slot", 1), monkeypatch)
    merged = run_export(run, "--slot", 1, "--merge", "--max-steps", 1, "--max-kl", 100)

    assert_same_logits(load_model(base, quantization), stock)
    assert example["text"] == align.load(run).generate("...", slot=1, temperature=0)
    assert "holds those weights dequantized" in (merged / "README.md").read_text()
    assert not any(isinstance(m, QuantizedLinear) for m in load_model(merged, None).modules())


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quantized with gptq"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quantized with fp4"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "Set model.quantization=int8"),
    ],
)
def test_checkpoint_with_other_quantization_is_refused(tiny_model, tmp_path, saved, message):
    transformers.AutoTokenizer.from_pretrained(tiny_model).save_pretrained(tmp_path)
    transformers.LlamaConfig(quantization_config=saved).save_pretrained(tmp_path)

    with pytest.raises(UserError, match=message):
        load_model(tmp_path, "nf4")


def test_adapter_that_changes_base_weights_is_refused(tiny_model, tmp_path):
    peft.LoraConfig(init_lora_weights="pissa", target_modules=["q_proj"]).save_pretrained(tmp_path)

    with pytest.raises(UserError, match="pissa, which needs the unquantized weights"):
        load_model(tiny_model, "nf4", adapter=str(tmp_path))


def test_missing_extra_names_the_pip_command(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)

    with pytest.raises(UserError, match="pip install bitsandbytes"):
        load_model(tiny_model, "int8")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, True),
        ({"runtime.cuda_graphs": False}, False),
        ({"model.quantization": "nf4"}, False),
        ({"model.quantization": "nf4", "runtime.cuda_graphs": True}, True),
    ],
)
def test_quantized_base_uses_cuda_graphs_only_on_request(config_file, overrides, expected):
    assert load_config(config_file(), overrides).uses_cuda_graphs is expected
