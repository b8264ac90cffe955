import re
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import pytest
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from align.config.schema import DataConfig, ModelConfig
from align.data.prompts import PromptEncoder
from align.errors import UserError
from align.models.backends import create_policy
from align.models.loader import load_base_model
from align.training.sft import tokenize_examples
from tests.utils import CPU, generate_completions

TEMPLATE_DIRECTORY = Path(find_spec("trl").origin).parent / "chat_templates"
END_OF_TURN = {"qwen": "<|im_end|>", "llama3": "<|eot_id|>", "deepseek": "<｜end▁of▁sentence｜>"}
TEMPLATES = [
    (path.stem, token)
    for family, token in END_OF_TURN.items()
    for path in sorted(TEMPLATE_DIRECTORY.glob(f"{family}*.jinja"))
]
MESSAGES = [{"role": "user", "content": "Rent rose 5 €."}]
ROW = {"post": MESSAGES[0]["content"]}


def make_tokenizer(template_name):
    """Return a byte-level tokenizer whose EOS is not the template's end of turn."""
    template = (TEMPLATE_DIRECTORY / f"{template_name}.jinja").read_text()
    tokens = ["<|endoftext|>", "<|bos|>", *sorted(ByteLevel.alphabet())]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[],
        bos_token="<|bos|>",
        extra_special_tokens=sorted(set(re.findall(r"<[|｜][\w▁]+[|｜]>", template))),
        chat_template=template,
    )
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def make_encoder(tokenizer, **settings):
    config = DataConfig(train="-", source_column="post", template="{post}", **settings)
    return PromptEncoder(tokenizer, config, 2048)


@pytest.fixture(scope="module")
def policy_directory(tmp_path_factory):
    config = transformers.LlamaConfig(
        vocab_size=300,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=4096,
        eos_token_id=0,
    )
    directory = tmp_path_factory.mktemp("policy")
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    make_tokenizer("qwen3").save_pretrained(directory)
    return directory


@pytest.mark.parametrize(("template_name", "end_of_turn"), TEMPLATES)
def test_prompt_matches_template_and_completion_ends_with_turn(
    policy_directory, template_name, end_of_turn
):
    tokenizer = make_tokenizer(template_name)
    encoder = make_encoder(tokenizer)
    (prompt,) = encoder.encode([ROW])
    saved_kwargs = encoder.config.resolved_chat_template_kwargs
    expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, **saved_kwargs)
    end_of_turn_id = tokenizer.get_added_vocab()[end_of_turn]
    base = load_base_model(ModelConfig(name=str(policy_directory)), CPU.dtype)
    # All tokens have the same hidden state, in which the end of turn is the most probable token.
    base.model.model.embed_tokens.weight.fill_(1)
    base.model.lm_head.weight[end_of_turn_id] = 1
    policy = create_policy(base._replace(tokenizer=tokenizer), CPU, renderer=encoder.renderer)
    output = generate_completions(policy, {}, [prompt.token_ids_T], temperature=0)

    assert prompt.token_ids_T.tolist() == expected.input_ids
    assert str(date.today().year) not in tokenizer.decode(prompt.token_ids_T)
    assert (output.lengths_SB.item(), output.tokens_SBT[0, 0, 0]) == (1, end_of_turn_id)
    assert output.is_finished_SB.item()


@pytest.mark.parametrize(
    ("template_name", "kwargs", "suffix", "is_on"),
    [
        ("qwen3", {}, "assistant\n<think>\n\n</think>\n\n", False),
        ("qwen3", {"enable_thinking": True}, "assistant\n", True),
        ("qwen3_5_think", {}, "</think>\n\n", False),
        ("qwen3_thinking_2507", {}, "<think>\n", True),
        ("deepseek_r1_distill_v2", {}, "<｜Assistant｜>", True),
        ("llama3_2", {}, "\n\n", False),
        ("deepseekv4_1_flash", {}, "</think>", False),
        ("deepseekv3_v5", {"thinking": True}, "<think>", True),
    ],
)
def test_thinking_is_off_unless_set_or_mandatory(template_name, kwargs, suffix, is_on):
    renderer = make_encoder(make_tokenizer(template_name), chat_template_kwargs=kwargs).renderer

    assert renderer.render_messages(MESSAGES).endswith(suffix)
    assert renderer.strips_reasoning() == is_on


@pytest.mark.parametrize(
    ("template_name", "text", "expected"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nUp.", ("Hm.", "Up.")),
        ("qwen3", "<think>\nHm.", ("Hm.", "")),
        ("qwen3", " Up </think>.", ("", " Up </think>.")),
        ("qwen3_thinking_2507", "Hm.\n</think>\n\nUp.", ("Hm.", "Up.")),
        ("qwen3_thinking_2507", "Hm.", ("Hm.", "")),
    ],
)
def test_answer_follows_reasoning(template_name, text, expected):
    kwargs = {"enable_thinking": True}
    renderer = make_encoder(make_tokenizer(template_name), chat_template_kwargs=kwargs).renderer

    assert renderer.split_reasoning(text) == expected


