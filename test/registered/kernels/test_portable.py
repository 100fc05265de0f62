"""The kernels that other cards are given pass rule B, on a Hopper card that stands in for them."""

import pytest
import torch

from finback_kernels.gpu import cards
from support.cards import WITHOUT_WGMMA
from support.programs import report_of
from support.register import register_cuda_ci, run_tests

register_cuda_ci(est_time=300)


@pytest.mark.gpu
@pytest.mark.parametrize("number", [80, 89, 100, 120])
def test_rule_b_holds_with_another_cards_kernels(number):
    if cards.capability(torch.device("cuda", 0)) != cards.HOPPER:
        pytest.skip("needs Hopper")
    report = report_of("stand_in", str(number))
    files = {name for name in report["kernels"] if name.endswith(".cu")}
    assert "scaled_gemm" in report["kernels"] and files <= WITHOUT_WGMMA
    assert ("indexer_select.cu" in files) == bool(files) == (number > 90)


if __name__ == "__main__":
    run_tests(__file__)
