import pytest
import torch

from finback.parallel.host_memory import pin
from finback_kernels.engram.ngrams import Hasher, engram_gather, engram_update
from finback_kernels.formats import Format, Records
from support.far import far_pools, first_far_row
from support.kernels import assert_rows_close, to_device
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=10)
register_cuda_ci(est_time=60)

gpu = pytest.mark.gpu
MULTIPLIERS = [76632096046245, 4839876093313, 35959672319349, 73987337458391]
PRIMES = [n for n in range(101, 300) if all(n % divisor for divisor in range(2, 18))]


def gather_arguments(num_sizes, num_heads, width, dtype, format=Format.Q8):
    primes = torch.tensor(PRIMES[: num_sizes * num_heads])
    offsets = (primes.cumsum(0) - primes).view(num_sizes, -1)
    classes = torch.randint(99092, (500,), dtype=torch.int32)
    hasher = Hasher(classes, 2, torch.tensor(MULTIPLIERS[: num_sizes + 1]), primes.view_as(offsets), offsets)
    ids = torch.cat([torch.full((num_sizes,), -1), torch.randint(500, (7,))]).int().unfold(0, num_sizes + 1, 1).flip(1)
    num_rows = int(primes.sum())
    table = format.allocate(num_rows, width, dtype, torch.device("cpu"))
    values = torch.randn(num_rows, width // 32, 32) * 2.0 ** torch.randint(-6, 6, (num_rows, width // 32, 1))
    format.write(table, torch.arange(num_rows), values.flatten(1), True)
    return ids[:, 0].contiguous(), ids[:, 1:].contiguous(), hasher, table


@pytest.mark.parametrize(
    ("num_sizes", "num_heads", "width", "table_dtype", "dtype"),
    [
        (3, 8, 256, torch.bfloat16, torch.bfloat16),
        (2, 3, 96, torch.bfloat16, torch.float32),
        (3, 4, 64, torch.float32, torch.float32),
    ],
)
def test_gather_is_exact(kernel_device, num_sizes, num_heads, width, table_dtype, dtype):
    arguments = gather_arguments(num_sizes, num_heads, width, table_dtype)
    actual = engram_gather.kernel(*to_device(arguments, kernel_device), dtype)
    assert torch.equal(actual.cpu(), engram_gather.twin(*arguments, dtype))


@pytest.mark.parametrize("width", [256, 96])
@pytest.mark.parametrize("on_host", [False, pytest.param(True, marks=gpu)], ids=["device", "pinned"])
def test_gather_of_mxfp4_rows_is_exact(kernel_device, width, on_host):
    *indices, table = gather_arguments(2, 3, width, torch.bfloat16, Format.Q4I)
    is_pinned = on_host and kernel_device.type == "cuda"
    placed = Records(*(part.pin_memory() for part in table)) if is_pinned else to_device(table, kernel_device)
    actual = engram_gather.kernel(*to_device(indices, kernel_device), placed, torch.bfloat16)
    assert actual.shape[1] == 6 * width and torch.equal(actual.cpu(), engram_gather.twin(*indices, table, actual.dtype))


def test_the_gathers_of_a_table_s_shares_add_up(kernel_device):
    ids, history, hasher, table = gather_arguments(3, 8, 256, torch.bfloat16)
    total = 0
    for rows in (slice(0, 1000), slice(1000, None)):
        share = ids, history, hasher._replace(offsets=hasher.offsets - rows.start), Records(*(p[rows] for p in table))
        actual = engram_gather.kernel(*to_device(share, kernel_device), torch.bfloat16).cpu()
        assert torch.equal(actual, engram_gather.twin(*share, torch.bfloat16))
        total += actual
    assert torch.equal(total, engram_gather.twin(ids, history, hasher, table, torch.bfloat16))


@gpu
def test_gather_from_pinned_host_memory(kernel_device):
    *indices, table = gather_arguments(3, 8, 256, torch.bfloat16)
    pinned = Records(*(part.pin_memory() if kernel_device.type == "cuda" else part for part in table))
    actual = engram_gather.kernel(*to_device(indices, kernel_device), pinned, torch.bfloat16)
    assert torch.equal(actual.cpu(), engram_gather.twin(*indices, table, torch.bfloat16))


@pytest.mark.parametrize("on_host", [False, pytest.param(True, marks=gpu)], ids=["device", "pinned"])
def test_gather_beyond_four_gibibytes(kernel_device, on_host):
    token_ids, history, hasher, table = gather_arguments(3, 8, 256, torch.bfloat16)
    first = first_far_row(table.codes, kernel_device)
    far = far_pools(table, first, torch.device("cpu") if on_host else kernel_device)
    if on_host and kernel_device.type == "cuda":
        far = Records(*map(pin, far))
    indices = to_device((token_ids, history, hasher._replace(offsets=hasher.offsets + first)), kernel_device)
    actual = engram_gather.kernel(*indices, far, torch.bfloat16)
    assert torch.equal(actual.cpu(), engram_gather.twin(token_ids, history, hasher, table, torch.bfloat16))


@pytest.mark.parametrize(("num_streams", "width"), [(4, 5120), (3, 96)])
def test_update(kernel_device, num_streams, width):
    values = (torch.randn(5, num_streams, width) * 2.0 ** torch.randint(-3, 3, (5, num_streams, 1))).bfloat16()
    values[0] = 0
    arguments = (values, torch.randn(5, (num_streams + 1) * width).bfloat16(), torch.randn(num_streams, width), 1e-20)
    actual = engram_update.kernel(*to_device(arguments, kernel_device))
    assert_rows_close(actual, engram_update.twin(*arguments), 2e-3)
    marks = torch.arange(5)[:, None] % 2 == 1
    spared = engram_update.kernel(*to_device((*arguments, marks), kernel_device))
    assert torch.equal(spared.cpu(), torch.where(marks[..., None], values, actual.cpu()))


if __name__ == "__main__":
    run_tests(__file__)
