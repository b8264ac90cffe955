import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from pydantic import TypeAdapter
from safetensors.torch import load_file

from align.config.parser import SPEC_TYPES
from align.errors import RewardError
from reward_models.entailment import select_premise_sentences
from reward_models.interface import RewardInput
from reward_models.manager import RewardManager
from reward_models.normalizer import RewardNormalizer
from reward_models.registry import REWARD_TYPES
from reward_models.specs import KNOWN_CLASSIFIERS, ClassifierSpec, ObjectiveSpec, PythonSpec

SOURCE = "My landlord raised the monthly rent by 200 dollars without giving any notice."
SUMMARY = "The landlord raised monthly rent by 200 dollars"
GPT2, BART = KNOWN_CLASSIFIERS.values()


def make_input(completion=SUMMARY, source=SOURCE, **columns):
    return RewardInput(f"Summarize: {source} TL;DR:", source, completion, [1, 2], columns)


def compute_scores(inputs, dtype=None, **spec):
    specs = {"judge": TypeAdapter(ObjectiveSpec).validate_python(spec)}
    return RewardManager(specs, torch.device("cpu"), dtype=dtype).compute_scores(inputs)[:, 0]


@torch.no_grad()
def run_model(model, *texts, auto_class=transformers.AutoModelForSequenceClassification):
    inputs = transformers.AutoTokenizer.from_pretrained(model)(*texts, return_tensors="pt")
    return auto_class.from_pretrained(model)(**inputs)[0][0]


@pytest.fixture
def specs(gpt2_reward, bart_reward, nli_model):
    return {
        "gpt2": {"type": "classifier", "model": gpt2_reward, **GPT2},
        "bart": {"type": "classifier", "model": bart_reward, **BART},
        "entailment": {"type": "entailment", "model": nli_model},
        "embedding": {"type": "embedding", "model": nli_model},
    }


def test_every_spec_type_is_registered():
    assert REWARD_TYPES.keys() == SPEC_TYPES.keys()


def test_scores_match_direct_model_calls(specs, gpt2_reward, bart_reward, nli_model):
    logits = run_model(bart_reward, SUMMARY, SOURCE)
    vectors = [
        run_model(nli_model, t, auto_class=transformers.AutoModel).mean(0)
        for t in (SUMMARY, SOURCE)
    ]
    expected = {
        "gpt2": run_model(gpt2_reward, f"{SUMMARY} <|endoftext|> {SOURCE}")[0],
        "bart": logits[1] - logits[0],
        "entailment": run_model(nli_model, SOURCE, SUMMARY).softmax(dim=0)[1],
        "embedding": torch.cosine_similarity(*vectors, dim=0),
    }

    for reward_type, spec in specs.items():
        assert compute_scores([make_input()], **spec) == pytest.approx(
            [float(expected[reward_type])], abs=1e-5
        ), reward_type


@pytest.mark.parametrize("reward_type", ["gpt2", "bart", "entailment", "embedding"])
def test_score_is_independent_of_batch(specs, reward_type):
    inputs = [
        make_input(),
        make_input(source=SOURCE * 10),
        make_input(""),
        make_input(),
        make_input("rent </s> <|endoftext|>"),
    ]
    expected = [compute_scores([item], **specs[reward_type])[0] for item in inputs]

    assert compute_scores(inputs, **specs[reward_type]) == pytest.approx(expected, abs=1e-5)


def test_long_input_truncates_only_the_source(gpt2_reward):
    spec = {"type": "classifier", "model": gpt2_reward, "input": "{prompt}{completion}"}
    max_tokens = len(
        transformers.AutoTokenizer.from_pretrained(gpt2_reward).encode(
            make_input().prompt + SUMMARY
        )
    )
    truncated_scores = compute_scores(
        [make_input(source=SOURCE + " And so on" * 500)], **spec, max_tokens=max_tokens
    )

    assert truncated_scores == pytest.approx(compute_scores([make_input()], **spec), abs=1e-6)
    with pytest.raises(RewardError, match="even without its source"):
        compute_scores([make_input()], **spec, max_tokens=5)


def test_entailment_is_scaled_by_source_overlap(specs):
    inputs = [
        make_input("Someone has a question"),
        make_input("Rent rent rent rent rent rent"),
        make_input(),
    ]
    overlap_factors = compute_scores(inputs, **specs["entailment"]) / compute_scores(
        inputs, **specs["entailment"], min_words=0
    )

    assert overlap_factors == pytest.approx([0, 1 / 5, 1])


