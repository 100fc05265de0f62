import pytest
import torch

from finback_kernels.sampling.masking import MASKED, mask_logits
from support.kernels import to_device
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=5)
register_cuda_ci(est_time=10)


@pytest.mark.parametrize("vocab_size", [1024, 2051, pytest.param(129_280, marks=pytest.mark.gpu)])
def test_only_forbidden_finite_logits_change(kernel_device, vocab_size):
    logits = torch.randn(4, vocab_size)
    logits[0, :64], logits[0, 64:128] = torch.nan, -torch.inf
    masks = torch.randint(-(2**31), 2**31, (2, -(-vocab_size // 32)), dtype=torch.int32)
    indices = torch.tensor([1, -1, 0, 1], dtype=torch.int32)
    expected = mask_logits.twin(logits, masks, indices)
    words = masks[0].tolist()
    assert (expected[2] != MASKED).tolist() == [bool(words[at // 32] >> at % 32 & 1) for at in range(vocab_size)]
    assert expected[1].equal(logits[1]) and not expected[0, :128].isfinite().any()
    actual = mask_logits.kernel(*to_device((logits, masks, indices), kernel_device))
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


if __name__ == "__main__":
    run_tests(__file__)
