"""The vector value function: for each token, the expected return of each of the C channels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from align.config.schema import Config
from align.pareto.networks import CenterRays

MLP_WIDTH = 128
# Adam moves every weight by about the learning rate, so a layer's output moves in proportion to
# its fan-in. Scaling by INPUT_GAIN / hidden_size lets one learning rate suit any model width.
INPUT_GAIN = 16


class Critic(nn.Module):
    """A two-layer MLP on the policy's detached hidden states.

    It starts with one set of weights. These are either replicated for each slot or, with
    `reads_preference`, shared by all slots and conditioned on the preference.
    """

    def __init__(self, hidden_size: int, objective_count: int, reads_preference: bool) -> None:
        super().__init__()
        channel_count = objective_count + 1
        self.input_weight_SWH = nn.Parameter(
            torch.randn(1, hidden_size, MLP_WIDTH) * hidden_size**0.5 / INPUT_GAIN
        )
        self.input_bias_S1H = nn.Parameter(torch.zeros(1, 1, MLP_WIDTH))
        # Not zeros: the initial KL is rounding error, which Adam would normalize to a full step.
        self.output_weight_SHC = nn.Parameter(torch.randn(1, MLP_WIDTH, channel_count) / MLP_WIDTH)
        self.output_bias_S1C = nn.Parameter(torch.zeros(1, 1, channel_count))
        self.preference_embedding = (
            nn.Sequential(CenterRays(), nn.Linear(objective_count, MLP_WIDTH, bias=False))
            if reads_preference
            else None
        )

    def get_stored_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters by their keys in format 1, which must not change."""
        embedding = self.preference_embedding
        return {
            "first_SWH": self.input_weight_SWH,
            "first_bias_S1H": self.input_bias_S1H,
            "last_SHC": self.output_weight_SHC,
            "last_bias_S1C": self.output_bias_S1C,
        } | (dict(embedding.named_parameters(prefix="ray")) if embedding else {})

    def forward(self, hidden_SBTW: Tensor, preferences_SK: Tensor) -> Tensor:
        hidden_size = hidden_SBTW.shape[-1]
        inputs_SNW = F.layer_norm(hidden_SBTW.flatten(1, 2).float(), (hidden_size,))
        embedding = self.preference_embedding
        bias_S1H = self.input_bias_S1H + (embedding(preferences_SK)[:, None] if embedding else 0)
        projected_SNH = inputs_SNW @ self.input_weight_SWH * (INPUT_GAIN / hidden_size)
        features_SNH = F.gelu(projected_SNH + bias_S1H)
        values_SNC = features_SNH @ self.output_weight_SHC + self.output_bias_S1C
        return values_SNC.unflatten(1, hidden_SBTW.shape[1:3])


def create_critic(config: Config, hidden_size: int, reads_preference: bool) -> Critic | None:
    """Return None if `ppo.advantage` needs no critic."""
    if config.ppo.advantage == "rloo":
        return None
    return Critic(hidden_size, len(config.objectives), reads_preference)
