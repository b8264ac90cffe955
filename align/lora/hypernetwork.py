"""The hyper route's weights: one network that maps any preference to an adapter."""

import json
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from align.config.schema import LoRAConfig
from align.lora.grid import LoRAGrid
from align.lora.weights import Adapters, LayerSizes, LoRAWeights
from align.pareto.networks import build_ray_network
from align.utils.files import wrap_read_errors

MLP_WIDTH = 32
MLP_DEPTH = 2


class LoRAHypernetwork(nn.Module):
    """ΔW(r) = B · C(r) · A, with A and B shared by all preferences r and an R×R core C per layer.

    A hypernetwork's known failure mode is to ignore its input. So C starts as a diagonal that
    assigns ranks to objectives round-robin and gates each by its objective's weight: the
    endpoints of the front initially share no rank. An MLP learns a residual on that diagonal.
    """

    def __init__(self, layer_sizes: LayerSizes, config: LoRAConfig, objective_count: int) -> None:
        super().__init__()
        self.layer_sizes = dict(layer_sizes)
        self.rank = config.rank
        self.shared = LoRAGrid(layer_sizes, config)
        output_size = len(layer_sizes) * self.rank**2
        self.core_mlp = build_ray_network(objective_count, output_size, MLP_WIDTH, MLP_DEPTH)
        for parameter in self.core_mlp[-1].parameters():
            nn.init.zeros_(parameter)

    def compute_cores(self, preferences_SK: Tensor) -> Tensor:
        """Return `cores_SLRR`, where L indexes the adapted layers."""
        slot_count, objective_count = preferences_SK.shape
        objectives_R = torch.arange(self.rank, device=preferences_SK.device) % objective_count
        gates_S1RR = torch.diag_embed(objective_count * preferences_SK[:, None, objectives_R])
        residuals_SLRR = self.core_mlp(preferences_SK).view(slot_count, -1, self.rank, self.rank)
        # Adam's step is the same size for every entry, so an unscaled update's norm grows with R.
        return gates_S1RR + residuals_SLRR / self.rank

    def forward(self, preferences_SK: Tensor, dtype: torch.dtype) -> Adapters:
        cores = self.compute_cores(preferences_SK).to(dtype).unbind(1)
        layers = zip(self.shared(preferences_SK, dtype).items(), cores, strict=True)
        return {
            name: LoRAWeights(lora_a_1RI.expand(len(preferences_SK), -1, -1), lora_b_1OR @ core_SRR)
            for (name, (lora_a_1RI, lora_b_1OR)), core_SRR in layers
        }

    def get_stored_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters by their keys in format 1, which must not change."""
        factors = {f"shared.{key}": p for key, p in self.shared.get_stored_parameters().items()}
        return factors | dict(self.core_mlp.named_parameters(prefix="cores"))

    def save(self, path: Path) -> None:
        tensors = {key: p.detach() for key, p in self.get_stored_parameters().items()}
        save_file(tensors, path, {"sizes": json.dumps(self.layer_sizes)})

    @classmethod
    def load(cls, path: Path, config: LoRAConfig, objective_count: int) -> Self:
        with wrap_read_errors(path), safe_open(path, "pt") as file:
            network = cls(json.loads(file.metadata()["sizes"]), config, objective_count)
        tensors = load_file(path)
        keys = {parameter: key for key, parameter in network.get_stored_parameters().items()}
        network.load_state_dict({name: tensors[keys[p]] for name, p in network.named_parameters()})
        return network.requires_grad_(False)
