import re

import pytest
import transformers
import yaml

import align
from align.config.schema import DataConfig
from align.data.prompts import PromptEncoder
from align.exporter.model_card import render_model_card
from align.exporter.records import ExportRecord
from align.exporter.tokenizer_files import save_tokenizer
from align.utils.loading import load_tokenizer
from tests.utils import run_export


def test_example_prints_the_text_that_generate_returns(run_copy, monkeypatch):
    full_text = align.load(run_copy).generate("...", slot=1, temperature=0)
    stop = next(filter(str.isascii, reversed(full_text)))
    settings = yaml.safe_load((run_copy / "config.yaml").read_text())
    settings["generation"] |= {"temperature": 0, "stop": [stop]}
    (run_copy / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    directory = run_export(run_copy, "--slot", 1)
    monkeypatch.chdir(directory)
    card = (directory / "README.md").read_text()
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], namespace := {})

    assert namespace["text"] == full_text.partition(stop)[0]


def test_example_prints_only_the_answer_after_reasoning(trained_run):
    metadata = (run_export(trained_run(), "--slot", 0) / "pareto_align.json").read_text()
    record = ExportRecord.model_validate_json(metadata)
    for opens_reasoning, text, expected in [
        (True, "Hm.", ""),
        (True, "Hm.</think> Up.", "Up."),
        (False, "<think>Hm.", ""),
        (False, "<think>Hm.</think> Up.", "Up."),
        (False, "Up </think>.", "Up </think>."),
    ]:
        fields = {"strip_reasoning": True, "opens_reasoning": opens_reasoning, "stop_strings": []}
        card = render_model_card(record.model_copy(update=fields))
        code = re.search(r"text\[len\(prefix\) :\]\n(.*?)```", card, re.DOTALL)[1]
        exec(code, namespace := {"text": text})

        assert namespace["text"] == expected


@pytest.mark.parametrize("system", ['Say "{{%}} é" \\n\n\U0001f600.', "On {post}."])
def test_exported_chat_template_defaults_to_constant_system_prompt(tiny_model, tmp_path, system):
    config = DataConfig(train="unused", source_column="post", system=system)
    prompt_encoder = PromptEncoder(load_tokenizer(tiny_model), config, 256)
    save_tokenizer(tmp_path, prompt_encoder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    user = {"role": "user", "content": "Hi"}
    default, overridden = (
        tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        for messages in ([user], [{"role": "system", "content": "Other."}, user])
    )
    (prompt,) = prompt_encoder.encode([{"post": "Hi"}])

    assert (default == tokenizer.decode(prompt.token_ids_T)) == ("{post}" not in system)
    assert "{post}" not in default
    assert overridden.count("system") == overridden.count("Other.") == 1
