"""Brings a worker up, from weights to graphs, and says what it holds."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import msgspec
import torch

from finback.config import Config
from finback.config.choices import ChoiceShape
from finback.config.layout import PipelineStage, RankInfo
from finback.config.memory import GIB
from finback.errors import StartupError
from finback.messages.plans import Capacity
from finback.models.family import allocate
from finback.models.model import Model
from finback.models.slots import Slots
from finback.parallel.collectives import share_integers, wait_for_all
from finback.parallel.groups import ALONE, Ranks
from finback.parallel.rendezvous import join_ranks
from finback.worker.balancer import Balancer
from finback.worker.checkpoint import open_weights
from finback.worker.determinism import DeterminismCheck, require_hopper, require_tiles
from finback.worker.device import (
    available_bytes,
    available_host_bytes,
    device_name,
    is_out_of_memory,
    measure_memory,
    measure_pages,
    open_device,
    settled_free_bytes,
    storage_bytes,
)
from finback.worker.expert_locations import read_locations
from finback.worker.graphs.buckets import capture_buckets
from finback.worker.layout import Stage
from finback.worker.memory_saver import MemorySaver
from finback.worker.precompile.start_up import precompiling
from finback.worker.providers import agree_on_libraries, providers_by_op, slow_matrices, with_working_providers
from finback.worker.runner import make_runner
from finback.worker.self_test.start_up import agree_on_providers, pass_self_test, summarize
from finback.worker.self_test.verdicts import Verdict
from finback.worker.sizing import check_host_memory, host_cache_bytes, size_pools
from finback.worker.warm_up import warm_up

logger = logging.getLogger(__name__)

STEP_KINDS = (*(f"{stage.value}_{how}" for stage in Stage for how in ("graph", "eager")), "tail_skipped")


def load_with_slots(config: Config, ranks: Ranks, memory: MemorySaver | None = None) -> tuple[Model, Slots]:
    device, quiet = open_device(config, ranks.server.rank), _is_quiet(config, ranks)
    remedy = "free the device's memory, or use a larger device, a smaller model or --dtype bfloat16"
    opening = open_weights(config, ranks.node, quiet=quiet)
    with _explaining_out_of_memory("loading the weights", remedy), opening as weights:
        with memory.allocating("weights") if memory else nullcontext():
            model, slots = allocate(config, weights, device, ranks)
        slots.fill(weights, device)
    wait_for_all(ranks.node)  # each has filled a share of any table in host memory
    return model, slots


def load_model(config: Config, ranks: Ranks = ALONE) -> Model:
    return load_with_slots(config, ranks)[0]


class Worker:
    """Loads the configured model, unless it is given one. All ranks go through start-up in lockstep."""

    def __init__(
        self, config: Config, model: Model | None = None, ranks: Ranks = ALONE, verdict: Verdict | None = None
    ) -> None:
        started = time.perf_counter()
        self.ranks = ranks
        self.device = open_device(config, ranks.server.rank)
        self.memory = MemorySaver(self.device, is_enabled=config.enable_memory_saver)
        initial_locations = read_locations(config)
        self.model, self.slots = load_with_slots(config, ranks, self.memory) if model is None else (model, Slots())
        config = with_working_providers(config, self.device)
        self._providers = providers_by_op(config, self.device)
        self._self_test, self._slow_matrices = summarize(verdict), slow_matrices(self.model)
        if config.enable_deterministic_inference:
            require_tiles(self._slow_matrices)
        self._load_seconds = time.perf_counter() - started
        self._weight_bytes = storage_bytes(self.model, self.device.type)

        remedy = "lower --mem-fraction-static, --max-total-tokens or --chunked-prefill-size"
        started = time.perf_counter()
        with _explaining_out_of_memory("allocating the cache", remedy):
            capacity = self._agree_on_capacity(config)
            with self.memory.allocating("kv_cache"):
                self.runner = make_runner(config, self.model, capacity, self.device, ranks)
        self._allocation_seconds = time.perf_counter() - started
        quiet = _is_quiet(config, ranks)
        started = time.perf_counter()
        self._kernels: dict[str, list[str]] = {}
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            with _explaining_out_of_memory("warming up", remedy):
                if ranks.megamoe_pool is not None:
                    ranks.megamoe_pool.warm_up()
                self._kernels = warm_up(self.runner, quiet=quiet)
        self._warm_up_seconds = time.perf_counter() - started
        self._eager_peak_bytes = self._peak_bytes()
        with _explaining_out_of_memory("capturing graphs", f"{remedy}, or pass --cuda-graph-max-bs-prefill"):
            self.captured = capture_buckets(self.runner, quiet=quiet, pool=self.memory.graph_pool)
        if config.enable_deterministic_inference:
            DeterminismCheck(self.runner).run()

        self.balancer = Balancer(config, self.slots.movable, ranks, self.device) if self.slots.movable else None
        if self.balancer:
            self.balancer.start(initial_locations)

        self._free_bytes = available_bytes(self.device)
        self._counters_at_start = self.model.counters()
        self.compilations = None
        if self.device.type == "cuda":
            from finback.worker.compilations import Compilations  # imports Triton

            self.compilations = Compilations()
        self._log_summary()

    @property
    def capacity(self) -> Capacity:
        return self.runner.capacity

    def state(self) -> dict[str, Any]:
        """For `/server_info`."""
        segments = {shape.stage.value: graph.num_segments for shape, graph in self.captured.graphs.items()}
        totals = self.model.counters()
        return {
            "device_name": device_name(self.device),
            "pp_rank": self.ranks.pipeline.rank,
            "kernel_providers": self._providers,
            "kernels": self._kernels,
            "slow_matrices": self._slow_matrices,
            "self_test": self._self_test,
            "step_counts": {kind: self.runner.step_counts[kind] for kind in STEP_KINDS},
            "num_images_encoded": self.runner.images.num_encoded if self.runner.images else 0,
            "num_graphs": len(self.captured.graphs),
            "graph_segments": {stage.value: segments.get(stage.value, 0) for stage in Stage},
            "load_seconds": self._load_seconds,
            "allocation_seconds": self._allocation_seconds,
            "warm_up_seconds": self._warm_up_seconds,
            "capture_seconds": self.captured.seconds,
            "graph_stages": self.captured.stages,
            "compilations_since_ready": self.compilations.count() if self.compilations else 0,
            "symmetric_memory": {
                "all_reduce": self.ranks.attention.custom_all_reduce is not None,
                "megamoe": self.ranks.megamoe_pool is not None and self.ranks.megamoe_pool.in_use,
            },
            "links": msgspec.to_builtins(self.ranks.links),
            "expert_balance": self.balancer.state() if self.balancer else None,
            "memory_usage": self._memory_usage(),
            "model_counters": {name: total - self._counters_at_start[name] for name, total in totals.items()},
        }

    def _agree_on_capacity(self, config: Config) -> Capacity:
        """The least of all ranks', since the shapes that they warm up and capture follow from it."""
        if self.device.type == "cuda":
            settled_free_bytes()
        wait_for_all(self.ranks.server)  # ranks that share a device measure it once all have loaded
        memory = measure_memory(self.device, self.ranks.per_device)
        page_bytes = measure_pages(self.model, config.page_size, ChoiceShape.of(config))
        own = size_pools(config, memory, page_bytes)
        host_bytes = available_host_bytes()  # before any rank goes on to take its tier
        offers = share_integers(msgspec.structs.astuple(own), self.ranks.server)
        capacity = Capacity(*map(min, zip(*offers, strict=True)))
        if capacity.num_host_pages:
            check_host_memory(config, host_cache_bytes(config, capacity, page_bytes), host_bytes)
        return capacity

    def _peak_bytes(self) -> int:
        """The most that torch has reserved on the GPU. It is not measured on the CPU."""
        return torch.cuda.max_memory_reserved(self.device) if self.device.type == "cuda" else 0

    def _memory_usage(self) -> dict[str, float]:
        stages = self.runner.stages
        cache_bytes = self.runner.kv_cache.nbytes
        return {
            "weight": round(self._weight_bytes / GIB, 2),
            "kvcache": round(cache_bytes / GIB, 2),
            "graph": round(self.captured.memory_bytes / GIB, 2),
            "token_capacity": self.capacity.num_pages * stages.config.page_size,
            "weight_bytes": self._weight_bytes,
            "host_weight_bytes": storage_bytes(self.model, "cpu") if self.device.type == "cuda" else 0,
            "kvcache_bytes": cache_bytes,
            "host_kvcache_bytes": self.runner.host_cache.nbytes if self.runner.host_cache else 0,
            "graph_bytes": self.captured.memory_bytes,
            "free_bytes_at_start": self._free_bytes,
            "eager_peak_bytes": self._eager_peak_bytes,
            "peak_bytes": self._peak_bytes(),
        }

    def _log_summary(self) -> None:
        usage = self._memory_usage()
        if self.ranks.replica.size > 1 and self.ranks.server.rank == 0:
            logger.info("Links: %s", self.ranks.links)
        if (config := self.runner.stages.config).pp_size > 1 and self.ranks.replica.rank == 0:
            layers = PipelineStage.of(config, self.ranks.pipeline.rank).layers
            logger.info("Pipeline stage %d has layers %d to %d", self.ranks.pipeline.rank, layers[0], layers[-1])
        logger.info("Kernels: %s", "; ".join(f"{op} by {provider}" for op, provider in self._providers.items()))
        if self._kernels and self.ranks.node.rank == 0:
            logger.info("Ops: %s", "; ".join(f"{op} by {', '.join(names)}" for op, names in self._kernels.items()))
        if num_tokens := self.capacity.num_host_pages * self.runner.stages.config.page_size:
            logger.info("Host KV cache: %.2f GiB for %d tokens", usage["host_kvcache_bytes"] / GIB, num_tokens)
        if self._slow_matrices:
            names = "; ".join(self._slow_matrices)
            logger.warning("These matrices miss the fastest layout, so a slower GEMM serves them: %s", names)
        logger.info(
            "%s: weights %.2f GiB in %.1f s; cache %.2f GiB for %d tokens; %d graphs, %.2f GiB in %.1f s",
            device_name(self.device),
            usage["weight"],
            self._load_seconds,
            usage["kvcache"],
            usage["token_capacity"],
            len(self.captured.graphs),
            usage["graph"],
            self.captured.seconds,
        )


def start_rank(config: Config, folder: str, rank: int) -> Worker:
    """The one worker of this process. It returns once all ranks have started."""
    torch.set_num_threads(max(torch.get_num_threads() // config.ranks_per_node, 1))
    device = open_device(config, rank)
    if config.enable_deterministic_inference:
        require_hopper(device)
    with precompiling(config, device):
        verdict = pass_self_test(config, rank, device)
    ranks = join_ranks(config, folder, RankInfo.of(config, rank), device)
    agree_on_libraries(ranks.server, device)
    return Worker(agree_on_providers(config, verdict, ranks.server, device), ranks=ranks, verdict=verdict)


def _is_quiet(config: Config, ranks: Ranks) -> bool:
    """One rank of a node shows progress."""
    return RankInfo.of(config, ranks.server.rank).local_rank > 0 or config.log_level.lower() not in ("debug", "info")


@contextmanager
def _explaining_out_of_memory(activity: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, StartupError) or not is_out_of_memory(error):
            raise
        raise StartupError(f"out of memory while {activity}; {remedy}") from error
