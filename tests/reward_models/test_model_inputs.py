"""A model's score equals that of the checkpoint's own pipeline."""

import shutil

import pytest
import torch
import transformers
from pydantic import TypeAdapter
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from align.errors import RewardError
from reward_models.entailment import extract_content_words, select_premise_sentences
from reward_models.interface import RewardInput
from reward_models.manager import RewardManager
from reward_models.specs import ObjectiveSpec
from scripts import random_models

SOURCE = "My landlord raised the monthly rent by 200 dollars without giving any notice."
LONG_SOURCE = f"{SOURCE} 房东涨了租金。 Nobody in the building can pay it, so we all move in May."
COMPLETIONS = ["Rent rose", "The landlord raised the rent", ""]


def make_inputs(source=SOURCE, completions=COMPLETIONS):
    return [RewardInput(f"Summarize: {source}", source, text, [], {}) for text in completions]


def make_manager(**spec):
    specs = {"judge": TypeAdapter(ObjectiveSpec).validate_python(spec)}
    return RewardManager(specs, torch.device("cpu"))


def assert_scores(inputs, expected, **spec):
    scores = make_manager(**spec).compute_scores(inputs)[:, 0]
    assert scores == pytest.approx([float(value) for value in expected], abs=1e-5)


def load_classifier(directory):
    model = AutoModelForSequenceClassification.from_pretrained(directory).requires_grad_(False)
    return model, AutoTokenizer.from_pretrained(directory)


@pytest.fixture
def decoder_reward(tmp_path):
    """A decoder with no pad_token_id. Its tokenizer adds BOS and EOS, and has a chat template."""
    tokenizer = random_models.make_roberta_tokenizer(330)
    tokenizer.chat_template = (
        "<s>{{ strftime_now('%Y') }}{% for m in messages %}{{ m.role }}: {{ m.content }}</s>"
        "{% endfor %}"
    )
    config = transformers.LlamaConfig(
        vocab_size=330,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
        num_labels=1,
    )
    return random_models.save_model(tmp_path, AutoModelForSequenceClassification, config, tokenizer)


@pytest.mark.parametrize("legacy_scoring", [False, True])
def test_decoder_without_pad_token_reads_final_eos(decoder_reward, legacy_scoring):
    model, tokenizer = load_classifier(decoder_reward)
    token_ids = [tokenizer.encode(SOURCE + text, return_tensors="pt") for text in COMPLETIONS]
    expected = [model(ids[:, :-1] if legacy_scoring else ids).logits for ids in token_ids]
    spec = {"type": "classifier", "model": decoder_reward, "input": "{source}{completion}"}

    assert_scores(make_inputs(), expected, **spec, legacy_scoring=legacy_scoring)


def test_default_input_is_chat_template_with_fixed_date(decoder_reward):
    model, tokenizer = load_classifier(decoder_reward)
    texts = [f"<s>2024user: Summarize: {SOURCE}</s>assistant: {text}</s>" for text in COMPLETIONS]
    token_ids = tokenizer(texts, add_special_tokens=False).input_ids
    expected = [model(torch.tensor([ids])).logits for ids in token_ids]
    spec = {"type": "classifier", "model": decoder_reward}
    (reward_input,) = make_inputs(LONG_SOURCE, COMPLETIONS[:1])

    assert_scores(make_inputs(), expected, **spec)
    truncating_manager = make_manager(**spec, max_tokens=len(token_ids[0]))
    assert truncating_manager.decode_model_inputs(reward_input) == {"objectives.judge": texts[:1]}
    assert make_manager(**spec, legacy_scoring=True).decode_model_inputs(reward_input) == {
        "objectives.judge": [f"<s>{reward_input.prompt}</s></s>Rent rose</s>"]
    }


