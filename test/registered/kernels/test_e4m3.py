"""The E4M3 conversions of cards without instructions for them give torch's bits."""

import pytest
import torch

from finback_kernels.formats import from_e4m3, to_e4m3
from support.register import register_cpu_ci, register_cuda_ci, run_tests

triton = pytest.importorskip("triton")
tl = triton.language

from finback_kernels.gpu.e4m3 import decode_by_bits, encode_by_bits  # noqa: E402

register_cpu_ci(est_time=2)
register_cuda_ci(est_time=5)


@triton.jit
def convert_kernel(x, out, CONVERT: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + at, CONVERT(tl.load(x + at)))


def converted(function, x, dtype, device):
    out = torch.empty(len(x), dtype=dtype, device=device)
    convert_kernel[(len(x) // 256,)](x.to(device), out, function)
    return out.cpu()


def test_every_code_is_decoded(kernel_device):
    codes = torch.arange(256, dtype=torch.uint8)
    actual, expected = converted(decode_by_bits, codes, torch.float32, kernel_device), from_e4m3(codes)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit()[~expected.isnan()], expected.signbit()[~expected.isnan()])


def test_values_ties_and_their_neighbours_are_encoded(kernel_device):
    values = torch.cat([from_e4m3(torch.arange(127, dtype=torch.uint8)), torch.tensor([480.0])])
    ties = torch.cat([(values[1:] + values[:-1]) / 2, torch.tensor([torch.inf])])
    x = torch.cat([values, ties, *(ties.nextafter(torch.tensor(side)) for side in (0.0, torch.inf))])
    x = torch.cat([x, -x, torch.randn(1023) * 2.0 ** torch.randint(-14, 12, (1023,)), torch.tensor([torch.nan])])
    assert torch.equal(converted(encode_by_bits, x, torch.uint8, kernel_device), to_e4m3(x))


if __name__ == "__main__":
    run_tests(__file__)
