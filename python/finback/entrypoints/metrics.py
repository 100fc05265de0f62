"""`/metrics`, with SGLang's Prometheus names. The scheduler's figures are asked for at each scrape."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from finback.config import Config
from finback.config.layout import RankInfo, group_ranks
from finback.entrypoints.tally import Tallies
from finback.messages.histogram import BOUNDS_SECONDS
from finback.tokenizer.manager import TokenizerManager

Json = dict[str, Any]
Series = Mapping[tuple[str, ...], float]  # by the values of its labels

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
PREFIX = "sglang:"
REQUEST_COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached ones included.",
    "generation_tokens": "Output tokens.",
    "cached_tokens": "Prompt tokens served from the prefix cache.",
    "num_requests": "Sequences that have ended.",
    "num_aborted_requests": "Sequences that were aborted, abandoned or refused by the scheduler.",
}
GAUGES = {
    "num_running_reqs": "Running requests.",
    "num_queue_reqs": "Waiting requests.",
    "num_used_tokens": "Tokens of the main pool that running requests hold.",
    "max_total_num_tokens": "The main pool's size in tokens.",
    "token_usage": "The held share of the fuller pool.",
    "full_token_usage": "The held share of the main pool.",
    "swa_token_usage": "The held share of the window pool.",
    "kv_available_tokens": "Free tokens of the main pool.",
    "kv_evictable_tokens": "Cached tokens that no request holds.",
    "hicache_host_total_tokens": "The size of the host tier's main pool in tokens; 0 without one.",
    "hicache_host_used_tokens": "The tokens that it holds.",
    "cache_hit_rate": "The cached share of recent prompts' tokens.",
    "gen_throughput": "Output tokens per second; 0 when idle.",
    "num_retracted_reqs": "Retractions since start-up.",
    "spec_accept_length": "Tokens per verify step of a request, since start-up.",
    "spec_accept_rate": "The accepted share of drafts, since start-up.",
    "num_grammar_queue_reqs": "Requests that wait for their grammar to be compiled. All count for the first group.",
    "num_unique_running_routing_keys": "Routing keys of running requests.",
    "weight_memory_usage_gb": "GiB of weights on the lead rank's device.",
    "kv_cache_memory_usage_gb": "GiB of cache there.",
    "startup_available_gpu_memory_gb": "GiB that were free there after start-up.",
}
GIB = 2**30
WORKER_PHASES = {
    "load_weight": "load_seconds",
    "kv_cache_allocation": "allocation_seconds",
    "warm_up": "warm_up_seconds",
}
GRAPH_PHASES = ("prefill", "decode", "target_verify", "draft_prefill", "draft_decode", "draft_extend")
KEY_BOUNDS = (1, 2, 3, 5, 7, 10, 20, 50, 100, 200)  # of the requests that share a routing key


def render_metrics(manager: TokenizerManager, tallies: Tallies, state: Json) -> bytes:
    """`state` is the answer to `GetState`."""
    return generate_latest(_Scrape(manager, tallies, state))


@dataclass(frozen=True)
class _Scrape(Collector):
    manager: TokenizerManager
    tallies: Tallies
    state: Json

    @property
    def config(self) -> Config:
        return self.manager.config

    @property
    def state_cache(self) -> list[Json]:
        return self.state["internal_states"]

    def collect(self) -> Iterator[Metric]:
        for part in (self._http, self._processes, self._start_up, self._requests, self._groups, self._group_series):
            yield from part()

    def _http(self) -> Iterator[Metric]:
        counts, names = self.tallies.http, ["endpoint", "method"]
        yield _family(CounterMetricFamily, "http_requests", "HTTP requests begun.", names, counts("requests"))
        yield _family(GaugeMetricFamily, "http_requests_active", "Open HTTP requests.", names, counts("active"))
        names = [*names, "status_code"]
        yield _family(CounterMetricFamily, "http_responses", "HTTP requests ended.", names, counts("responses"))
        num_keys = self.tallies.num_routing_keys()
        yield GaugeMetricFamily(PREFIX + "routing_keys_active", "Routing keys of open HTTP requests.", num_keys)

    def _processes(self) -> Iterator[Metric]:
        tokenizers, scheduler = self.tallies.total("cpu_seconds"), self.state["scheduler"]["cpu_seconds"]
        seconds: Series = {("tokenizer",): tokenizers, ("scheduler",): scheduler}
        yield _family(CounterMetricFamily, "process_cpu_seconds", "CPU time.", ["component"], seconds)
        age = self.state["state_age_seconds"]
        yield GaugeMetricFamily("finback:state_age_seconds", "The age of the oldest worker's figures.", age)

    def _start_up(self) -> Iterator[Metric]:
        """The slowest group's."""
        model, names = self.config.served_model_name, ["model_name", "phase"]
        phases = {phase: max(state[key] for state in self.state_cache) for phase, key in WORKER_PHASES.items()}
        phases["scheduler_e2e"] = self.state["scheduler"]["start_up_seconds"]
        phases["tokenizer_e2e"] = self.manager.start_up_seconds
        seconds: Series = {(model, phase): value for phase, value in phases.items()}
        yield _family(GaugeMetricFamily, "startup_time_seconds", "Start-up's phases.", names, seconds)
        captures = [self._by_graph_phase(state, "seconds") for state in self.state_cache]
        seconds = {(model, phase): max(each[phase] for each in captures) for phase in GRAPH_PHASES}
        yield _family(GaugeMetricFamily, "startup_cuda_graph_time_seconds", "Capturing graphs.", names, seconds)

    def _by_graph_phase(self, state: Json, quantity: str) -> dict[str, float]:
        decode = "target_verify" if self.config.speculation else "decode"
        phases = {"prefill": "prefill", "tail": "prefill", "decode": decode, "draft": "draft_decode"}
        totals = dict.fromkeys(GRAPH_PHASES, 0.0)
        for stage, figures in state["graph_stages"].items():
            totals[phases[stage]] += figures[quantity]
        return totals

    def _requests(self) -> Iterator[Metric]:
        model = [self.config.served_model_name]
        for name, description in REQUEST_COUNTERS.items():
            counter = CounterMetricFamily(PREFIX + name, description, labels=["model_name"])
            counter.add_metric(model, self.tallies.total(name))
            yield counter
        for name, description, tally in (
            ("time_to_first_token", "From a tokenized prompt to its first token.", "first_token"),
            ("inter_token_latency", "From one output token to the next.", "between_tokens"),
            ("e2e_request_latency", "From a tokenized prompt to its last token.", "whole"),
        ):
            histogram = HistogramMetricFamily(f"{PREFIX}{name}_seconds", description, labels=["model_name"])
            _add_tally(histogram, model, self.tallies.histogram(tally))
            yield histogram

    def _groups(self) -> Iterator[Metric]:
        names = list(self._labels(0))
        gauges = {name: GaugeMetricFamily(PREFIX + name, text, labels=names) for name, text in GAUGES.items()}
        evicted = CounterMetricFamily(PREFIX + "evicted_tokens", "Tokens evicted from the prefix cache.", labels=names)
        verified = CounterMetricFamily(PREFIX + "spec_verify_calls", "Requests' verify steps.", labels=names)
        passes = CounterMetricFamily(PREFIX + "cuda_graph_passes", "Stages run, by mode.", labels=[*names, "mode"])
        queued = HistogramMetricFamily(PREFIX + "queue_time_seconds", "From arrival to admission.", labels=names)
        for state in self.state_cache:
            labels = list(self._labels(state["dp_rank"]).values())
            for name, value in self._gauges(state).items():
                gauges[name].add_metric(labels, value)
            evicted.add_metric(labels, state["num_evicted_tokens"])
            verified.add_metric(labels, state.get("spec_verify_ct", 0))
            _add_tally(queued, labels, state["queue_times"])
            for kind, count in state["step_counts"].items():
                stage, _, how = kind.partition("_")
                if suffix := {"graph": "cuda_graph", "eager": "none"}.get(how):
                    passes.add_metric([*labels, f"{stage}_{suffix}"], count)
        yield from (*gauges.values(), evicted, verified, passes, queued)

    def _group_series(self) -> Iterator[Metric]:
        """Those with further labels."""
        names = list(self._labels(0))
        groups = {tuple(self._labels(state["dp_rank"]).values()): state for state in self.state_cache}
        series: Series = {
            (*labels, mode): count for labels, state in groups.items() for mode, count in state["num_tokens"].items()
        }
        yield _family(CounterMetricFamily, "realtime_tokens", "Tokens, step by step.", [*names, "mode"], series)
        series = {
            (*labels, phase): num_bytes / GIB
            for labels, state in groups.items()
            for phase, num_bytes in self._by_graph_phase(state, "bytes").items()
        }
        yield _family(GaugeMetricFamily, "graph_memory_usage_gb", "GiB of graphs.", [*names, "phase"], series)
        for kind in ("running", "all"):
            series = {
                (*labels, *bounds): num_keys
                for labels, state in groups.items()
                for bounds, num_keys in _bin_keys(state["routing_key_counts"][kind]).items()
            }
            text = f"Routing keys, by the number of {kind} requests that have them."
            yield _family(GaugeMetricFamily, f"routing_key_{kind}_req_count", text, [*names, "gt", "le"], series)
        if self.config.expert_balancedness_report_mode in ("prometheus", "both"):
            text = "The ranks' mean load of experts over the busiest one's."
            balancedness = SummaryMetricFamily(PREFIX + "eplb_balancedness", text, labels=[*names, "forward_mode"])
            for labels, state in groups.items():
                if balance := state["expert_balance"]:
                    balancedness.add_metric([*labels, "all"], balance["num_counts"], balance["balancedness_sum"])
            yield balancedness

    def _labels(self, dp_rank: int) -> dict[str, str]:
        """Those of the group's lead rank."""
        lead = RankInfo.of(self.config, group_ranks(self.config, dp_rank)[0])
        ranks = {"tp_rank": lead.tp_rank, "pp_rank": 0, "moe_ep_rank": lead.ep_rank}
        ranks |= {"dp_rank": dp_rank} if self.config.num_groups > 1 else {}
        mode = self.config.disaggregation_mode
        labels = {"model_name": self.config.served_model_name, "engine_type": "unified" if mode == "null" else mode}
        return labels | {name: str(rank) for name, rank in ranks.items()}

    def _gauges(self, state: Json) -> dict[str, float]:
        page_size, main, window = self.config.page_size, state["pools"]["main"], state["pools"]["window"]
        main_usage, window_usage = (_held_pages(pool) / max(pool["size"], 1) for pool in (main, window))
        host = state["host_pools"]["main"] if "host_pools" in state else {"size": 0, "cached": 0}
        num_accepted, num_verify_steps = state.get("spec_num_correct_drafts", 0), state.get("spec_verify_ct", 0)
        return {
            "num_running_reqs": state["num_running_reqs"],
            "num_queue_reqs": state["num_waiting_reqs"],
            "num_used_tokens": _held_pages(main) * page_size,
            "max_total_num_tokens": main["size"] * page_size,
            "token_usage": max(main_usage, window_usage),
            "full_token_usage": main_usage,
            "swa_token_usage": window_usage,
            "kv_available_tokens": main["free"] * page_size,
            "kv_evictable_tokens": main["evictable"] * page_size,
            "hicache_host_total_tokens": host["size"] * page_size,
            "hicache_host_used_tokens": host["cached"] * page_size,
            "cache_hit_rate": self.tallies.hit_rate(state["dp_rank"]),
            "gen_throughput": state["last_gen_throughput"] if state["num_running_reqs"] else 0,
            "num_retracted_reqs": state["num_retractions"],
            "spec_accept_length": 1 + num_accepted / num_verify_steps if num_verify_steps else 0,
            "spec_accept_rate": num_accepted / (state.get("spec_num_proposed_drafts") or 1),
            "num_grammar_queue_reqs": 0 if state["dp_rank"] else self.tallies.total("num_compiling"),
            "num_unique_running_routing_keys": len(state["routing_key_counts"]["running"]),
            "weight_memory_usage_gb": state["memory_usage"]["weight_bytes"] / GIB,
            "kv_cache_memory_usage_gb": state["memory_usage"]["kvcache_bytes"] / GIB,
            "startup_available_gpu_memory_gb": state["memory_usage"]["free_bytes_at_start"] / GIB,
        }


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily], name: str, text: str, labels: list[str], series: Series
) -> Metric:
    family = kind(PREFIX + name, text, labels=labels)
    for values, value in series.items():
        family.add_metric(values, value)
    return family


def _bin_keys(request_counts: list[int]) -> dict[tuple[str, str], int]:
    bins = Counter(bisect_left(KEY_BOUNDS, count) for count in request_counts)
    return {bounds: bins[index] for index, bounds in enumerate(pairwise(("0", *map(str, KEY_BOUNDS), "+Inf")))}


def _held_pages(pool: dict[str, int]) -> int:
    return pool["size"] - pool["free"] - pool["evictable"]


def _add_tally(histogram: HistogramMetricFamily, labels: list[str], tally: Json) -> None:
    bounds = (*map(str, BOUNDS_SECONDS), "+Inf")
    histogram.add_metric(labels, list(zip(bounds, accumulate(tally["counts"]), strict=True)), tally["sum"])
