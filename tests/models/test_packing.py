import numpy as np
import pytest

from align.models.packing import pack_sequences, split_by_token_budget


@pytest.mark.parametrize("seed", range(20))
def test_unpacking_returns_every_token_at_its_position(seed):
    rng = np.random.default_rng(seed)
    tokens = rng.integers(1, 9, (2, 3, 7))
    lengths = rng.integers(0, 8, (2, 3))
    tokens[:, :, : seed % 4] = 5
    prefix_lengths = rng.integers(0, 9, 3) if seed % 2 else None
    packed = pack_sequences(tokens, lengths, prefix_lengths)
    mask = np.arange(7) < lengths[..., None]
    index = packed.gather_index_NQ.reshape(3, 2, 7).swapaxes(0, 1)
    positions = np.arange(7) + (0 if prefix_lengths is None else prefix_lengths[:, None])

    assert (packed.tokens_ST.ravel()[index] == tokens)[mask].all()
    assert (packed.positions_ST.ravel()[index] == positions)[mask].all()
    assert (packed.gather_index_NQ.ravel()[packed.scatter_index_ST.ravel()[index]] == index)[
        mask
    ].all()


@pytest.mark.parametrize("seed", range(20))
def test_slices_cover_the_items_in_order_within_the_budget(seed):
    rng = np.random.default_rng(seed)
    costs = rng.integers(0, 30, rng.integers(1, 20))
    budget = int(rng.integers(1, 100))
    slices = list(split_by_token_budget(costs, budget))

    assert [i for part in slices for i in range(len(costs))[part]] == list(range(len(costs)))
    assert all(costs[part].sum() <= budget or len(costs[part]) == 1 for part in slices)
