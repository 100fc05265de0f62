"""Gives the custom all-reduce and the expert exchange to our kernels where they work, and to NCCL elsewhere.

All the ranks of a server reach the same choice, and the first says so in at most one warning.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.distributed as dist

from finback.config import Config
from finback.config.layout import RankInfo
from finback.config.mega_buffer import suits_deep_gemm
from finback.errors import StartupError
from finback.parallel import fabric, link_checks
from finback.parallel.collectives import CollectiveError, share_integers
from finback.parallel.groups import Group, Ranks
from finback.parallel.links import Link, LinkError, Links
from finback.parallel.megamoe import DeepGemmTransport, MegaMoePool, SymmetricTransport
from finback.parallel.symmetric import CustomAllReduce, MegaMoe, map_mega_buffer
from finback.parallel.votes import cause_of, first_problem
from finback_kernels.gpu import cards
from finback_kernels.libraries.entries import MEGA_MOE
from finback_kernels.libraries.mega_moe import Geometry, MegaBuffer
from finback_kernels.moe.experts import Experts

logger = logging.getLogger(__name__)


def choose_links(ranks: Ranks, config: Config, attention: Group, replica: Group, device: torch.device) -> Ranks:
    """`attention` and `replica` are those groups for host tensors."""
    reduce, exchange = _ruled_out(config)
    warns_of_reduce, custom, megamoe_pool = reduce is None, None, None
    if reduce is None and (problem := _unreachable(attention, ranks.server, config)):
        reduce = Link("NCCL", problem)
    if exchange is None and (problem := _unreachable(replica, ranks.server, config)):
        exchange = Link("NCCL", problem)
    if exchange is None and (problem := _without_kernels(ranks.server, device)):
        exchange = Link("NCCL", problem)
    try:
        if reduce is None:
            with _naming_a_crash("all-reduce", "--disable-custom-all-reduce"):
                custom, reduce = _open_all_reduce(ranks, config, attention, device)
        if exchange is None:
            with _naming_a_crash("exchange", "--moe-a2a-backend none"):
                megamoe_pool, exchange = _open_exchange(ranks, config, replica, device)
    except LinkError as error:
        # Both use the same memory and flags, so neither is trusted. Nor does torch recover from a failed rendezvous.
        failure, custom = Link("NCCL", str(error), failed=True), None
        reduce = failure if reduce is None or reduce.served_by == "finback" else reduce
        exchange = exchange or failure
    if config.loopback_ranks > 1 and _has_our_all_reduce(device):
        custom = CustomAllReduce.looped_back(config.loopback_ranks, device, config.max_decode_tokens)
        reduce = Link("finback", "--loopback-ranks is given")
    links = Links(reduce, exchange)
    if ranks.server.rank == 0:
        _warn(links, warns_of_reduce, config.moe_a2a_backend == "megamoe")
    attention = replace(ranks.attention, custom_all_reduce=custom)
    return replace(ranks, attention=attention, megamoe_pool=megamoe_pool, links_at_start=links)


def _ruled_out(config: Config) -> tuple[Link | None, Link | None]:
    """The all-reduce's and the exchange's verdicts, where the launch alone decides them."""
    unfit = None
    if config.device != "cuda":
        unfit = Link("Gloo", "the ranks are on the CPU")
    elif config.dtype != "bfloat16":
        unfit = Link("NCCL", "our kernels need --dtype bfloat16")
    reduce = exchange = unfit
    if config.attn_tp_size == 1:
        reduce = Link("nothing", "an attention group has one rank")
    elif config.disable_custom_all_reduce:
        reduce = unfit or Link("NCCL", "--disable-custom-all-reduce is given")
    if config.tp_size == 1:
        exchange = Link("nothing", "one rank holds all the experts")
    elif config.moe_a2a_backend != "megamoe":
        exchange = unfit or Link("NCCL", "--moe-a2a-backend is none")
    elif config.model.family == "gqa":
        exchange = unfit or Link("NCCL", "this model has no quantised experts")
    return reduce, exchange


def _has_our_all_reduce(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    from finback_kernels import providers  # needs CUDA's bindings

    return providers.choose("custom_all_reduce", device) != providers.NCCL


def _unreachable(group: Group, server: Group, config: Config) -> str:
    """Why the GPUs of some such group cannot share symmetric memory, or ""."""
    from finback_kernels.gpu import nvrtc  # needs CUDA's bindings

    own = RankInfo.of(config, server.rank)
    nodes, gpus = zip(*share_integers([own.node, own.gpu], group), strict=True)
    beside = [gpu for node, gpu in zip(nodes, gpus, strict=True) if node == own.node and gpu != own.gpu]
    if len(set(nodes)) > 1 and (gap := fabric.gap_in(group, own.gpu)):
        problem = f"the group spans several nodes, and {gap}"
    elif not _has_our_all_reduce(torch.device("cuda", own.gpu)):
        problem = f"GPU {own.gpu} is neither Hopper nor Blackwell"
    elif apart := [gpu for gpu in beside if not nvrtc.has_native_atomics(own.gpu, gpu)]:
        problem = f"GPU {own.gpu} has no NVLink with native atomics to GPU {apart[0]}"
    else:
        problem = ""
    return first_problem(problem, _process_group(server))


def _without_kernels(server: Group, device: torch.device) -> str:
    from finback_kernels import providers  # needs CUDA's bindings

    has_none = providers.choose("exchange_experts", device) == providers.NCCL
    problem = f"its GEMM failed the self-test on rank {server.rank}" if has_none else ""
    return first_problem(problem, _process_group(server))


def _open_all_reduce(
    ranks: Ranks, config: Config, attention: Group, device: torch.device
) -> tuple[CustomAllReduce, Link]:
    group, timeout = _process_group(attention), config.watchdog_timeout
    with _on_all_or_none(ranks.server):
        custom = CustomAllReduce.create(group, device, timeout, config.max_decode_tokens)
    return custom, link_checks.check_all_reduce(custom, ranks)


def _open_exchange(ranks: Ranks, config: Config, replica: Group, device: torch.device) -> tuple[MegaMoePool, Link]:
    group, timeout = _process_group(replica), config.watchdog_timeout
    experts = link_checks.random_experts(ranks.server.rank, device)
    with _on_all_or_none(ranks.server):
        trial = MegaMoe.create(group, experts, link_checks.NUM_CHOSEN, link_checks.MAX_TOKENS, timeout)
    link = link_checks.check_exchange(SymmetricTransport(trial, experts), experts, ranks)
    buffer, deep_gemm = _try_deep_gemm(ranks, group, experts, timeout) if suits_deep_gemm(config) else (None, None)
    max_tokens = ranks.attention.share.block(config.max_step_tokens)
    return MegaMoePool(group, device, max_tokens, timeout, deep_gemm, trials=(trial, buffer)), link


def _try_deep_gemm(
    ranks: Ranks, group: dist.ProcessGroup, experts: Experts, timeout: float
) -> tuple[MegaBuffer | None, Link | None]:
    """The check's buffer if every rank has DeepGEMM's MegaMoE, and its link if it agrees with NCCL."""
    from finback_kernels import providers  # needs CUDA's bindings
    from finback_kernels.libraries.mega_moe_gpu import stop_helpers

    device = experts.down.data.device
    if not all(has for (has,) in share_integers([providers.choose("mega_moe", device) == MEGA_MOE], ranks.server)):
        return None, None
    if len({count for (count,) in share_integers([cards.card_of(device).num_sms], ranks.server)}) > 1:
        if ranks.server.rank == 0:  # each rank would wait for as many of a peer's SMs as it has itself
            logger.warning("Not using DeepGEMM's MegaMoE: the GPUs differ in their number of SMs; ours serves instead")
        return None, None
    sizes = link_checks.MAX_TOKENS, link_checks.NUM_CHOSEN, link_checks.HIDDEN_SIZE, link_checks.WIDTH
    with _on_all_or_none(ranks.server):
        buffer = map_mega_buffer(group, device, timeout, Geometry(link_checks.NUM_HELD * group.size(), *sizes))
    try:
        transport = DeepGemmTransport(buffer, link_checks.for_deep_gemm(experts))
        return buffer, link_checks.check_exchange(transport, experts, ranks)
    except LinkError as error:
        if ranks.server.rank == 0:
            logger.warning("Not using DeepGEMM's MegaMoE: %s; ours serves instead", error)
        return buffer, None
    finally:
        stop_helpers()


def _process_group(group: Group) -> dist.ProcessGroup:
    assert group.process_group is not None
    return group.process_group


@contextmanager
def _on_all_or_none(server: Group) -> Iterator[None]:
    """Raises one group's `LinkError` in all the groups."""
    problem = ""
    try:
        yield
    except LinkError as error:
        problem = str(error)
    if problem := first_problem(problem, _process_group(server)):
        raise LinkError(problem)


@contextmanager
def _naming_a_crash(name: str, flag: str) -> Iterator[None]:
    """A kernel that waits for a peer in vain traps, after which this process cannot use its GPU."""
    try:
        yield
    except (LinkError, StartupError, CollectiveError):
        raise
    except RuntimeError as error:
        raise StartupError(f"our {name} crashed in its start-up check ({cause_of(error)}); pass {flag}") from error


def _warn(links: Links, of_reduce: bool, of_exchange: bool) -> None:
    by_reason: dict[str, list[str]] = {}
    for name, link, wanted in (
        ("MegaMoE", links.exchange, of_exchange),
        ("the custom all-reduce", links.all_reduce, of_reduce),
    ):
        if wanted and link.reason:
            instead = "" if link.served_by == "nothing" else f"; {link.served_by} serves instead"
            by_reason.setdefault(link.reason + instead, []).append(name)
    if by_reason:
        logger.warning(". ".join(f"Not using {' or '.join(names)}: {why}" for why, names in by_reason.items()))