def test_chat_template_reads_whole_conversation_and_drops_oldest_turns(decoder_reward):
    model, tokenizer = load_classifier(decoder_reward)
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", SOURCE)]
    messages = [{"role": role, "content": content} for role, content in turns]
    item = RewardInput(SOURCE, SOURCE, "Rent rose", [], {}, messages, is_conversational=True)
    whole_text = (
        f"<s>2024system: Be brief.</s>user: Hi</s>assistant: Hello</s>user: {SOURCE}</s>"
        "assistant: Rent rose</s>"
    )
    short_text = whole_text.replace("user: Hi</s>assistant: Hello</s>", "")
    spec = {"type": "classifier", "model": decoder_reward}

    for text in (whole_text, short_text):
        token_ids = tokenizer(text, add_special_tokens=False).input_ids
        expected = [model(torch.tensor([token_ids])).logits]
        assert_scores([item], expected, **spec, max_tokens=len(token_ids))
    manager = make_manager(**spec, max_tokens=len(token_ids) - 5)
    (text,) = manager.decode_model_inputs(item)["objectives.judge"]
    assert text.startswith("<s>2024system: Be brief.</s>user: My landlord")
    assert text.endswith("</s>assistant: Rent rose</s>")
    assert "1 of 1 inputs" in manager.pop_length_notices()[0]


