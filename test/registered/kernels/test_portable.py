"""The kernels of GPUs other than Hopper alone pass rule B."""

import pytest

from finback_kernels.gpu import cards
from support.register import register_cuda_ci, run_tests

register_cuda_ci(est_time=120)


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [True, False], ids=["portable", "control"])
def test_rule_b_holds_with_no_cuda_kernel_launched(monkeypatch, portable):
    """The control shows that launches are seen."""
    import torch

    from finback_kernels.gpu import nvrtc
    from registered.unit.worker import test_rounding_rules as rules

    def launch(kernel, *arguments, **options):
        launched.append(kernel)
        plain_launch(kernel, *arguments, **options)

    launched, plain_launch = [], nvrtc.Kernel.launch
    monkeypatch.setattr(nvrtc.Kernel, "launch", launch)
    if portable:
        monkeypatch.setattr(cards, "capability", lambda device: (10, 0))
    elif cards.capability(torch.device("cuda", 0)) != cards.HOPPER:
        pytest.skip("needs Hopper")
    rules.test_rule_b_with_golden_tokens_forced_through_decode("cuda")
    assert bool(launched) != portable


if __name__ == "__main__":
    run_tests(__file__)