MULTI_SENTENCE_SOURCE = (
    "Our landlord called.\nRent rises by 200 dollars! Nobody gave notice. Rent is high."
)


@pytest.mark.parametrize(
    ("completion", "sentences", "premise"),
    [
        (SUMMARY, 1, "Rent rises by 200 dollars!"),
        (SUMMARY, 3, "Our landlord called. Rent rises by 200 dollars!"),
        ("Nobody gave notice", 2, "Nobody gave notice."),
        ("Cats sleep", 2, MULTI_SENTENCE_SOURCE),
    ],
)
def test_entailment_premise_uses_overlapping_sentences(specs, completion, sentences, premise):
    spec = specs["entailment"] | {"min_words": 0}
    scores = compute_scores(
        [make_input(completion, MULTI_SENTENCE_SOURCE)], **spec, sentences=sentences
    )

    assert (
        select_premise_sentences(make_input(completion, MULTI_SENTENCE_SOURCE), sentences)
        == premise
    )
    assert scores == compute_scores([make_input(completion, premise)], **spec)


def test_known_classifiers_get_default_settings():
    assert ClassifierSpec(model="CogComp/bart-faithful-summary-detector").minus_label == 0
    assert (
        ClassifierSpec(model="Tristan/gpt2_reward_summarization")
        .input[0]
        .startswith("{completion}")
    )


def test_invalid_classifier_spec_is_rejected(tiny_model, bart_reward):
    for spec, message in [
        ({"model": tiny_model}, "no weights for score.weight"),
        ({"model": bart_reward}, "label is None"),
        ({"model": bart_reward, "label": "true"}, "HALLUCINATED"),
        ({"model": bart_reward, "label": 1, "input": "{source}"}, "must contain {completion}"),
        ({"model": bart_reward, "label": 1, "input": "{completion}{titel}"}, "{titel}"),
    ]:
        with pytest.raises(RewardError, match=f"objectives.judge: .*{message}"):
            compute_scores([make_input(title="Rent")], type="classifier", **spec)


def test_python_reward_receives_columns_as_keywords(tmp_path):
    (tmp_path / "rewards.py").write_text(
        "def score(*, prompts, completions, completion_ids, stars):\n"
        "    return [len(prompts[0] + completions[0]) + completion_ids[0][1] + stars[0], None]\n"
    )
    inputs = [make_input("abc", "de", stars=100), make_input(stars=0)]
    function = f"{tmp_path}/rewards.py:score"

    assert compute_scores(inputs, type="python", function=function) == pytest.approx(
        [125, np.nan], nan_ok=True
    )
    with pytest.raises(RewardError, match="returned 2 scores for 4 completions"):
        compute_scores(inputs * 2, type="python", function=function)
    with pytest.raises(RewardError, match="has no attribute 'scores'"):
        compute_scores(inputs, type="python", function=f"{function}s")


def test_normalizer_estimates_only_auto_scales():
    specs = {"a": PythonSpec(function="m:a"), "b": PythonSpec(function="m:b", scale=4)}
    normalizer = RewardNormalizer.fit(np.array([[1, 5], [5, 5], [np.nan, 5]]), specs)

    assert normalizer.standardize_scores(np.array([7, 7])).tolist() == [2, 0.5]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return {0: 5.0}", "returned a dict"),
        ("yield 1 / 0", "ZeroDivision"),
        ("raise SystemExit", "SystemExit"),
    ],
)
def test_python_reward_failure_raises_reward_error(tmp_path, body, message):
    (tmp_path / "rewards.py").write_text(f"def score(**_):\n    {body}\n")

    with pytest.raises(RewardError, match=message):
        compute_scores([make_input()], type="python", function=f"{tmp_path}/rewards.py:score")


def test_model_without_tokenizer_is_rejected(gpt2_reward, tmp_path):
    model_directory = shutil.copytree(
        gpt2_reward, tmp_path / "bare", ignore=shutil.ignore_patterns("tok*")
    )

    with pytest.raises(RewardError, match="no tokenizer"):
        compute_scores([make_input()], type="classifier", model=str(model_directory))


