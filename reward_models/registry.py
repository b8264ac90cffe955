"""The class that implements each `type` of objective in specs.py."""

from collections.abc import Callable
from typing import Any

import torch

from reward_models.classifier import ClassifierReward
from reward_models.embedding import create_embedding_reward
from reward_models.entailment import EntailmentReward
from reward_models.http import HttpReward
from reward_models.interface import Reward
from reward_models.judge import JudgeReward
from reward_models.python import PythonReward

REWARD_TYPES: dict[str, Callable[[Any, torch.device, torch.dtype], Reward]] = {
    "classifier": ClassifierReward,
    "entailment": EntailmentReward,
    "embedding": create_embedding_reward,
    "python": PythonReward,
    "http": HttpReward,
    "judge": JudgeReward,
}
