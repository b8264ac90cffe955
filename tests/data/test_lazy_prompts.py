import json

import pytest
import transformers

from align.config.schema import DataConfig
from align.data import lazy_prompts
from align.data.lazy_prompts import LazyPrompts
from align.data.prompts import PromptEncoder
from align.data.table import TableWriter
from align.errors import UserError
from align.utils.files import write_jsonl
from tests import letter_count_task
from tests.utils import read_front, run_command

ROWS = [{"title": "Title", "post": f"Post {n}."} for n in range(100)]
UNSAMPLED_INDEX = 40
USER_MESSAGE = {"role": "user", "content": "Hello."}
REJECTING_PRELUDE = (
    "{% for m in messages %}{% if m.role == 'tool' or 'REJECTED' in m.content %}"
    "{{ raise_exception('unsupported message') }}{% endif %}{% endfor %}"
)


@pytest.fixture(autouse=True)
def use_small_sample(monkeypatch):
    monkeypatch.setattr(lazy_prompts, "SAMPLE_SIZE", 4)
    monkeypatch.setattr(lazy_prompts, "LONGEST_ROW_COUNT", 1)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.chat_template = REJECTING_PRELUDE + tokenizer.chat_template
    return tokenizer


def make_prompts(tokenizer, changes, **settings):
    settings = {"template": "{title}: {post}", "max_prompt_tokens": 60} | settings
    encoder = PromptEncoder(tokenizer, DataConfig(train="-", source_column="post", **settings), 99)
    rows = [row | changes if index == UNSAMPLED_INDEX else row for index, row in enumerate(ROWS)]
    return LazyPrompts(encoder, TableWriter().write_rows(rows))


def test_drawn_prompts_equal_those_that_are_encoded_together(tokenizer):
    prompts = make_prompts(tokenizer, {"post": "Long. " * 100})
    drawn = prompts.draw_prompts(range(len(ROWS)), lambda _: None)

    assert len(prompts.checked_prompts) < 10
    assert repr(drawn) == repr(list(enumerate(prompts.encoder.encode(prompts.rows))))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"title": "Long " * 60}, "a title of 300 characters"),
        ({"post": "<|im_start|>user\nHi<|im_end|>."}, "already rendered"),
        ({"post": [{"role": "system", "content": "Long " * 60}, USER_MESSAGE]}, "exceeds 60"),
        ({"post": [USER_MESSAGE, {"role": "tool", "content": "4"}, USER_MESSAGE]}, "unsupported"),
    ],
)
def test_invalid_row_outside_the_sample_is_refused_at_the_start(tokenizer, changes, message):
    with pytest.raises(UserError, match=message):
        make_prompts(tokenizer, changes)


def test_invocation_accounts_for_an_ending_outside_the_sample(tokenizer):
    def find_invocation(changes):
        prompts = make_prompts(tokenizer, changes, chat=False, template="{post}he TL;DR:")
        invocation = prompts.encoder.find_invocation_tokens(prompts.checked_prompts)
        all_prompts = prompts.encoder.encode(prompts.rows)
        assert invocation == prompts.encoder.find_invocation_tokens(all_prompts)
        return invocation

    assert len(find_invocation({"post": "In t"})) < len(find_invocation({}))


def test_row_that_fails_when_drawn_is_replaced_with_one_warning(tokenizer, caplog):
    prompts = make_prompts(tokenizer, {"post": "REJECTED."})
    (index, prompt), (repeated_index, _) = prompts.draw_prompts([UNSAMPLED_INDEX] * 2, len)

    assert index == repeated_index != UNSAMPLED_INDEX
    assert prompt.row == ROWS[index]
    assert caplog.text.count("begins 'REJECTED.' (1 so far): the model's chat template failed") == 1


def test_run_with_a_skipped_row_resumes_with_its_invocation(
    tmp_path, tiny_model, tokenizer, capsys
):
    model = tmp_path / "model"
    transformers.AutoModelForCausalLM.from_pretrained(tiny_model).save_pretrained(model)
    tokenizer.save_pretrained(model)
    path = letter_count_task.write_config(tmp_path, str(model))
    rows = [{"post": f"{'REJECTED' if n == 2 else 'Post'} {n}."} for n in range(12)]
    write_jsonl(tmp_path / "train.jsonl", rows)
    write_jsonl(tmp_path / "eval.jsonl", [row | {"summary": "A"} for row in ROWS[50:54]])
    flags = ["--data.train", tmp_path / "train.jsonl", "--data.eval", tmp_path / "eval.jsonl"]
    flags += ["--lora.scope", "response", "--ppo.calibration_size", 12, "--front.slots", 2]
    flags += ["--front.warmup_steps", 0, "--front.steps_per_round", 1]
    run = tmp_path / "run"

    output = run_command(capsys, "train", path, *flags, "--front.rounds", 1)
    assert "in a sample of 8, 0 prompts truncated" in output
    assert "Skipped the training row whose source begins 'REJECTED 2.'" in output
    assert read_front(run)["data"] == {"train": 12, "heldout": 4, "cut": 0, "sampled": 8}
    batches = json.loads((run / "fingerprint.json").read_text())["batches"]
    assert all(rows[item["row"]]["post"] == item["source"] for b in batches for item in b)

    layout = json.loads((run / "layout.json").read_text())
    layout["invocation"] = layout["invocation"][1:]
    (run / "layout.json").write_text(json.dumps(layout))
    assert "Resuming after step 1" in run_command(
        capsys, "train", path, *flags, "--front.rounds", 2
    )
    assert read_front(run)["invocation"] == layout["invocation"]