def test_long_source_fits_model_with_position_offset(specs):
    assert np.isfinite(
        compute_scores([make_input(source=SOURCE * 100)], **specs["entailment"])
    ).all()


def load_reward(**spec):
    specs = {"judge": TypeAdapter(ObjectiveSpec).validate_python(spec)}
    return RewardManager(specs, torch.device("cpu")).rewards["objectives.judge"]


def test_head_is_loaded_from_checkpoint_and_never_initialized(gpt2_reward, bert_base):
    saved_weight = load_file(f"{gpt2_reward}/model.safetensors")["score.weight"]
    for seed in (1, 2):
        torch.manual_seed(seed)
        head = load_reward(type="classifier", model=gpt2_reward, **GPT2).runner.model.score
        assert torch.equal(head.weight, saved_weight)

    for reward_type in ("classifier", "entailment"):
        with pytest.raises(RewardError, match=r"no weights for classifier\.bias"):
            load_reward(type=reward_type, model=bert_base)
    with pytest.raises(RewardError, match="cannot load"):
        load_reward(type="classifier", model=gpt2_reward, num_labels=2, label=1)


@pytest.mark.parametrize("reward_type", ["gpt2", "bart", "entailment", "embedding"])
def test_braces_and_special_tokens_are_escaped(specs, reward_type):
    reward = load_reward(**specs[reward_type])
    tokenizer = transformers.AutoTokenizer.from_pretrained(specs[reward_type]["model"])
    text = "{completion} {bos_token} {0} } { " + " ".join(tokenizer.all_special_tokens)

    def encode_text(text):
        decoded = reward.decode_inputs(make_input(text, text))[0]
        ids = tokenizer.encode(decoded, add_special_tokens=False)
        special_ids = [token for token in ids if token in tokenizer.all_special_ids]
        return special_ids, tokenizer.decode(ids, skip_special_tokens=True).replace("\u200b", "")

    special_ids, decoded = encode_text("WORD")
    assert encode_text(text) == (special_ids, decoded.replace("WORD", text))


@pytest.mark.parametrize("reward_type", ["classifier", "entailment", "embedding"])
def test_custom_model_code_requires_trust_remote_code(
    nli_model, tmp_path, monkeypatch, reward_type
):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "hf"))
    model_directory = shutil.copytree(nli_model, tmp_path / reward_type)
    marker_path = tmp_path / "ran"
    (model_directory / "custom.py").write_text(
        f"import transformers\nopen({str(marker_path)!r}, 'w').close()\n"
        f"class Config(transformers.RobertaConfig):\n    model_type = 'custom-{reward_type}'\n"
        "class Body(transformers.RobertaModel):\n    config_class = Config\n"
        "class Judge(transformers.RobertaForSequenceClassification):\n    config_class = Config\n"
    )
    classes = {"Config": "Config", "Model": "Body", "ModelForSequenceClassification": "Judge"}
    auto_map = {f"Auto{auto}": f"custom.{name}" for auto, name in classes.items()}
    config = json.loads((model_directory / "config.json").read_text())
    config |= {"model_type": f"custom-{reward_type}", "auto_map": auto_map}
    (model_directory / "config.json").write_text(json.dumps(config))
    spec = {"type": reward_type} | ({"label": 1} if reward_type == "classifier" else {})

    with pytest.raises(RewardError, match="trust_remote_code: true"):
        compute_scores([make_input()], **spec, model=str(model_directory))
    assert not marker_path.exists()
    trusted_scores = compute_scores(
        [make_input()], **spec, model=str(model_directory), trust_remote_code=True
    )
    assert trusted_scores == pytest.approx(compute_scores([make_input()], **spec, model=nli_model))
    assert marker_path.exists()


def test_max_tokens_above_position_limit_is_rejected(nli_model):
    with pytest.raises(RewardError, match="at most 1024 tokens"):
        load_reward(type="entailment", model=nli_model, max_tokens=1025)


@pytest.mark.parametrize("reward_type", ["entailment", "embedding"])
def test_bfloat16_scores_differ_only_by_rounding(nli_model, reward_type):
    exact = compute_scores([make_input()], type=reward_type, model=nli_model)[0]
    rounded = compute_scores([make_input()], "bfloat16", type=reward_type, model=nli_model)[0]

    assert rounded != exact
    assert rounded == pytest.approx(exact, abs=0.02)
