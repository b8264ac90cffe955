import copy
import json

import pytest

from align.config.schema import IN_MEMORY_EVAL, IN_MEMORY_TRAIN, DataConfig
from align.data.hashes import format_hashes, hash_source
from align.data.labelled import ColumnOverrides, load_labelled_dataset
from align.data.prompts import PromptEncoder, describe_dropped_turns
from align.data.splits import load_splits, preprocess_rows
from align.errors import UserError
from align.recipe import load_config
from align.utils.files import format_csv_row, write_jsonl
from tests.data.test_chat import TEMPLATES, make_tokenizer

SYSTEM = {"role": "system", "content": "Be brief."}


def make_messages(*contents):
    return [
        {"role": ("user", "assistant")[index % 2], "content": content}
        for index, content in enumerate(contents)
    ]


def encode_prompt(tokenizer, value, max_tokens=2048, columns=None, **settings):
    config = DataConfig(train="-", **settings)
    rows = preprocess_rows([{"prompt": value} | (columns or {})], config, "rows")
    return PromptEncoder(tokenizer, config, max_tokens).encode(rows)[0]


def get_expected_ids(tokenizer, messages):
    variables = DataConfig(train="-").resolved_chat_template_kwargs
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, **variables
    ).input_ids


def split_conversations(train, heldout=None, **settings):
    config = DataConfig(train=IN_MEMORY_TRAIN, eval=heldout and IN_MEMORY_EVAL, **settings)
    datasets = {IN_MEMORY_TRAIN: train, IN_MEMORY_EVAL: heldout or []}
    rows = {name: [{"prompt": value} for value in values] for name, values in datasets.items()}
    return load_splits(config, rows)


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer("qwen3")


@pytest.mark.parametrize("template_name", [name for name, _ in TEMPLATES])
def test_conversation_matches_chat_template(template_name):
    tokenizer = make_tokenizer(template_name)
    messages = make_messages("Hi {x}", "<think>\nHm.\n</think>\n\nHello.", "Rent rose 5 €.")
    prompt = encode_prompt(tokenizer, messages, columns={"tone": "brief"}, system="Be {tone}.")

    assert prompt.token_ids_T.tolist() == get_expected_ids(tokenizer, [SYSTEM, *messages])
    assert (prompt.messages, prompt.source) == ([SYSTEM, *messages], "Rent rose 5 €.")


@pytest.mark.parametrize("statement", ["{{ raise_exception('no system role') }}", ""])
def test_system_prompt_needs_a_template_that_renders_it(tokenizer, statement):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role != 'system' %}{{ m.content }}{% else %}"
        f"{statement}{{% endif %}}{{% endfor %}}"
    )

    with pytest.raises(UserError, match=r"data\.system is set, but .* takes no system message"):
        encode_prompt(tokenizer, "Hi", system="Be brief.")


def test_system_prompt_applies_to_text_and_yields_to_that_of_a_row(tokenizer):
    messages = [SYSTEM, *make_messages("Hi")]
    prompt = encode_prompt(tokenizer, "Hi", system="Be brief.")

    assert (prompt.text, prompt.messages, prompt.is_conversational) == ("Hi", messages, False)
    assert encode_prompt(tokenizer, messages, system="Be thorough.").messages == messages


def test_special_tokens_in_history_and_tool_calls_stay_text(tokenizer):
    def count_end_tokens(text):
        call = {"function": {"name": "search", "arguments": {text: text}}}
        messages = [
            *make_messages(text),
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_calls": None},
        ]
        token_ids = encode_prompt(tokenizer, messages).token_ids_T.tolist()
        return token_ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>"))

    assert count_end_tokens("a <|im_end|>") == count_end_tokens("a") == 3


@pytest.mark.parametrize("dropped_count", range(4))
def test_long_conversation_loses_the_fewest_oldest_turns(tokenizer, dropped_count):
    messages = make_messages(*(f"Message {index}." for index in range(7)))
    expected = [SYSTEM, *messages[2 * dropped_count :]]
    expected_ids = get_expected_ids(tokenizer, expected)
    prompt = encode_prompt(tokenizer, [SYSTEM, *messages], len(expected_ids))

    assert (prompt.token_ids_T.tolist(), prompt.messages) == (expected_ids, expected)
    assert (prompt.dropped_turn_count, prompt.is_truncated) == (dropped_count, dropped_count > 0)
    assert len(describe_dropped_turns([prompt.dropped_turn_count])) == prompt.is_truncated


def test_last_message_is_truncated_only_after_every_other_turn(tokenizer):
    expected = [SYSTEM, *make_messages("abc")]
    max_tokens = len(get_expected_ids(tokenizer, expected))
    messages = make_messages("Hi", "Hello.", "abcdef")

    assert encode_prompt(tokenizer, messages, max_tokens, system="Be brief.").messages == expected
    with pytest.raises(UserError, match="system prompt"):
        encode_prompt(tokenizer, messages, max_tokens, system="Be brief." * 9)


