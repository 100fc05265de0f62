"""`/v1/loads` and the older `/get_load`: each attention group's load, as SGLang's routers read it."""

import time
from datetime import UTC, datetime

from starlette.responses import PlainTextResponse, Response

from finback import __version__
from finback.config import Config
from finback.config.memory import GIB
from finback.entrypoints.replies import Json
from finback.entrypoints.serving_base import RequestContext, json_response
from finback.errors import RequestError

# By their names in `include`: their keys in a load. Those that finback has no figures for are never there.
SECTIONS = {"memory": "memory", "spec": "speculative", "disagg": "disaggregation", "queues": "queues", "lora": "lora"}
PROMETHEUS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


async def loads(context: RequestContext) -> Response:
    config, query = context.manager.config, context.http.query_params
    asked = {name.strip() for name in (query.get("include") or "all").split(",")}
    if unknown := asked - {"all", "core", *SECTIONS}:
        raise RequestError("include", f"has {min(unknown)!r}; use all, core, {', '.join(SECTIONS)}")
    if (form := query.get("format") or "json") not in ("json", "prometheus"):
        raise RequestError("format", "must be json or prometheus")
    if (dp_rank := query.get("dp_rank")) not in (None, *map(str, range(config.num_groups))):
        raise RequestError("dp_rank", f"must be from 0 to {config.num_groups - 1}")

    state = await context.manager.state_cache.at_once()
    groups = [group for group in state["internal_states"] if dp_rank in (None, str(group["dp_rank"]))]
    sections = SECTIONS.keys() if "all" in asked else asked
    entries = [
        _core(config, group)
        | {SECTIONS[name]: part for name, part in _sections(config, group).items() if name in sections}
        for group in groups
    ]
    if form == "prometheus":
        return PlainTextResponse(_as_gauges(entries), media_type=PROMETHEUS_TYPE)
    return json_response(
        {
            "timestamp": datetime.now(UTC).isoformat(),
            "version": __version__,
            "accelerator": groups[0].get("device_name"),
            "num_accelerators": config.num_ranks // config.num_groups,
            "process_start_time": state["scheduler"]["start_time"],
            "dp_rank_count": len(entries),
            "loads": entries,
        }
    )


async def get_load(context: RequestContext) -> Response:
    state = await context.manager.state_cache.at_once()
    entries = (_core(context.manager.config, group) for group in state["internal_states"])
    return json_response(
        [
            {
                "dp_rank": load["dp_rank"],
                "num_reqs": load["num_total_reqs"],
                "num_waiting_reqs": load["num_waiting_reqs"],
                "num_tokens": load["num_total_tokens"],
            }
            for load in entries
        ]
    )


def _core(config: Config, group: Json) -> Json:
    main, window = group["pools"]["main"], group["pools"]["window"]
    held, held_window = (pool["size"] - pool["free"] - pool["evictable"] for pool in (main, window))
    num_running, num_waiting = group["num_running_reqs"], group["num_waiting_reqs"]
    num_hit, num_computed = group["num_tokens"]["prefill_cache"], group["num_tokens"]["prefill_compute"]
    most = group["effective_max_running_requests_per_dp"]
    return {
        "timestamp": time.time(),
        "dp_rank": group["dp_rank"],
        "num_running_reqs": num_running,
        "num_waiting_reqs": num_waiting,
        "num_total_reqs": num_running + num_waiting,
        "num_waiting_uncached_tokens": group["num_waiting_tokens"] + group["num_unplanned_tokens"],
        "num_used_tokens": held * config.page_size,
        "num_total_tokens": held * config.page_size + group["num_waiting_tokens"],
        "max_total_num_tokens": main["size"] * config.page_size,
        "max_running_requests": most,
        "token_usage": max(held / main["size"], held_window / max(window["size"], 1)),
        "gen_throughput": group["last_gen_throughput"] if num_running else 0.0,
        "cache_hit_rate": num_hit / max(num_hit + num_computed, 1),
        "utilization": num_running / most,
        "total_prefill_uncached_tokens": num_computed,
    }


def _sections(config: Config, group: Json) -> dict[str, Json]:
    memory, num_retracted = group["memory_usage"], group["num_retracted_reqs"]
    sections: dict[str, Json] = {
        "memory": {
            "weight_gb": memory["weight_bytes"] / GIB,
            "kv_cache_gb": memory["kvcache_bytes"] / GIB,
            "graph_gb": memory["graph_bytes"] / GIB,
            "token_capacity": group["pools"]["main"]["size"] * config.page_size,
        },
        "queues": {"waiting": group["num_waiting_reqs"] - num_retracted, "retracted": num_retracted},
    }
    if config.speculation:
        sections["spec"] = {
            "accept_length": group.get("avg_spec_accept_length", 0.0),
            "accept_rate": group["spec_num_correct_drafts"] / max(group["spec_num_proposed_drafts"], 1),
        }
    if config.disaggregation_mode != "null":
        sections["disagg"] = {"mode": config.disaggregation_mode}
    return sections


def _as_gauges(entries: list[Json]) -> str:
    samples: dict[str, list[str]] = {}
    for load in entries:
        figures = {key: value for key, value in load.items() if key != "dp_rank"}
        for name, key in SECTIONS.items():
            figures |= {f"{name}_{field}": value for field, value in load.get(key, {}).items()}
        for key, value in figures.items():
            if isinstance(value, int | float):
                samples.setdefault(key, []).append(f'sglang_{key}{{dp_rank="{load["dp_rank"]}"}} {value}\n')
    return "".join(f"# TYPE sglang_{key} gauge\n{''.join(lines)}" for key, lines in samples.items())
