"""The adapters of a finished front: for one preference, or for a batch with one per request.

Both routes have the form ΔW(r) = B · core(r) · A, with factors A and B that all preferences share.
So a request's preference costs a small core, and no weights are built, cached or merged for it.

N is a row of the batch. `rows_T` gives each packed token's row.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from align.config.schema import Config
from align.lora.hypernetwork import LoRAHypernetwork
from align.lora.interpolation import compute_interpolation_weights, interpolate_adapters
from align.lora.weights import Adapters, LoRAUpdate, LoRAWeights, cast_adapters, sum_adapters

RankRange = tuple[int, int] | None
"""The range of ranks outside which a batch's cores are 0, or None for all ranks."""


class AdapterProvider(Protocol):
    def build_adapter(self, preference_K: NDArray) -> Adapters:
        """Return what training adds to the reference policy at `preference_K`, in float32."""

    def load_shared_factors(self, like: Tensor) -> None:
        """Put A and B on the device, and in the dtype, of `like`. `make_updates` needs them."""

    def compute_core(self, preference_K: NDArray | None) -> Tensor:
        """The core of None is 0, which gives the reference policy."""

    def get_rank_range(self, cores: Tensor) -> RankRange: ...

    def make_updates(
        self, cores: Tensor, rows_T: Tensor, rank_range: RankRange
    ) -> Mapping[str, LoRAUpdate]:
        """Return each layer's update, which applies `cores[rows_T[t]]` to token t."""


class DiagonalCoreUpdate(NamedTuple):
    lora_a_IR: Tensor
    lora_b_1RO: Tensor
    cores_TR: Tensor
    slot_count: int = 1

    def add_to(self, outputs_STO: Tensor, inputs_STI: Tensor) -> None:
        outputs_STO.baddbmm_((inputs_STI @ self.lora_a_IR).mul_(self.cores_TR), self.lora_b_1RO)


class GridAdapterProvider:
    """The factors concatenate the slots' ranks. The core is a diagonal of interpolation weights."""

    def __init__(
        self, load_slot_adapter: Callable[[int], Adapters], slots_SK: NDArray, rank: int
    ) -> None:
        self.load_slot_adapter = load_slot_adapter
        self.slots_SK = slots_SK
        self.rank = rank
        self.factors_by_range: dict[RankRange, dict[str, tuple[Tensor, Tensor]]] = {}

    def build_adapter(self, preference_K: NDArray) -> Adapters:
        weights_S = compute_interpolation_weights(self.slots_SK, preference_K)
        (slots,) = weights_S.nonzero()
        adapters = [self.load_slot_adapter(slot) for slot in slots.tolist()]
        return interpolate_adapters(adapters, weights_S[slots].tolist())

    def load_shared_factors(self, like: Tensor) -> None:
        adapters = [self.load_slot_adapter(slot) for slot in range(len(self.slots_SK))]
        factors = {
            name: (lora_a_1RI[0].T, lora_b_1OR.mT.contiguous())
            for name, (lora_a_1RI, lora_b_1OR) in cast_adapters(
                sum_adapters(adapters), like
            ).items()
        }
        self.factors_by_range = {None: factors}

    def compute_core(self, preference_K: NDArray | None) -> Tensor:
        if preference_K is None:
            return torch.zeros(len(self.slots_SK) * self.rank)
        weights_S = torch.from_numpy(compute_interpolation_weights(self.slots_SK, preference_K))
        return weights_S.float().repeat_interleave(self.rank)

    def get_rank_range(self, cores: Tensor) -> RankRange:
        """With this range, a single request reads the factors of two slots, not of all."""
        nonzero_ranks = cores.any(dim=0).nonzero()[:, 0].tolist() or [0]
        return nonzero_ranks[0], nonzero_ranks[-1] + 1

    def make_updates(
        self, cores: Tensor, rows_T: Tensor, rank_range: RankRange
    ) -> Mapping[str, LoRAUpdate]:
        ranks = slice(*rank_range or (None,))
        if rank_range not in self.factors_by_range:  # views, at most one set per pair of slots
            self.factors_by_range[rank_range] = {
                name: (lora_a_IR[:, ranks], lora_b_1RO[:, ranks])
                for name, (lora_a_IR, lora_b_1RO) in self.factors_by_range[None].items()
            }
        cores_TR = cores[rows_T, ranks]
        return {
            name: DiagonalCoreUpdate(*factors, cores_TR)
            for name, factors in self.factors_by_range[rank_range].items()
        }


class DenseCoreUpdate(NamedTuple):
    factors: LoRAWeights
    cores_NRR: Tensor
    rows_T: Tensor
    slot_count: int = 1

    def add_to(self, outputs_STO: Tensor, inputs_STI: Tensor) -> None:
        projected_TR1 = (inputs_STI @ self.factors.lora_a_SRI.mT).permute(1, 2, 0)
        mixed_1TR = (self.cores_NRR[self.rows_T] @ projected_TR1).permute(2, 0, 1)
        outputs_STO.baddbmm_(mixed_1TR, self.factors.lora_b_SOR.mT)


class HyperAdapterProvider:
    def __init__(self, hypernetwork: LoRAHypernetwork) -> None:
        self.hypernetwork = hypernetwork
        self.factors: Adapters = {}

    def build_adapter(self, preference_K: NDArray) -> Adapters:
        preferences_1K = torch.tensor(preference_K, dtype=torch.float32)[None]
        return self.hypernetwork(preferences_1K, torch.float32)

    def load_shared_factors(self, like: Tensor) -> None:
        self.factors = cast_adapters(self.hypernetwork.shared(torch.empty(0), torch.float32), like)

    def compute_core(self, preference_K: NDArray | None) -> Tensor:
        if preference_K is None:
            rank = self.hypernetwork.rank
            return torch.zeros(len(self.hypernetwork.layer_sizes), rank, rank)
        return self.hypernetwork.compute_cores(torch.from_numpy(preference_K).float()[None])[0]

    def get_rank_range(self, cores: Tensor) -> RankRange:
        return None

    def make_updates(
        self, cores: Tensor, rows_T: Tensor, rank_range: RankRange
    ) -> Mapping[str, LoRAUpdate]:
        layers = zip(self.factors.items(), cores.unbind(1), strict=True)
        return {
            name: DenseCoreUpdate(lora, cores_NRR, rows_T) for (name, lora), cores_NRR in layers
        }


def load_adapter_provider(
    config: Config,
    slots_SK: NDArray,
    load_slot_adapter: Callable[[int], Adapters],
    hypernetwork_path: Path,
) -> AdapterProvider:
    """Return the provider for `config.front.route`. No other reader of a finished run checks it."""
    if config.front.route == "hyper":
        hypernetwork = LoRAHypernetwork.load(hypernetwork_path, config.lora, slots_SK.shape[1])
        return HyperAdapterProvider(hypernetwork)
    return GridAdapterProvider(load_slot_adapter, slots_SK, config.lora.rank)
