"""Audits the quickstart's candidate reward models on human labels, with the CPU time of each.

    python -m scripts.audit_judges FILE [--rows N] [--only NAME ...]

FILE holds preference pairs or faithfulness labels, as for `align reward audit`. The models are
downloaded, and run on one thread.
"""

import argparse
import time
from collections.abc import Mapping, Sequence
from functools import partial

import torch

from align.cli.options import disable_library_logging
from align.data.labelled import ColumnOverrides, load_labelled_dataset
from reward_models.audit import audit_objectives, format_audit_table
from reward_models.labels import LabelledExample, get_reward_inputs
from reward_models.manager import RewardManager
from reward_models.specs import ClassifierSpec, EmbeddingSpec, EntailmentSpec, ObjectiveSpec

make_entailment_spec = partial(EntailmentSpec, sentences=2, min_words=5)
CANDIDATES: dict[str, ObjectiveSpec] = {
    "minilm": EmbeddingSpec(model="sentence-transformers/all-MiniLM-L6-v2"),
    "e5": EmbeddingSpec(model="intfloat/e5-small-v2", prefix="query: "),
    "msmarco": ClassifierSpec(
        model="cross-encoder/ms-marco-MiniLM-L6-v2", input=("{completion}", "{source}")
    ),
    "nli-minilm": make_entailment_spec(model="cross-encoder/nli-MiniLM2-L6-H768"),
    "nli-deberta": make_entailment_spec(model="cross-encoder/nli-deberta-v3-base"),
    "anli-deberta": make_entailment_spec(model="MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"),
}


def audit_candidates(
    specs: Mapping[str, ObjectiveSpec], examples: Sequence[LabelledExample], dataset_name: str
) -> None:
    for name, spec in specs.items():
        reward_manager = RewardManager({name: spec}, torch.device("cpu"))
        start_time = time.process_time()
        result = audit_objectives(reward_manager, examples, dataset_name)
        seconds = (time.process_time() - start_time) / len(get_reward_inputs(examples))
        print(format_audit_table(result))
        print(f"  {seconds:.3f} core-seconds per completion", flush=True)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("file")
    parser.add_argument("--rows", type=int, metavar="N", help="use only the first N examples")
    parser.add_argument("--only", nargs="+", choices=CANDIDATES, default=list(CANDIDATES))
    arguments = parser.parse_args()
    disable_library_logging()
    torch.set_num_threads(1)
    dataset = load_labelled_dataset(arguments.file, "train", ColumnOverrides())
    specs = {name: CANDIDATES[name] for name in arguments.only}
    audit_candidates(specs, dataset.examples[: arguments.rows], dataset.name)


if __name__ == "__main__":
    main()
