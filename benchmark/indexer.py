"""Times the indexer beside DeepGEMM with sglang-kernel, and with each top-k provider: `python benchmark/indexer.py`.

Our time includes the queries' RoPE and quantiser, and ordered cache slots. The peers get FP8 queries and keys, score
every entry in all layers, and return the unordered columns of the best 2,048, their only count.
"""

from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from timing import DEVICE, OURS, Calls, Row, Table, arange, ints, normal, report
from torch import Tensor

from finback_kernels.formats import Format, Records
from finback_kernels.indexer import entries_gpu as indexer
from finback_kernels.indexer.entries import OWN_TOP_K, Candidates, Queries, Sequences, select_entries
from finback_kernels.indexer.top_k_providers import MAX_PROPOSED, PACKAGES, propose

WIDTH, NUM_BLOCKS, BLOCK_SIZE, PAGE = 128, 2048, 8, 64
CONTEXT_LIMIT = 2**20  # what a decode graph is sized for
VERIFY_ROWS = 6  # of a request, in a decode graph
PEER_ROWS = 2048  # a pass of the peers' prefill, which bounds their logits


class Layer(NamedTuple):
    ratio: int = 1
    chooses: bool | None = None  # whether it chooses the candidates or reindexes within them; None without any
    num_heads: int = 32
    count: int = 512
    format: Format = Format.Q4I


LAYERS = {
    "ratio 2": Layer(ratio=2),
    "choosing": Layer(chooses=True),
    "reindexing": Layer(chooses=False),
    "V3.2": Layer(num_heads=64, count=2048, format=Format.Q8R),
}


class Batch(NamedTuple):
    """The last `rows_each` positions of each request."""

    num_requests: int
    rows_each: int
    context: int

    @property
    def num_calls(self) -> int:
        return 8 if self.rows_each == 1 and self.num_requests * self.context <= 2**20 else 1

    def positions(self) -> Tensor:
        return arange(self.context - self.rows_each, self.context).repeat(self.num_requests)

    def page_table(self, length: int) -> Tensor:
        return torch.randperm(self.num_requests * length // PAGE, device=DEVICE).int().view(self.num_requests, -1)


def e4m3_codes(*shape: int) -> Tensor:
    """Finite, and below 2."""
    return ints(*shape, high=256, dtype=torch.uint8) & 0xBF


def selection(batch: Batch, layer: Layer, provider: str) -> partial[None]:
    positions, table, decoding = batch.positions(), batch.page_table(batch.context), batch.rows_each <= VERIFY_ROWS
    num_rows, num_keys = len(positions), table.numel() * PAGE // layer.ratio
    rows, starts = arange(num_rows) // batch.rows_each, arange(batch.num_requests + 1) * batch.rows_each
    values, weights = normal(num_rows, layer.num_heads * WIDTH), normal(num_rows, layer.num_heads).float()
    queries = Queries(values, weights, normal(num_rows, 2, 32).float(), format=layer.format)
    codes = e4m3_codes(num_keys, WIDTH) if layer.format.is_fp8 else ints(num_keys, 64, high=256, dtype=torch.uint8)
    keys = Records(codes, ints(num_keys, layer.format.num_blocks(WIDTH), low=124, high=128, dtype=torch.uint8))
    sequences = Sequences(positions, rows, starts, table, PAGE, layer.ratio, decoding)
    select = partial(select_entries, CONTEXT_LIMIT if decoding else batch.context, queries, keys, sequences)
    candidates, out = None, ints(num_rows, layer.count, high=1)
    if layer.chooses is not None:
        candidates = Candidates(ints(num_rows, NUM_BLOCKS, high=1), BLOCK_SIZE, layer.chooses)
        select(candidates._replace(choose=True), True, out)
    return partial(select, candidates, True, out, provider)


def ours(batch: Batch, layer: Layer, provider: str = OWN_TOP_K) -> Calls:
    return [selection(batch, layer, provider) for _ in range(batch.num_calls)]


def our_scores(batch: Batch, layer: Layer) -> Calls:
    return [mock.patch.object(indexer.hopper, "select", lambda *_: None)(call) for call in ours(batch, layer)]


def peer_selection(batch: Batch, layer: Layer) -> list[tuple[partial[Tensor], Tensor]]:
    """Each pass's logits and their lengths."""
    import deep_gemm

    lengths, num_keys = (batch.positions() + 1) // layer.ratio, batch.context // layer.ratio
    queries = normal(len(lengths), layer.num_heads, WIDTH).to(torch.float8_e4m3fn)
    weights = normal(len(lengths), layer.num_heads).float()
    if batch.rows_each > 1:
        keys = e4m3_codes(num_keys, WIDTH).view(torch.float8_e4m3fn), normal(num_keys).float().sigmoid()
        passes = zip(*(part.split(PEER_ROWS) for part in (queries, weights, lengths)), strict=True)
        return [(partial(deep_gemm.fp8_mqa_logits, q, keys, w, 0 * ends, ends), ends) for q, w, ends in passes]
    table, ends = batch.page_table(num_keys), lengths[:, None]
    pages = e4m3_codes(table.numel(), PAGE * (WIDTH + 4))  # a page's codes, then its float32 scales
    pages[:, PAGE * WIDTH :] = normal(len(pages), PAGE).float().sigmoid().view(torch.uint8)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(ends, PAGE, deep_gemm.get_num_sms())
    arguments = (queries[:, None], pages.view(-1, PAGE, 1, WIDTH + 4), weights, ends, table, schedule, num_keys)
    return [(partial(deep_gemm.fp8_paged_mqa_logits, *arguments), lengths)]


def peers(batch: Batch, layer: Layer) -> Calls:
    def select(passes: list[tuple[partial[Tensor], Tensor]]) -> None:
        for logits, lengths in passes:
            propose("sgl-kernel", logits(), lengths, MAX_PROPOSED)

    return [partial(select, peer_selection(batch, layer)) for _ in range(batch.num_calls)]


def row(batch: Batch, name: str) -> Row:
    layer = LAYERS[name]
    cases = {
        OURS: partial(ours, batch, layer),
        "its scores alone": partial(our_scores, batch, layer),
        "DeepGEMM + sglang-kernel": partial(peers, batch, layer),
        **{f"top-k by {provider}": partial(ours, batch, layer, provider) for provider in PACKAGES},
    }
    if batch.rows_each == VERIFY_ROWS:  # `peer_selection` knows decode rows and one request's prefill
        del cases["DeepGEMM + sglang-kernel"]
    return Row(f"{name}, {batch.num_requests} x {batch.rows_each} rows at {batch.context}", cases)


def tables() -> list[Table]:
    decodes = [Batch(num_requests, 1, context) for context in (8192, 131_072) for num_requests in (1, 64)]
    prefills = [Batch(1, 8192, context) for context in (8192, 131_072)]
    verifies = [Batch(16, VERIFY_ROWS, context) for context in (8192, 131_072)]
    return [Table("Indexer", [row(batch, name) for name in LAYERS for batch in decodes + verifies + prefills])]


if __name__ == "__main__":
    report(tables())
