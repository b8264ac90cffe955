import pytest
import torch

from align.exporter import regression
from tests.utils import make_policy, make_random_adapters


@pytest.mark.parametrize("max_block_width", [2048, 25])
def test_refitted_factor_is_inactive_on_prompts_and_unchanged_on_completions(
    tiny_model, monkeypatch, max_block_width
):
    monkeypatch.setattr(regression, "MAX_BLOCK_WIDTH", max_block_width)
    policy = make_policy(tiny_model, "response")
    name, teacher = next(iter(make_random_adapters(policy, slots=1).items()))
    width = teacher.lora_a_SRI.shape[2]
    # The inputs span two orthogonal subspaces, which do not align with the features.
    basis_II = torch.eye(width) + torch.eye(width).roll(1, 0) * (torch.arange(width) % 2 == 0)
    completions_TI = basis_II.T[0:8:2]
    prompts_TI = completions_TI * (-1) ** torch.arange(width)
    fit = regression.AdapterRegression(policy, {name: teacher})
    with fit.record_prompts():
        policy.model.linears[name](prompts_TI)
    with fit.record_completions(len(completions_TI)):
        policy.model.linears[name](completions_TI)
    actual_IR, original_IR = fit.build_adapter()[name].lora_a_SRI[0].T, teacher.lora_a_SRI[0].T

    assert (prompts_TI @ actual_IR).norm() < 0.1 * (prompts_TI @ original_IR).norm()
    torch.testing.assert_close(
        completions_TI @ actual_IR, completions_TI @ original_IR, atol=0.02, rtol=0
    )