@pytest.mark.parametrize("reward_type", ["entailment", "embedding"])
def test_revision_selects_hub_snapshot(tmp_path, monkeypatch, nli_model, reward_type):
    commit = "a" * 40
    shutil.copytree(nli_model, tmp_path / "models--local--nli" / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    expected = make_manager(type=reward_type, model=nli_model).compute_scores(make_inputs())[:, 0]

    assert_scores(make_inputs(), expected, type=reward_type, model="local/nli", revision=commit)
    with pytest.raises(ValueError, match="no effect on the directory"):
        make_manager(type=reward_type, model=nli_model, revision=commit)


def test_decoder_without_pair_separator_requires_input(gpt2_reward):
    model, tokenizer = load_classifier(gpt2_reward)
    texts = [item.prompt + item.completion for item in make_inputs()]
    expected = [model(**tokenizer(text, return_tensors="pt")).logits for text in texts]
    spec = {"type": "classifier", "model": gpt2_reward}

    with pytest.raises(RewardError, match=r'input: "\{prompt\}\{completion\}\{eos_token\}"'):
        make_manager(**spec)
    assert_scores(make_inputs(), expected, **spec, legacy_scoring=True)


def test_model_that_reads_padding_is_not_padded(tmp_path, nli_model):
    config = transformers.XLNetConfig(
        vocab_size=330, d_model=16, n_layer=1, n_head=2, d_inner=32, initializer_range=0.3
    )
    tokenizer = AutoTokenizer.from_pretrained(nli_model)
    directory = random_models.save_model(
        tmp_path, AutoModelForSequenceClassification, config, tokenizer
    )
    model, _ = load_classifier(directory)
    expected = [model(**tokenizer(text, return_tensors="pt")).logits[0, 1] for text in COMPLETIONS]
    spec = {"type": "classifier", "input": "{completion}", "label": 1}

    assert_scores(make_inputs(), expected, **spec, model=directory)
    assert make_manager(**spec, model=nli_model).rewards["objectives.judge"].runner.allows_padding


def test_multi_label_probability_matches_pipeline(tmp_path, nli_model):
    directory = shutil.copytree(nli_model, tmp_path / "model")
    config = transformers.AutoConfig.from_pretrained(directory)
    config.problem_type = "multi_label_classification"
    config.save_pretrained(directory)
    (output,) = transformers.pipeline("text-classification", str(directory))(COMPLETIONS[0])
    spec = {"type": "classifier", "model": str(directory), "input": "{completion}"}

    assert_scores(
        make_inputs()[:1], [output["score"]], **spec, label=output["label"], probability=True
    )


def test_truncation_matches_tokenizer_and_is_counted(nli_model):
    model, tokenizer = load_classifier(nli_model)
    # The limit falls inside a character of several tokens.
    max_tokens = len(tokenizer(f"{SOURCE} 房", "Rent rose").input_ids) + 1
    encoding = tokenizer(
        LONG_SOURCE,
        "Rent rose",
        truncation="only_first",
        max_length=max_tokens,
        return_tensors="pt",
    )
    manager = make_manager(
        type="entailment", model=nli_model, max_tokens=max_tokens, min_words=0, windows=False
    )
    scores = manager.compute_scores([make_inputs(LONG_SOURCE)[0], make_inputs()[0]])

    assert scores[0, 0] == pytest.approx(model(**encoding).logits.softmax(1)[0, 1].item(), abs=1e-6)
    assert manager.pop_length_notices() == [
        f"objectives.judge: 1 of 2 inputs exceed max_tokens={max_tokens} and were truncated"
    ]
    assert manager.pop_length_notices() == []


def test_entailment_scores_best_window_of_whole_source(nli_model):
    model, tokenizer = load_classifier(nli_model)
    source_ids = tokenizer.encode(LONG_SOURCE, add_special_tokens=False)
    suffix_ids = tokenizer("", "Rent rose").input_ids[1:]
    windows = [
        [tokenizer.bos_token_id, *source_ids[start : start + 20], *suffix_ids]
        for start in range(0, len(source_ids) - 5, 15)
    ]
    expected = max(model(torch.tensor([ids])).logits.softmax(1)[0, 1].item() for ids in windows)
    spec = {"type": "entailment", "model": nli_model, "min_words": 0}
    manager = make_manager(**spec, max_tokens=len(windows[0]))
    inputs = [make_inputs("Rent")[0], make_inputs(LONG_SOURCE)[0]]

    assert manager.compute_scores(inputs)[1, 0] == pytest.approx(expected, abs=1e-6)
    assert "1 of 2 inputs" in manager.pop_length_notices()[0]
    texts = manager.decode_model_inputs(inputs[1])["objectives.judge"]
    assert texts == tokenizer.decode(windows)
    with pytest.raises(RewardError, match="even without its source"):
        make_manager(**spec, max_tokens=5).compute_scores(inputs)


def test_entailment_overlap_supports_every_script(nli_model):
    inputs = make_inputs("我住在上海。房东五月涨了租金。所以我要搬家。", ["房东涨了租金", "租金"])
    spec = {"type": "entailment", "model": nli_model}
    probabilities = make_manager(**spec, min_words=0).compute_scores(inputs)[:, 0]

    assert_scores(inputs, probabilities * [1, 2 / 5], **spec)
    assert_scores(inputs, [0, 0], **spec, legacy_scoring=True)
    assert select_premise_sentences(inputs[0], 1) == "房东五月涨了租金。"
    assert extract_content_words("월세가 올랐다") & extract_content_words("월세를")
    assert extract_content_words("किराया और 200kg") == {"किराय", "200"}


def test_embedding_applies_everything_that_checkpoint_declares(tmp_path, nli_model):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    model = SentenceTransformer(
        modules=[Transformer(nli_model, max_seq_length=24), Pooling(16, "cls"), Dense(16, 8)],
        prompts={"similarity": "Text: "},
        default_prompt_name="similarity",
        similarity_fn_name="dot",
    )
    model.save(str(tmp_path), create_model_card=False)
    spec = {"type": "embedding", "model": str(tmp_path)}

    def compute_expected(**options):
        embeddings = model.encode([SOURCE, *COMPLETIONS], **options)
        return model.similarity(embeddings[:1], embeddings[1:])[0]

    assert_scores(make_inputs(), compute_expected(), **spec)
    model[1].pooling_mode = "mean"
    assert_scores(
        make_inputs(), compute_expected(prompt="Q: "), **spec, pooling="mean", prefix="Q: "
    )

    # Format 1 pools the hidden states, and applies nothing else.
    plain_spec = {"type": "embedding", "model": nli_model, "max_tokens": 24}
    plain_scores = make_manager(**plain_spec).compute_scores(make_inputs())[:, 0]
    assert_scores(make_inputs(), plain_scores, **spec, legacy_scoring=True, max_tokens=24)


def test_embedding_is_independent_of_padding_side(tmp_path, bert_base):
    directory = shutil.copytree(bert_base, tmp_path / "model")
    AutoTokenizer.from_pretrained(bert_base, padding_side="left").save_pretrained(directory)
    expected = make_manager(type="embedding", model=bert_base).compute_scores(make_inputs())[:, 0]

    assert_scores(make_inputs(), expected, type="embedding", model=str(directory))


def test_embedding_model_with_missing_weights_is_rejected(tmp_path, bert_base):
    directory = shutil.copytree(bert_base, tmp_path / "model")
    weights = load_file(f"{bert_base}/model.safetensors")
    del weights["embeddings.word_embeddings.weight"]
    save_file(weights, directory / "model.safetensors")

    with pytest.raises(RewardError, match=r"no weights for embeddings\.word_embeddings"):
        make_manager(type="embedding", model=str(directory))
