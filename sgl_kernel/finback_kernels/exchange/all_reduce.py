"""Our own all-reduce, over symmetric memory. Every rank of the group must make each call, idle or not."""

from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from finback_kernels.exchange.peers import Peers
from finback_kernels.op import any_dtype_op

CHUNK_BYTES, RUN_BYTES = 16, 256  # a thread's share, and what goes to one owner in a piece
# Times the ranks: eight of V4.1's tokens at TP8. Beyond that, sending to all costs more than a second hop.
_ONE_SHOT_BYTES = 640 * 1024
_BYTES_IN_FLIGHT = 2 * 2**20  # of a two-shot call: what NVLink carries in the time of both hops


def one_shot_bytes(num_ranks: int) -> int:
    """The largest tensor that takes one hop."""
    return _ONE_SHOT_BYTES // num_ranks // RUN_BYTES * RUN_BYTES


def two_shot_bytes(num_ranks: int) -> int:
    """What a rank owns of the bytes that are in flight."""
    return _BYTES_IN_FLIGHT // num_ranks // RUN_BYTES * RUN_BYTES


def mailbox_bytes(num_ranks: int) -> int:
    """Two one-shot calls with their tags, and a two-shot call's parts and sums."""
    return 4 * one_shot_bytes(num_ranks) + 2 * two_shot_bytes(num_ranks)


class Mailboxes(NamedTuple):
    """All are zero at first. Calls that use them must be in one stream."""

    peers: Peers
    calls: Tensor  # [1] int64
    data: Tensor  # [R, mailbox_bytes(R)] uint8, by sender

    def is_one_shot(self, x: Tensor) -> bool:
        return x.nbytes <= one_shot_bytes(self.peers.num_ranks)


@any_dtype_op
def custom_all_reduce(x: Tensor, mailboxes: Mailboxes, terms: Tensor | None = None) -> Tensor:
    """Adds the ranks' contiguous BF16 or float32 tensors, a multiple of 16 bytes long, in rank order and in float32.

    To BF16 rows [T, D] each rank first adds its `terms` [T, n, D], and rounds once.
    """
    if terms is not None:
        x = sum((term.float() for term in terms.unbind(1)), x.float()).to(x.dtype)
    parts: list[Tensor] = [x] * mailboxes.peers.num_ranks
    dist.all_gather_object(parts, x.cpu(), mailboxes.peers.group)
    return sum((part.float() for part in parts[1:]), parts[0].float()).to(x)
