"""`type: entailment`: the probability that the source entails the completion."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from align.utils.words import UNSPACED_LETTER, split_words
from reward_models.classifier import ClassifierReward
from reward_models.interface import ModelReward, RewardInput
from reward_models.model_runner import TokenBatches
from reward_models.specs import ClassifierSpec, EntailmentSpec, ModelSpec

MIN_WORD_LENGTH = 4
STEM_LENGTH = 5
HANGUL_SYLLABLES = re.compile("[가-힣]+")


def extract_content_words(text: str) -> set[str]:
    """Return the numbers, the stems of long words, and each letter of a script without spaces."""
    # A Hangul syllable is two or three letters.
    text = HANGUL_SYLLABLES.sub(lambda match: unicodedata.normalize("NFD", match[0]), text)
    return {
        word[:STEM_LENGTH]
        for word in split_words(re.sub(r"\d+", r" \g<0> ", text.casefold()))
        if len(word) >= MIN_WORD_LENGTH or word.isdecimal() or UNSPACED_LETTER.match(word)
    }


class Segmenter(NamedTuple):
    sentence_boundary: str
    extract_words: Callable[[str], set[str]]


SEGMENTER = Segmenter(r"(?<=[.!?।؟])\s+|(?<=[。！？])\s*|\n+", extract_content_words)
LEGACY_SEGMENTER = Segmenter(
    r"(?<=[.!?])\s+|\n+",
    lambda text: {word[:5] for word in re.findall(r"\d+|[^\W\d_]{4,}", text.casefold())},
)


def compute_overlap_factor(
    completion_words: set[str], source_words: set[str], min_words: int
) -> float:
    """Return a score multiplier in [0, 1], from the content words shared with the source.

    Every source entails "Someone has a question", so entailment alone favours empty statements.
    """
    required_count = min(min_words, len(source_words))
    overlap_count = len(completion_words & source_words)
    return min(1.0, overlap_count / required_count) if required_count else 1.0


def select_premise_sentences(
    reward_input: RewardInput, max_sentences: int, segmenter: Segmenter = SEGMENTER
) -> str:
    """Return the source sentences that best cover the completion's content words, in order.

    A model that was trained on sentence pairs ignores most of a long premise.
    """
    sentences = re.split(segmenter.sentence_boundary, reward_input.source)
    sentence_words = [segmenter.extract_words(sentence) for sentence in sentences]
    uncovered_words = segmenter.extract_words(reward_input.completion)
    indices: list[int] = []
    while len(indices) < max_sentences and any(
        gains := [len(words & uncovered_words) for words in sentence_words]
    ):
        indices.append(gains.index(max(gains)))
        uncovered_words = uncovered_words - sentence_words[indices[-1]]
    return " ".join(sentences[index] for index in sorted(indices)) or reward_input.source


class EntailmentInputs(NamedTuple):
    batches: TokenBatches  # of every input's windows
    window_counts: list[int]
    overlap_factors_N: Tensor


class EntailmentReward(ModelReward):
    def __init__(self, spec: EntailmentSpec, device: torch.device, dtype: torch.dtype) -> None:
        self.spec = spec
        classifier_spec = ClassifierSpec(
            **spec.model_dump(include=set(ModelSpec.model_fields)),
            input=("{source}", "{completion}"),  # premise, hypothesis
            label=spec.label,
            probability=True,
        )
        self.classifier = ClassifierReward(classifier_spec, device, dtype)
        self.max_tokens = self.classifier.max_tokens
        self.uses_windows = spec.windows

    def prepare_inputs(self, inputs: Sequence[RewardInput]) -> EntailmentInputs:
        segmenter = LEGACY_SEGMENTER if self.spec.legacy_scoring else SEGMENTER
        extract_words = cache(segmenter.extract_words)  # all slots share each source
        segmenter = segmenter._replace(extract_words=extract_words)
        overlap_factors = [
            compute_overlap_factor(
                extract_words(item.completion), extract_words(item.source), self.spec.min_words
            )
            for item in inputs
        ]
        if max_sentences := self.spec.sentences:
            inputs = [
                item._replace(source=select_premise_sentences(item, max_sentences, segmenter))
                for item in inputs
            ]
        if self.uses_windows:
            encoding, window_counts = self.classifier.formatter.encode_windows(inputs)
            long_input_count = sum(count > 1 for count in window_counts)
        else:
            encoding, long_input_count = self.classifier.formatter.encode_inputs(inputs)
            window_counts = [1] * len(inputs)
        self.record_inputs(len(inputs), long_input_count)
        batches = self.classifier.runner.make_batches(encoding)
        return EntailmentInputs(batches, window_counts, torch.tensor(overlap_factors))

    def compute_scores(self, inputs: EntailmentInputs) -> Tensor:
        """A source entails the completion if any of its windows does."""
        window_scores = self.classifier.compute_scores(inputs.batches).cpu()
        scores = [scores.max() for scores in window_scores.split(inputs.window_counts)]
        return torch.stack(scores) * inputs.overlap_factors_N

    def decode_inputs(self, reward_input: RewardInput) -> list[str]:
        return self.classifier.runner.decode_batches(self.prepare_inputs([reward_input]).batches)
