"""Engram: an n-gram memory in front of a layer, with its table on the device or in host memory.

On the devices a table is cut by rows over the whole replica: each rank looks up its own rows for every group's tokens,
and the results are summed. In host memory every rank reads the node's one copy, with no collective.
"""

import logging
from dataclasses import dataclass

from torch import Tensor

from finback.models.deepseek_v41.config import DeepseekV41Config
from finback.models.deepseek_v41.ngrams import make_hasher
from finback.models.step import Step
from finback.models.weight_loader import WeightLoader
from finback.models.weights import Stored
from finback.parallel.collectives import all_reduce, gather_together, reduce_rows, wait_for_all
from finback.parallel.groups import ALONE, Ranks
from finback.parallel.host_memory import huge_page_share, pin, shared_bytes
from finback_kernels.engram.ngrams import Hasher, engram_gather, engram_update
from finback_kernels.formats import SCALE_BLOCK, Matrix, Records
from finback_kernels.gemm.linear import linear, quantize_rows

logger = logging.getLogger(__name__)

_SCALE = 1 / 200  # of a dummy table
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


def _read_to_host(loader: WeightLoader, name: str, shape: tuple[int, int], stored: Stored) -> Tensor:
    """Each of a node's ranks fills its share of the rows."""
    node, name = loader.ranks.node, loader.prefix + name
    part = (node.share.span(shape[0]),) if node.size > 1 else ()
    if loader.device.type == "meta":
        return loader.weights.read(name, shape, stored, loader.device, part=part)
    table = shared_bytes(shape, node)
    if node.rank == 0:
        _log_pages(name, table)
    loader.weights.read_into(table[part], name, shape, stored, _SCALE, part)
    wait_for_all(node)
    return pin(table, "an Engram table", _PIN_REMEDY) if loader.device.type == "cuda" else table


def _read_to_device(loader: WeightLoader, name: str, shape: tuple[int, int], stored: Stored) -> Tensor:
    replica = loader.ranks.replica
    part = (replica.share.span(shape[0]),) if replica.size > 1 else ()
    return loader.weights.read(loader.prefix + name, shape, stored, loader.device, typical=_SCALE, part=part)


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
    def load(
        cls,
        loader: WeightLoader,
        hf_config: DeepseekV41Config,
        layer: int,
        classes: Tensor,
        on_host: bool,
        quantize: bool,
    ) -> "Engram":
        hasher = make_hasher(hf_config, layer, classes)
        n, hidden, width = hf_config.hc_mult, hf_config.hidden_size, hf_config.engram_head_dim
        query_gain, key_gain = (
            loader.float32(name, n, hidden, stored=Stored.GAIN) for name in ("q_weight", "k_weight")
        )
        num_rows = hf_config.engram_num_embeddings[hf_config.engram_layer_ids.index(layer)]
        read, holders = (_read_to_host, ALONE) if on_host else (_read_to_device, loader.ranks)
        return cls(
            hasher=hasher._replace(offsets=hasher.offsets - holders.replica.share.span(num_rows).start),
            table=Records(
                read(loader, "embed.weight", (num_rows, width), Stored.E4M3),
                read(loader, "embed.scale", (num_rows, width // SCALE_BLOCK), Stored.E8M0),
            ),
            holders=holders,
            key_values=loader.linear("wkv", (n + 1) * hidden, hasher.primes.numel() * width),
            gains=query_gain * key_gain,
            eps=hf_config.rms_norm_eps,
            quantize=quantize,
        )

    def update(self, values: Tensor, step: Step) -> Tensor:
        counts, dp = step.dp.counts, self.holders.dp
        token_ids, history = gather_together((step.token_ids[:, None], step.history), counts, dp)
        held = engram_gather(token_ids[:, 0], history, self.hasher, self.table, values.dtype)
        rows = all_reduce(reduce_rows(held, counts, dp), self.holders.attention)
        return engram_update(values, linear(quantize_rows(rows, self.quantize), self.key_values), self.gains, self.eps)
