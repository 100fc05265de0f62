"""Launches `all_reduce.cu`."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from finback_kernels.exchange.all_reduce import CHUNK_BYTES, RUN_BYTES, Mailboxes, one_shot_bytes, two_shot_bytes
from finback_kernels.gemm.tiled_gemm_structs import Peers
from finback_kernels.gpu import nvrtc
from finback_kernels.gpu.arguments import Pointer

SOURCE = "all_reduce.cu"
_RUNS_IN_BLOCK = 8  # or the nearest count that gives every owner the same


class MailboxesStruct(NamedTuple):
    """In `mailboxes.cuh`."""

    peers: Peers
    calls: Tensor
    data: Tensor
    one_shot_chunks: int
    two_shot_chunks: int

    @classmethod
    def of(cls, mailboxes: Mailboxes) -> "MailboxesStruct":
        num_ranks = mailboxes.peers.num_ranks
        return cls(
            peers=Peers.of(mailboxes.peers),
            calls=mailboxes.calls,
            data=mailboxes.data,
            one_shot_chunks=one_shot_bytes(num_ranks) // CHUNK_BYTES,
            two_shot_chunks=two_shot_bytes(num_ranks) // CHUNK_BYTES,
        )


class Problem(NamedTuple):
    """The kernel's second parameter."""

    x: Tensor
    terms: Pointer
    out: Tensor
    num_chunks: int
    row_chunks: int


def custom_all_reduce(x: Tensor, mailboxes: Mailboxes, terms: Tensor | None = None) -> Tensor:
    assert x.is_contiguous() and x.nbytes > 0 and x.nbytes % CHUNK_BYTES == 0
    num_ranks, row_bytes, out = mailboxes.peers.num_ranks, x.shape[-1] * x.itemsize, torch.empty_like(x)
    assert terms is None or (terms.is_contiguous() and x.dtype == torch.bfloat16 and row_bytes % CHUNK_BYTES == 0)
    kernel = nvrtc.load_kernel(
        SOURCE,
        "all_reduce",
        RANKS=num_ranks,
        ONE_SHOT=mailboxes.is_one_shot(x),
        BF16=x.dtype == torch.bfloat16,
        TERMS=0 if terms is None else terms.shape[1],
    )
    block_bytes = max(_RUNS_IN_BLOCK // num_ranks, 1) * num_ranks * RUN_BYTES
    num_blocks = cdiv(x.nbytes, block_bytes)
    if not mailboxes.is_one_shot(x):  # it loops over what is not in flight
        num_blocks = min(num_blocks, num_ranks * two_shot_bytes(num_ranks) // block_bytes)
    problem = Problem(
        x=x, terms=terms, out=out, num_chunks=x.nbytes // CHUNK_BYTES, row_chunks=row_bytes // CHUNK_BYTES
    )
    kernel.launch((num_blocks,), block_bytes // CHUNK_BYTES, 0, MailboxesStruct.of(mailboxes), problem)
    return out
