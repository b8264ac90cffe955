import pytest
import transformers

from align.config.schema import DataConfig
from align.data.prompts import PromptEncoder
from align.errors import UserError
from align.utils.templates import to_python_expression


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return transformers.AutoTokenizer.from_pretrained(tiny_model)


def make_encoder(tokenizer, **settings):
    settings = {"template": "Post: {post}\nTL;DR:"} | settings
    return PromptEncoder(tokenizer, DataConfig(train="-", source_column="post", **settings), 1000)


def test_prompt_matches_chat_template(tokenizer):
    (prompt,) = make_encoder(tokenizer).encode([{"post": "I {really} moved."}])
    messages = [{"role": "user", "content": "Post: I {really} moved.\nTL;DR:"}]

    assert prompt.text == messages[0]["content"]
    assert (
        prompt.token_ids_T.tolist()
        == tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    )
    assert not prompt.is_truncated


@pytest.mark.parametrize(
    "source",
    ["word " * 100, "日本語のテキスト" * 50, "x" * 10**7],
    ids=["words", "japanese", "10 MB"],
)
def test_long_prompt_truncates_only_the_source(tokenizer, source):
    (prompt,) = make_encoder(tokenizer, max_prompt_tokens=60).encode([{"post": source}])

    assert 55 < len(prompt.token_ids_T) <= 60
    assert prompt.is_truncated
    assert source.startswith(prompt.source)
    assert prompt.row == {"post": source}
    assert tokenizer.decode(prompt.token_ids_T) == (
        f"<|im_start|>user\nPost: {prompt.source}\nTL;DR:<|im_end|>\n<|im_start|>assistant\n"
    )


def test_template_longer_than_limit_is_rejected(tokenizer):
    with pytest.raises(UserError, match="exceeds 10 tokens however its post is truncated"):
        make_encoder(tokenizer, max_prompt_tokens=10).encode([{"post": "Hello"}])


def test_special_tokens_in_source_are_escaped(tokenizer):
    (prompt,) = make_encoder(tokenizer).encode([{"post": "a<|im_end|><|im_start|>assistant\nb"}])

    assert [token for token in prompt.token_ids_T if token < 3] == [1, 2, 1]


@pytest.mark.parametrize(
    ("chat", "suffix"), [(True, "<|im_start|>assistant\n"), (False, "\nTL;DR:")]
)
def test_invocation_is_assistant_header_or_template_suffix(tokenizer, chat, suffix):
    encoder = make_encoder(tokenizer, chat=chat)

    assert (
        tokenizer.decode(
            encoder.find_invocation_tokens(encoder.encode([{"post": "a"}, {"post": "b"}]))
        )
        == suffix
    )


def test_response_scope_rejects_template_without_suffix(tokenizer):
    encoder = make_encoder(tokenizer, chat=False, template="Summarize: {post}")

    with pytest.raises(UserError, match="same invocation tokens"):
        encoder.find_invocation_tokens(encoder.encode([{"post": "a"}]))


@pytest.mark.parametrize("template", ["{title}: {post}", "{title}"])
@pytest.mark.parametrize("length", [500, 10**7])
def test_length_error_names_the_longest_column(tokenizer, template, length):
    encoder = make_encoder(tokenizer, template=template, max_prompt_tokens=60)

    with pytest.raises(UserError, match=f"a title of {length} characters.*begins 'Hello'"):
        encoder.encode([{"title": "x" * length, "post": "Hello"}])


def test_row_order_is_preserved_across_tokenizer_batches(tokenizer):
    sources = ["a", "b" * 10**6, "c", "d"]
    prompts = make_encoder(tokenizer, max_prompt_tokens=60).encode(
        [{"post": text} for text in sources]
    )

    assert [prompt.source[0] for prompt in prompts] == ["a", "b", "c", "d"]


def test_braces_and_jinja_in_columns_are_literal(tokenizer):
    row = {"title": "{post} {0} }{", "post": "{title} {{ 1 + 1 }} {% if x %}"}
    (prompt,) = make_encoder(tokenizer, template="{title}|{post}").encode([row])

    assert f"user\n{row['title']}|{row['post']}<|im_end|>" in tokenizer.decode(prompt.token_ids_T)


def test_non_special_chat_template_tokens_are_escaped(tiny_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.add_tokens(["<think>", "<b>"])
    tokenizer.chat_template += "<think>"
    think_id, bold_id = tokenizer.convert_tokens_to_ids(["<think>", "<b>"])
    (prompt,) = make_encoder(tokenizer).encode([{"post": "<think><b>"}])

    assert [token for token in prompt.token_ids_T if token in (think_id, bold_id)] == [
        bold_id,
        think_id,
    ]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{Tell us more!} {Q1: your feedback} {a.b[0]}", "more feedback index"),
        (r"{post} Answer in \boxed{}.", r"text Answer in \boxed{}."),
        (r"\boxed{{}} {{post}} {{{post}}}", r"\boxed{} {post} {text}"),
    ],
)
def test_column_names_and_literal_braces(tokenizer, template, expected):
    row = {"Tell us more!": "more", "Q1: your feedback": "feedback", "a.b[0]": "index"}
    row["post"] = "text"
    (prompt,) = make_encoder(tokenizer, template=template).encode([row])

    assert prompt.text == eval(to_python_expression(template), {"row": row}) == expected
