"""Train a Pareto front of LoRA adapters in one PPO run.

A tensor's name ends in its axes. A module's docstring defines any further ones.

    S  slots                B  prompts       T  tokens          K  objectives
    R  LoRA rank            I  features in   O  features out    W  hidden size
    V  vocabulary           P  parameters    C  channels: the K scores, then the cost
"""

lazy from align.api.adapters import export, load
lazy from align.api.evaluation import Evaluation, evaluate
lazy from align.api.run import Run
lazy from align.api.selection import SelectedPoint, select
lazy from align.api.training import train
lazy from align.errors import UserError
lazy from align.training.callbacks import Callback, TrainingProgress

__all__ = [
    "Callback",
    "Evaluation",
    "Run",
    "SelectedPoint",
    "TrainingProgress",
    "UserError",
    "evaluate",
    "export",
    "load",
    "select",
    "train",
]
