import torch

from align.models.attention import BiasBuilder, SharedPrefix


def parse_bias(*rows):
    """Return `bias_N1QM` from a string for each row: a word for each query, with 1 for visible."""
    mask_NQM = torch.tensor([[[c == "1" for c in query] for query in row.split()] for row in rows])
    return torch.where(mask_NQM, 0.0, -torch.inf)[:, None]


def test_causal_bias_masks_later_columns_for_each_query_group():
    builder = BiasBuilder([(2, 0)], torch.bfloat16)
    bias_N1QM = builder.make_causal_biases(torch.tensor([[0, 1], [2, 3]]), 5)[2, 0]
    expected = parse_bias("10000 11000 10000 11000", "11100 11110 11100 11110")

    torch.testing.assert_close(bias_N1QM, expected.bfloat16(), atol=0, rtol=0)


def test_causal_bias_masks_prefix_padding_and_other_sequences():
    # Three prefix columns, then two interleaved sequences of two tokens.
    prefix = SharedPrefix(torch.tensor([3, 1, 0]), torch.tensor([-1, -1, -1, 0, 1, 0, 1]))
    builder = BiasBuilder([(1, 0), (1, 2)], torch.float32)
    biases = builder.make_causal_biases(torch.tensor([[3, 4, 5, 6]]), 7, prefix)
    expected = parse_bias(
        "1111000 1110100 1111010 1110101",
        "1001000 1000100 1001010 1000101",
        "0001000 0000100 0001010 0000101",
    )
    expected_in_window = parse_bias(
        "0011000 0010100 0001010 0000101",
        "1001000 1000100 0001010 0000101",
        "0001000 0000100 0001010 0000101",
    )

    torch.testing.assert_close(biases[1, 0], expected, atol=0, rtol=0)
    torch.testing.assert_close(biases[1, 2], expected_in_window, atol=0, rtol=0)