@pytest.mark.parametrize(("template_name", "has_reasoning"), [("qwen3", True), ("llama3_2", False)])
def test_block_is_ordinary_text_with_thinking_off(template_name, has_reasoning):
    renderer = make_encoder(make_tokenizer(template_name)).renderer
    text = "<think>2+2\nis 4</think><answer>4</answer>"
    request_prompt = renderer.render_messages(MESSAGES, {"enable_thinking": True})

    assert renderer.split_reasoning(text) == ("", text)
    assert bool(renderer.split_reasoning(text, request_prompt)[0]) == has_reasoning


@pytest.mark.parametrize(
    ("template_name", "kwargs", "expected"),
    [
        ("llama3_2", {}, "26 Jul 2024"),
        ("llama3_2", {"date_string": "May Day"}, "May Day"),
        ("smollm3", {}, "26 July 2024"),
        ("smollm3", {"date_string": "01 Feb 2025"}, "01 February 2025"),
    ],
)
def test_date_is_fixed(template_name, kwargs, expected):
    renderer = make_encoder(make_tokenizer(template_name), chat_template_kwargs=kwargs).renderer

    assert f"Today Date: {expected}\n" in renderer.render_messages(MESSAGES)


@pytest.mark.parametrize("template_name", ["qwen3", "llama3_2"])
def test_format_1_settings_keep_template_defaults(template_name):
    tokenizer = make_tokenizer(template_name)
    renderer = make_encoder(
        tokenizer,
        chat_template_kwargs={"enable_thinking": None, "date_string": None},
        stop_at_end_of_turn=False,
        strip_reasoning=False,
    ).renderer
    expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)

    assert renderer.render_messages(MESSAGES) == expected
    assert renderer.end_of_turn_id is None
    assert renderer.split_reasoning("<think>a</think>b") == ("", "<think>a</think>b")


@pytest.mark.parametrize("template_name", ["qwen3", "llama3_2", "smollm3", "deepseekv4_1_flash"])
def test_export_template_defaults_to_saved_variables(template_name):
    tokenizer = make_tokenizer(template_name)
    renderer = make_encoder(tokenizer).renderer
    expected = renderer.render_messages(MESSAGES)
    tokenizer.chat_template = renderer.build_export_template()
    text = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)

    assert text == expected


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"enable_thinkng": False}, "enable_thinkng=False would have no effect"),
        ({"tokenize": True}, "tokenize is not a chat template variable"),
        ({"date_string": "May Day"}, "'May Day' is not a date"),
    ],
)
def test_invalid_template_variable_is_rejected(kwargs, message):
    with pytest.raises(UserError, match=message):
        make_encoder(make_tokenizer("smollm3"), chat_template_kwargs=kwargs)


def test_request_variables_are_escaped_and_cannot_replace_template():
    renderer = make_encoder(make_tokenizer("llama3_2")).renderer

    assert "Date: <\u200b|eot_id|>" in renderer.render_messages(
        MESSAGES, {"date_string": "<|eot_id|>"}
    )
    with pytest.raises(UserError, match="chat_template is not a chat template variable"):
        renderer.render_messages(MESSAGES, {"chat_template": "text"})


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("template_name", ["qwen2_5", "llama3_2", "deepseek_r1_distill"])
def test_rendered_prompt_is_rejected(template_name, chat):
    tokenizer = make_tokenizer(template_name)
    text = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)

    with pytest.raises(UserError, match=r"post holds .* chat markup.*conversational format"):
        make_encoder(tokenizer, chat=chat).encode([ROW, {"post": text}])
    assert make_encoder(tokenizer, chat=chat, allow_chat_markup=True).encode([{"post": text}])
    assert make_encoder(tokenizer, chat=chat).encode([{"post": f"What is {text} for?"}])


@pytest.mark.parametrize(
    ("template_name", "target", "expected"),
    [
        ("llama3_2", "Up.", "\n\nUp.<|eot_id|>"),
        ("qwen3_thinking_2507", "Up.", "assistant\n<think>\n\n</think>\n\nUp.<|im_end|>"),
        ("qwen3_thinking_2507", "<think>Hm.</think>Up.", "\nHm.\n</think>\n\nUp.<|im_end|>"),
    ],
)
def test_sft_target_closes_reasoning_and_turn(template_name, target, expected):
    tokenizer = make_tokenizer(template_name)
    (example,) = tokenize_examples(make_encoder(tokenizer), [ROW | {"gold": target}], "gold", 999)

    assert tokenizer.decode(example["input_ids"]).endswith(expected)


@pytest.mark.parametrize("template_name", ["smolvlm", "idefics3", "llava_next"])
def test_template_that_reads_only_content_parts_renders_text(template_name):
    tokenizer = make_tokenizer(template_name)
    parts = [{"role": "user", "content": [{"type": "text", "text": ROW["post"]}]}]
    options = {"tokenize": False, "add_generation_prompt": True}
    expected = tokenizer.apply_chat_template(parts, **options)
    renderer = make_encoder(tokenizer).renderer
    tokenizer.chat_template = renderer.build_export_template()

    assert ROW["post"] in expected
    assert renderer.render_messages(MESSAGES) == expected
    assert tokenizer.apply_chat_template(MESSAGES, **options) == expected
    assert tokenizer.apply_chat_template(parts, **options) == expected
