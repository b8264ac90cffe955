"""The grid route's weights: independent LoRA factors for each slot."""

import torch
from torch import Tensor, nn

from align.config.schema import LoRAConfig
from align.lora.weights import Adapters, LayerSizes, LoRAWeights


class LoRAGrid(nn.Module):
    """Starts as one slot with a zero update.

    A slot's factors of all layers are flattened into one row of length P, so gradient clipping,
    Adam, handover and all-reduce each take one operation per factor.
    """

    def __init__(self, layer_sizes: LayerSizes, config: LoRAConfig) -> None:
        super().__init__()
        self.layer_names = list(layer_sizes)
        self.rank = config.rank
        self.scale = config.alpha / config.rank
        lora_a_factors = [
            torch.empty(self.rank * in_features).uniform_(-(in_features**-0.5), in_features**-0.5)
            for in_features, _ in layer_sizes.values()
        ]
        self.lora_a_sizes = [len(factor) for factor in lora_a_factors]
        self.lora_b_sizes = [self.rank * out_features for _, out_features in layer_sizes.values()]
        self.lora_a_SP = nn.Parameter(torch.cat(lora_a_factors)[None])
        self.lora_b_SP = nn.Parameter(torch.zeros(1, sum(self.lora_b_sizes)))

    def get_stored_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters by their keys in format 1, which must not change."""
        return {"downs_SP": self.lora_a_SP, "ups_SP": self.lora_b_SP}

    def forward(self, preferences_SK: Tensor, dtype: torch.dtype) -> Adapters:
        """Return the slots' adapters, which do not depend on `preferences_SK`."""
        lora_a_factors = self.lora_a_SP.to(dtype).split(self.lora_a_sizes, dim=1)
        lora_b_factors = (self.scale * self.lora_b_SP).to(dtype).split(self.lora_b_sizes, dim=1)
        layers = zip(self.layer_names, lora_a_factors, lora_b_factors, strict=True)
        return {
            name: LoRAWeights(
                lora_a.unflatten(1, (self.rank, -1)), lora_b.unflatten(1, (-1, self.rank))
            )
            for name, lora_a, lora_b in layers
        }

    @torch.no_grad()
    def copy_mixtures(self, adapters: Adapters, weights_SA: Tensor) -> None:
        """Set each slot's factors to a weighted sum of those of the A slots of `adapters`."""
        lora_a_AP, lora_b_AP = (
            torch.cat([factor.flatten(1) for factor in factors], dim=1)
            for factors in zip(*(adapters[name] for name in self.layer_names), strict=True)
        )
        self.lora_a_SP.copy_(weights_SA @ lora_a_AP)
        self.lora_b_SP.copy_(weights_SA @ lora_b_AP / self.scale)