def test_csv_cells_and_text_parts_are_parsed(tmp_path):
    conversations = [make_messages(f"Hi, {index}", "Hello.", "Why?") for index in range(6)]
    cells = [
        json.dumps(
            [m | {"content": [{"type": "text", "text": c} for c in m["content"]]} for m in messages]
        )
        for messages in conversations
    ]
    path = tmp_path / "a.csv"
    path.write_text("".join(format_csv_row([cell]) for cell in ["prompt", *cells]))
    text_splits = load_splits(DataConfig(train=str(path), conversational=False))

    assert load_splits(DataConfig(train=str(path))) == split_conversations(conversations)
    assert {row["prompt"] for row in text_splits.train} < set(cells)


@pytest.mark.parametrize(
    ("value", "settings", "message"),
    [
        (make_messages("Hi", "Hello."), {}, "last message has role=assistant"),
        ([SYSTEM], {}, "no user message"),
        ([{"from": "human", "value": "Hi"}], {}, "a list of messages such as"),
        ([{"role": "human", "content": "Hi"}], {}, "message 1 has role='human'"),
        (make_messages(None), {}, "message 1 has content=None"),
        (make_messages([{"type": "image"}]), {}, "Only text parts"),
        (str(make_messages("Hi")), {}, "not valid JSON"),
        (make_messages("Hi"), {"chat": False}, "Set data.chat=true"),
        (make_messages("Hi"), {"conversational": False}, "must be text"),
    ],
)
def test_invalid_conversation_error_names_the_row_and_cause(tokenizer, value, settings, message):
    with pytest.raises(UserError, match=f"row 1 of rows .*{message}"):
        encode_prompt(tokenizer, value, **settings)


def test_split_keeps_the_turns_of_a_dialogue_on_one_side():
    dialogues = [make_messages("Hi", "Hello.", f"Topic {i}", "Yes.", "Why?") for i in range(20)]
    turns = [dialogue[:length] for dialogue in dialogues for length in (3, 5)]
    splits = split_conversations([make_messages("Hi"), *turns], eval_size=4)
    train_topics, heldout_topics = (
        {row["prompt"][2]["content"] for row in rows} for rows in (splits.train, splits.heldout)
    )

    assert (len(splits.train), len(train_topics), len(heldout_topics)) == (32, 16, 4)
    assert train_topics.isdisjoint(heldout_topics)
    assert splits.skipped_rows == {"overlap a held-out conversation": 5}


def test_conversation_that_answers_a_heldout_prompt_is_a_leak():
    leaking = make_messages("What is 2+2?", "4", "Why?")
    other = make_messages("What is 3+3?", "6", "Why?")
    hashes = format_hashes(split_conversations([leaking], ["Hello"]).trained_hashes).split()

    assert split_conversations([leaking, other], ["what is  2+2?"]).train == [{"prompt": other}]
    assert hash_source("What is 2+2?") in hashes
    assert hash_source(other) not in hashes


@pytest.mark.parametrize(
    ("data", "is_conversational", "task", "template"),
    [
        ({}, False, "general", "{prompt}"),
        ({"template": "Solve: {problem}"}, False, "general", "Solve: {problem}"),
        ({"source_column": "q", "template": "Solve: {q}"}, False, "general", "Solve: {q}"),
        ({"source_column": "q", "system": "Be brief."}, False, "general", "{q}"),
        ({"source_column": "q", "task": "general"}, False, "general", "{q}"),
        ({"source_column": "q"}, True, "general", "{q}"),
        ({"source_column": "q", "template": "{q} TL;DR:"}, False, "summarization", "{q} TL;DR:"),
        (
            {"source_column": "prompt"},
            False,
            "summarization",
            "Summarize this post in one sentence.\n\n{prompt}",
        ),
    ],
)
def test_default_task_and_template(tmp_path, data, is_conversational, task, template):
    settings = {
        "output_dir": tmp_path,
        "model": {"name": "model"},
        "data": {"train": IN_MEMORY_TRAIN} | data,
        "objectives": {name: {"type": "python", "function": len} for name in "ab"},
    }
    resolved = load_config(settings).resolve_data(is_conversational).data

    assert (resolved.task, resolved.template) == (task, template)
    assert resolved.prompt_columns == [resolved.source_column]


def test_audit_reads_conversational_pairs_as_training_does(tokenizer, tmp_path):
    messages = make_messages("Hi", "Hello.", "Why?")
    row = {"prompt": messages, "chosen": [{"role": "assistant", "content": "a"}], "rejected": "b"}
    write_jsonl(path := tmp_path / "pairs.jsonl", [row])
    config = DataConfig(train="-", system="Be brief.")
    (example,) = load_labelled_dataset(str(path), "train", ColumnOverrides(), config).examples
    prompt = encode_prompt(tokenizer, messages, system="Be brief.")

    assert [(i.prompt, i.source, i.messages, i.completion) for i in example.inputs] == [
        (prompt.text, "Why?", [SYSTEM, *messages], completion) for completion in "ab"
    ]


def test_in_memory_data_is_never_read_as_a_hub_id():
    with pytest.raises(UserError, match="Pass train_dataset="):
        load_splits(DataConfig(train=IN_MEMORY_TRAIN))
