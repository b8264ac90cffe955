"""The schema of fingerprint.json: what identifies a run's data, base weights and rewards."""

import hashlib
from pathlib import Path

from align.config.schema import ModelConfig
from align.data.readers import Row
from align.run.records import NullableFloat, StoredRecord
from reward_models.interface import Message, RewardInput

BLOCK_BYTES = 4096
MAX_BLOCKS_PER_FILE = 4096  # hashing all of a large model would delay every start


class ScoredCompletion(StoredRecord):
    row: int  # an index into the training examples
    prompt: str
    source: str
    completion: str
    completion_ids: list[int]
    scores: list[NullableFloat]  # in the order of the objectives
    messages: list[Message] | None = None
    is_conversational: bool = False

    def to_reward_input(self, columns: Row) -> RewardInput:
        return RewardInput(columns=columns, **self.model_dump(exclude={"row", "scores"}))


class Fingerprint(StoredRecord):
    data_digest: str
    weight_digests: dict[str, str]  # by setting, for those that name a local directory
    batches: list[list[ScoredCompletion]]  # the first calls of the rewards, in calibration
    score_units: list[float]  # each objective's standard deviation or, if that is 0, its scale
    is_float32: bool
    max_steps: int  # of the rewards' `trainer_state`

    def find_changed_weights(self, config: ModelConfig) -> list[str]:
        """Return the settings whose local weights differ from those of training."""
        digests = compute_weight_digests(config).items()
        return [key for key, digest in digests if self.weight_digests.get(key, digest) != digest]


def compute_weight_digests(config: ModelConfig) -> dict[str, str]:
    """Hash evenly spaced blocks of the weight files of a local model and adapter."""
    digests = {}
    for key, name in (("model.name", config.name), ("model.adapter", config.adapter)):
        if not name or not Path(name).is_dir():
            continue
        hasher = hashlib.sha256()
        for path in sorted(Path(name).glob("*.safetensors")) or sorted(Path(name).glob("*.bin")):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(BLOCK_BYTES, size // MAX_BLOCKS_PER_FILE)):
                    file.seek(offset)
                    hasher.update(file.read(BLOCK_BYTES))
        digests[key] = hasher.hexdigest()
    return digests
