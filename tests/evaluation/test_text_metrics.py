import numpy as np
import pytest
from rouge_score.rouge_scorer import RougeScorer

from align.evaluation.text_metrics import (
    ROUGE_TYPES,
    compute_copy_rates,
    compute_repetition,
    compute_rouge,
)
from scripts.random_models import read_sample_sources


@pytest.mark.parametrize("text", ["aaaaaaa", "the the the", "go on, go on, go on,", "好好好好"])
def test_looping_text_has_repetition_one(text):
    assert compute_repetition(text) == 1


def test_natural_text_has_low_repetition():
    assert max(map(compute_repetition, read_sample_sources())) < 0.1
    assert compute_repetition("") == 0


def test_copy_rate_counts_word_trigrams():
    completions = ["The cat sat on", "the cat sat down here", "cat", "sat cat the"]

    assert compute_copy_rates("The cat sat on the mat.", completions) == pytest.approx(
        [1, 1 / 3, 0, 0]
    )


@pytest.mark.parametrize(
    ("target", "completion", "expected"),
    [
        ("房东在五月涨了租金", "房东五月涨了租金", 16 / 17),
        ("家賃が200ドル上がる", "家賃が200ドル", 12 / 15),
        ("ค่าเช่าขึ้น", "ค่าเช่า", 10 / 12),
        ("किराया मई में बढ़ा", "किराया मई में", 6 / 7),  # vowel signs do not split a word
    ],
)
def test_rouge_and_copy_rate_support_every_script(target, completion, expected):
    scores = compute_rouge([target], np.array([[completion]], object))

    assert scores["rougeL"].item() == pytest.approx(expected)
    assert compute_copy_rates(f"{target} {completion}", [completion]) == [1]


def test_rouge_matches_rouge_score_and_supports_non_ascii():
    target = "The cats were running home, quickly."
    completion = "A cat runs home in 10 quick steps"
    scores = compute_rouge(
        [target, "привет мир", None], np.array([[completion, "Привет, мир!", "x"]], object)
    )
    expected = RougeScorer(ROUGE_TYPES, use_stemmer=True).score(target, completion)

    for name in ROUGE_TYPES:
        assert scores[name][0] == pytest.approx([expected[name].fmeasure, 1, np.nan], nan_ok=True)
