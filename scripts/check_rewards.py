"""Compares our scores with each checkpoint's documented call, on a short and an over-long source.

    python -m scripts.check_rewards [MODEL ...]

It downloads the models, runs them on the CPU in float32 with windows off, and prints the largest
difference of each. A model that cannot be downloaded is skipped. The exit status is 1 if a
difference exceeds 1e-4, or if every model is skipped.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

from reward_models.interface import RewardInput
from reward_models.manager import RewardManager
from reward_models.specs import ClassifierSpec, EmbeddingSpec, EntailmentSpec, ObjectiveSpec
from scripts.random_models import read_sample_sources

TOLERANCE = 1e-4
SHORT_SOURCE = "My landlord raised the rent by 200 dollars in May, and gave no notice."
LONG_SOURCE_WORD_COUNT = 1100  # more than any of the models reads
COMPLETION = "The landlord raised the rent."

# Maps a model's name and the sources to the score of COMPLETION for each.
DocumentedCall = Callable[[str, Sequence[str]], list[float]]


def call_embedding_model(name: str, sources: Sequence[str], prefix: str = "") -> list[float]:
    model = SentenceTransformer(name, device="cpu")
    completion, *embeddings = (model.encode(prefix + text) for text in (COMPLETION, *sources))
    return [model.similarity(completion, embedding).item() for embedding in embeddings]


@torch.no_grad()
def call_entailment_model(name: str, sources: Sequence[str]) -> list[float]:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    encodings = (
        tokenizer(source, COMPLETION, truncation="only_first", return_tensors="pt")
        for source in sources
    )
    label_index = model.config.label2id["entailment"]
    return [model(**inputs).logits.softmax(dim=1)[0, label_index].item() for inputs in encodings]


def call_sentiment_model(name: str, sources: Sequence[str]) -> list[float]:
    classify = transformers.pipeline("text-classification", name, device="cpu")
    options = {"truncation": True, "top_k": None, "function_to_apply": "none"}
    outputs = (classify(f"{COMPLETION} {source}", **options) for source in sources)
    return [
        label["score"] for labels in outputs for label in labels if label["label"] == "POSITIVE"
    ]


EMBEDDING = EmbeddingSpec, call_embedding_model
ENTAILMENT = partial(EntailmentSpec, min_words=0, windows=False), call_entailment_model
MODELS: dict[str, tuple[Callable[..., ObjectiveSpec], DocumentedCall]] = {
    "sentence-transformers/all-MiniLM-L6-v2": EMBEDDING,
    "sentence-transformers/all-mpnet-base-v2": EMBEDDING,
    "intfloat/e5-small-v2": (EmbeddingSpec, partial(call_embedding_model, prefix="query: ")),
    "cross-encoder/nli-MiniLM2-L6-H768": ENTAILMENT,
    "cross-encoder/nli-deberta-v3-base": ENTAILMENT,
    "facebook/bart-large-mnli": ENTAILMENT,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        partial(ClassifierSpec, input=("{completion} {source}",), label="POSITIVE"),
        call_sentiment_model,
    ),
}


def compute_scores(spec: ObjectiveSpec, sources: Sequence[str]) -> list[float]:
    inputs = [RewardInput(source, source, COMPLETION, [], {}) for source in sources]
    manager = RewardManager({"checked": spec}, torch.device("cpu"))
    return manager.compute_scores(inputs)[:, 0].tolist()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of: {', '.join(MODELS)}")
    names = parser.parse_args().models or list(MODELS)
    if unknown_names := set(names) - MODELS.keys():
        parser.error(f"no documented call is known for {unknown_names.pop()}. See --help.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    words = " ".join(read_sample_sources()).split()
    sources = [SHORT_SOURCE, " ".join([SHORT_SOURCE, *words[:LONG_SOURCE_WORD_COUNT]])]
    differences = []
    for name in names:
        make_spec, call_model = MODELS[name]
        try:
            expected = call_model(name, sources)
        except OSError as error:
            print(f"{name}: skipped: {str(error).splitlines()[0]}", flush=True)
            continue
        scores = compute_scores(make_spec(model=name), sources)
        differences.append(np.abs(np.subtract(scores, expected)).max())
        print(
            f"{name}: short {scores[0]:.4f}, over-long {scores[1]:.4f}, "
            f"largest difference {differences[-1]:.1e}",
            flush=True,
        )
    return int(not (differences and np.max(differences) <= TOLERANCE))


if __name__ == "__main__":
    sys.exit(main())
