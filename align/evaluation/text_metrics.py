"""Model-free metrics of a completion's text, each from 0 to 1."""

import re
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray
lazy from nltk.stem.porter import PorterStemmer
lazy from rouge_score.rouge_scorer import RougeScorer

from align.utils.words import split_words

NGRAM_SIZE = 3
SECONDARY_ROUGE_TYPES = ("rouge1", "rouge2")  # omitted from the terminal and from diagnostics
ROUGE_TYPES = (*SECONDARY_ROUGE_TYPES, "rougeL")
REPEATED_SUBSTRING = re.compile(r"(.{1,40}?)\1{2,}", re.DOTALL)


def _get_ngrams(text: str) -> list[tuple[str, ...]]:
    words = split_words(text)
    return list(zip(*(words[start:] for start in range(NGRAM_SIZE)), strict=False))


def compute_repetition(completion: str) -> float:
    """Return the larger fraction: characters in 3+ consecutive repeats, or duplicate n-grams."""
    text = completion.strip()
    ngrams = _get_ngrams(completion)
    repeated_length = sum(len(match[0]) for match in REPEATED_SUBSTRING.finditer(f"{text} "))
    duplicate_count = len(ngrams) - len(set(ngrams))
    return min(1.0, max(repeated_length / max(1, len(text)), duplicate_count / max(1, len(ngrams))))


def compute_copy_rates(source: str, completions: Sequence[str]) -> list[float]:
    """Return the fraction of each completion's word n-grams that occur in `source`."""
    source_ngrams = set(_get_ngrams(source))
    return [
        sum(ngram in source_ngrams for ngram in ngrams) / max(1, len(ngrams))
        for ngrams in map(_get_ngrams, completions)
    ]


def compute_rouge(targets: Sequence[object], completions_SB: NDArray) -> dict[str, NDArray]:
    """Return each completion's F-measures, with stemming; NaN where a row has no target."""
    stem = lru_cache(maxsize=None)(PorterStemmer().stem)
    # The tokenizer of rouge_score, except that it handles every script.
    tokenizer = SimpleNamespace(
        tokenize=lambda text: [stem(word) if len(word) > 3 else word for word in split_words(text)]
    )
    scorer = RougeScorer(ROUGE_TYPES, tokenizer=tokenizer)
    scores = {name: np.full(completions_SB.shape, np.nan) for name in ROUGE_TYPES}
    for (slot, row), completion in np.ndenumerate(completions_SB):
        if target := str(targets[row] or "").strip():
            for name, score in scorer.score(target, completion).items():
                scores[name][slot, row] = score.fmeasure
    return scores
