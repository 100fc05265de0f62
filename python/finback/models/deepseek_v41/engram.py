"""Engram: an n-gram memory in front of a layer, with its table on the device or in host memory.

On the devices a table is cut by rows over the whole replica: each rank looks up its own rows for every group's tokens,
and the results are summed. In host memory every rank reads the node's one copy, with no collective.
"""

import logging
import mmap
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.models.allocator import Allocator
from finback.models.deepseek_v41.config import DeepseekV41Config
from finback.models.deepseek_v41.ngrams import make_hasher
from finback.models.quantized import MXFP4
from finback.models.step import Step
from finback.models.weights import Encoding, Part, Stored
from finback.parallel.collectives import all_reduce, gather_together, reduce_rows, wait_for_all
from finback.parallel.groups import ALONE, Ranks
from finback.parallel.host_memory import huge_page_share, pin, shared_bytes
from finback_kernels.engram.ngrams import Hasher, engram_gather, engram_update
from finback_kernels.formats import SCALE_BLOCK, Format, Matrix, Records
from finback_kernels.gemm.linear import linear, quantize_rows

logger = logging.getLogger(__name__)

_FP8_ROWS = Encoding(Format.Q8, (1, SCALE_BLOCK))
_ENOUGH_HUGE_PAGES = 0.9
_PIN_REMEDY = """pass --engram-config '{"placement": "gpu"}'"""


def _log_pages(name: str, table: Tensor) -> None:
    share = huge_page_share(table)
    facts = f"{name}: {table.nbytes / 2**30:.1f} GiB of host memory, {share:.0%} of it on huge pages"
    if share >= _ENOUGH_HUGE_PAGES or table.nbytes < 2**30:
        logger.info("%s", facts)
    else:
        logger.warning(
            "%s, which slows start-up and may slow prefill. They need unfragmented memory, and Linux 6.1 or "
            "`advise` in /sys/kernel/mm/transparent_hugepage/shmem_enabled",
            facts,
        )


def _product(query_gain: Tensor, key_gain: Tensor) -> Tensor:
    return query_gain.float() * key_gain.float()


def _encoding(allocator: Allocator, hf_config: DeepseekV41Config, layer: int) -> Encoding:
    """The tensor decides, if there is one."""
    if stored := allocator.type_of("embed.weight"):
        return MXFP4 if stored in Stored.E2M1_PAIRS.types else _FP8_ROWS
    formats = hf_config.quantization_config
    is_listed = formats.engram_embed_layers is None or layer in formats.engram_embed_layers
    return MXFP4 if formats.engram_embed_quant == "mxfp4" and is_listed else _FP8_ROWS


def _table_on_host(allocator: Allocator, part: Part) -> Tensor:
    """Each of a node's ranks fills its share of the rows."""
    node, (num_rows, width) = allocator.ranks.node, part.shape
    rows = node.share.span(num_rows)
    if allocator.device.type == "meta":
        table = allocator.empty(num_rows, width, dtype=torch.uint8)
    else:
        table = shared_bytes((num_rows, width), node)
        if node.rank == 0:
            _log_pages(part.name, table)
    if allocator.device.type == "cuda":
        table[rows].view(-1)[:: mmap.PAGESIZE].zero_()  # or pinning would fault in every small page on one thread
        wait_for_all(node)
        pin(table, "an Engram table", _PIN_REMEDY)
    allocator.place_table(table[rows], part._replace(span=(rows,) if node.size > 1 else ()))
    return table


def _table_on_device(allocator: Allocator, part: Part) -> Tensor:
    replica = allocator.ranks.replica
    own = part._replace(span=(replica.share.span(part.shape[0]),) if replica.size > 1 else ())
    table = allocator.empty(*own.own_shape, dtype=torch.uint8)
    allocator.place_table(table, own)
    return table


@dataclass(frozen=True)
class Engram:
    hasher: Hasher  # gives rows of `table`; those outside it are another rank's
    table: Records
    holders: Ranks  # of the table's rows
    key_values: Matrix
    gains: Tensor
    eps: float
    quantize: bool

    @classmethod
    def allocate(
        cls,
        allocator: Allocator,
        hf_config: DeepseekV41Config,
        layer: int,
        classes: Tensor,
        on_host: bool,
        quantize: bool,
    ) -> "Engram":
        hasher = make_hasher(hf_config, layer, classes)
        n, hidden, width = hf_config.hc_mult, hf_config.hidden_size, hf_config.engram_head_dim
        gains = [allocator.part(name, n, hidden, stored=Stored.GAIN) for name in ("q_weight", "k_weight")]
        num_rows = hf_config.engram_num_embeddings[hf_config.engram_layer_ids.index(layer)]
        rows = allocator.encoded(_encoding(allocator, hf_config, layer)).quantized("embed", num_rows, width)
        codes, scales = rows.codes, rows.scales._replace(typical=1 / (200 if rows.encoding.format.is_fp8 else 6))
        allocate_table, holders = (_table_on_host, ALONE) if on_host else (_table_on_device, allocator.ranks)
        return cls(
            hasher=hasher._replace(offsets=hasher.offsets - holders.replica.share.span(num_rows).start),
            table=Records(allocate_table(allocator, codes), allocate_table(allocator, scales)),
            holders=holders,
            key_values=allocator.linear("wkv", (n + 1) * hidden, hasher.primes.numel() * width),
            gains=allocator.place(allocator.empty(n, hidden, dtype=torch.float32), *gains, convert=_product),
            eps=hf_config.rms_norm_eps,
            quantize=quantize,
        )

    def update(self, values: Tensor, step: Step) -> Tensor:
        counts, dp = step.dp.counts, self.holders.dp
        token_ids, history = gather_together((step.token_ids[:, None], step.history), counts, dp)
        held = engram_gather(token_ids[:, 0], history, self.hasher, self.table, values.dtype)
        rows = all_reduce(reduce_rows(held, counts, dp), self.holders.attention)
        key_values = linear(quantize_rows(rows, self.quantize), self.key_values)
        return engram_update(values, key_values, self.gains, self.eps, step.images.marks if step.images else None)
