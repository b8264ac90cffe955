"""Networks whose input is a ray."""

from itertools import pairwise

import torch
from torch import Tensor, nn


class CenterRays(nn.Module):
    """Center and scale rays. Raw rays vary so little that an untrained network ignores them."""

    def forward(self, rays_BK: Tensor) -> Tensor:
        return 6 * (rays_BK - 1 / rays_BK.shape[-1])


def build_mlp(*widths: int) -> nn.Sequential:
    """Return linear layers of these widths, input first, with an activation between each two."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


def build_ray_network(objectives: int, outputs: int, width: int, depth: int) -> nn.Sequential:
    """Return an MLP from `rays_BK` to `outputs` features, with `depth` hidden layers."""
    return nn.Sequential(CenterRays(), *build_mlp(objectives, *[width] * depth, outputs))


class ChunkedNetwork(nn.Module):
    """Produce many outputs from a small head, applied once to each chunk's learned embedding."""

    def __init__(self, objectives: int, outputs: int, width: int, depth: int, chunks: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.embed_ray = nn.Sequential(CenterRays(), nn.Linear(objectives, 32, bias=False))
        self.chunk_embeddings = nn.Parameter(torch.randn(chunks, 64))
        self.body = build_mlp(32 + 64, *[width] * depth, -(-outputs // chunks))

    def forward(self, rays_BK: Tensor) -> Tensor:
        rays = self.embed_ray(rays_BK)[:, None].expand(-1, len(self.chunk_embeddings), -1)
        chunks = self.chunk_embeddings.expand(len(rays_BK), -1, -1)
        return self.body(torch.cat([rays, chunks], dim=-1)).flatten(1)[:, : self.outputs]
