"""`/metrics` and the HTTP benchmarks, against a real scheduler with two attention groups of simulated workers."""

import asyncio
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from finback.bench import load_command, loads, serving, traffic
from finback.bench.remote import ServerError
from support import counter, parrot
from support.processes import children_of, frozen
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41, launch_server, wait_until

register_cpu_ci(est_time=10)

ROOT = Path(__file__).parents[3]
SGLANG_NAMES = {
    "gauge": """num_running_reqs num_queue_reqs num_used_tokens max_total_num_tokens token_usage full_token_usage
        swa_token_usage kv_available_tokens kv_evictable_tokens cache_hit_rate gen_throughput num_retracted_reqs
        hicache_host_total_tokens hicache_host_used_tokens
        spec_accept_length spec_accept_rate num_grammar_queue_reqs http_requests_active routing_keys_active
        num_unique_running_routing_keys routing_key_running_req_count routing_key_all_req_count weight_memory_usage_gb
        kv_cache_memory_usage_gb graph_memory_usage_gb startup_available_gpu_memory_gb startup_time_seconds
        startup_cuda_graph_time_seconds hicache_host_total_tokens hicache_host_used_tokens""",
    "counter": """prompt_tokens_total generation_tokens_total cached_tokens_total num_requests_total
        num_aborted_requests_total spec_verify_calls_total cuda_graph_passes_total evicted_tokens_total
        http_requests_total http_responses_total realtime_tokens_total process_cpu_seconds_total""",
    "histogram": """time_to_first_token_seconds inter_token_latency_seconds e2e_request_latency_seconds
        queue_time_seconds""",
}


@pytest.fixture(scope="module")
def server():
    flags = ("--enable-metrics", "--tp", 2, "--attn-dp-size", 2, "--page-size", 16, "--served-model-name", 'a "fin"')
    with launch_server(TINY_V41, *flags, command=counter.COMMAND, env=parrot.ENV) as server:
        yield server
        assert "Traceback" not in server.log()


def scrape(server):
    text = server.http.get("/metrics").raise_for_status().text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def total(samples, name, **labels):
    values = [each.value for each in samples if each.name == f"sglang:{name}" and labels.items() <= each.labels.items()]
    assert values, f"no series {name} {labels}"
    return sum(values)


def test_sglangs_names_types_and_labels(server):
    declared = re.findall(r"^# TYPE sglang:(\w+) (\w+)$", server.http.get("/metrics").text, re.MULTILINE)
    assert dict(declared) == {name: kind for kind, names in SGLANG_NAMES.items() for name in names.split()}
    documented = (ROOT / "docs/metrics.md").read_text()
    assert all(f"`{name}`" in documented for name, _ in declared)
    common = {"model_name": 'a "fin"', "engine_type": "unified", "pp_rank": "0", "moe_ep_rank": "0"}
    labels = [sample.labels for sample in scrape(server) if sample.name == "sglang:num_running_reqs"]
    assert labels == [common | {"tp_rank": rank, "dp_rank": rank} for rank in "01"]


def test_the_dashboard_asks_only_for_what_is_served(server):
    dashboard, samples = json.loads((ROOT / "docs/grafana.json").read_text()), scrape(server)
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(targets) > 12
    for target in targets:
        ((name, selected),) = re.findall(r"([\w:]+)\{(\w+)=", target["expr"])
        used = {
            selected,
            *re.findall(r"by \((\w+)\)", target["expr"]),
            *re.findall(r"{{(\w+)}}", target["legendFormat"]),
        }
        assert any(each.name == name and used - {"instance"} <= set(each.labels) for each in samples), target


def test_requests_are_counted_and_health_checks_are_not(server):
    before = scrape(server)
    assert server.http.get("/health").status_code == 200
    body = {"input_ids": list(range(200)), "sampling_params": {"max_new_tokens": 5}, "routed_dp_rank": 1}
    num_cached = [server.generate(**body)["meta_info"]["cached_tokens"] for _ in range(2)][1]
    after = scrape(server)
    expected = {
        "prompt_tokens_total": 400,
        "generation_tokens_total": 10,
        "cached_tokens_total": num_cached,
        "num_requests_total": 2,
        "num_aborted_requests_total": 0,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "e2e_request_latency_seconds_count": 2,
        "queue_time_seconds_count": 3,
        "realtime_tokens_total": 400 + 10 + 2,  # with the probe's two
    }
    assert {name: total(after, name) - total(before, name) for name in expected} == expected
    assert num_cached > 0 and total(after, "cache_hit_rate", dp_rank="1") > 0
    first, rest, whole = (
        total(after, f"{name}_seconds_sum") - total(before, f"{name}_seconds_sum")
        for name in ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
    )
    assert 10 * counter.STEP_SECONDS <= first + rest <= whole


def test_gauges_follow_a_request_that_is_abandoned(server):
    num_aborted = total(scrape(server), "num_aborted_requests_total")
    events = server.stream(input_ids=[5] * 100, sampling_params={"max_new_tokens": 3900}, routed_dp_rank=0)
    next(events)
    busy = scrape(server)
    assert [total(busy, "num_running_reqs", dp_rank=rank) for rank in "01"] == [1, 0]
    assert total(busy, "num_used_tokens") >= 100 and total(busy, "swa_token_usage") > 0
    events.close()
    wait_until(lambda: total(scrape(server), "token_usage") == 0)
    idle = scrape(server)
    assert total(idle, "num_aborted_requests_total") == num_aborted + 1 and total(idle, "gen_throughput") == 0
    assert total(idle, "kv_available_tokens") + total(idle, "kv_evictable_tokens") == total(
        idle, "max_total_num_tokens"
    )


def test_start_up_figures(server):
    samples, group = scrape(server), {"dp_rank": "1"}
    names = "weight_memory_usage_gb", "kv_cache_memory_usage_gb", "startup_available_gpu_memory_gb"
    assert [total(samples, name, **group) for name in names] == [3, 1, 2]
    assert [total(samples, "graph_memory_usage_gb", phase=phase, **group) for phase in ("prefill", "decode")] == [
        0.75,
        0,
    ]
    assert total(samples, "startup_cuda_graph_time_seconds", phase="prefill") == 5
    assert total(samples, "startup_time_seconds", phase="load_weight") == 3
    assert total(samples, "startup_time_seconds", phase="tokenizer_e2e") > 0


def test_http_requests_are_counted_under_bounded_labels(server):
    for path in ("/v1/models/a", "/v1/models/b", "/nowhere/1", "/nowhere/2"):
        assert server.http.get(path).status_code == 404
    server.http.request("BREW", "/generate")
    samples = scrape(server)
    for endpoint in ("/v1/models/{name:path}", "other"):
        assert total(samples, "http_requests_total", endpoint=endpoint, method="GET") == 2
        assert total(samples, "http_responses_total", endpoint=endpoint, status_code="404") == 2
    assert total(samples, "http_responses_total", endpoint="/generate", method="other", status_code="405") == 1
    assert total(samples, "http_requests_active", endpoint="other") == 0


def test_a_stalled_server_still_reports(server):
    children, _ = children_of(server.process)
    body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 9, "n": 20}, "routed_dp_rank": 0, "stream": True}
    keyed = server.http.stream("POST", "/generate", json=body, headers={"x-smg-routing-key": "a"})
    with frozen(children["support.counter 0"]), keyed:
        samples = scrape(server)
        assert [total(samples, name) for name in ("num_running_reqs", "num_queue_reqs")] == [16, 4]
        assert total(samples, "http_requests_active", endpoint="/generate") == 1
        assert total(samples, "routing_keys_active") == total(samples, "num_unique_running_routing_keys") == 1
        for kind in ("running", "all"):
            name = f"routing_key_{kind}_req_count"
            assert total(samples, name) == total(samples, name, gt="10", le="20") == 1
        with frozen(children["finback.scheduler"]):
            info = server.http.get("/server_info", timeout=10).json()
        assert info["internal_states"][0]["num_waiting_reqs"] == 4 and info["state_age_seconds"] > 2
    wait_until(lambda: total(scrape(server), "num_running_reqs") == 0)
    assert total(scrape(server), "routing_keys_active") == 0


def test_a_request_that_waits_for_its_grammar_is_counted(server):
    body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1, "regex": "a+"}}
    with frozen(children_of(server.process)[0]["support.counter 0"]), ThreadPoolExecutor() as pool:
        pool.submit(server.http.post, "/generate", json=body, timeout=0.5)
        wait_until(lambda: total(scrape(server), "num_grammar_queue_reqs") == 1)
    wait_until(lambda: total(scrape(server), "num_grammar_queue_reqs") == 0)


def test_health_probes_do_not_disturb_flushing_and_aborting_does_not_disturb_them(server):
    def probe():
        return {server.http.get("/health").status_code for _ in range(25)}

    with ThreadPoolExecutor() as pool:
        probes = [pool.submit(probe) for _ in range(6)]
        while not all(each.done() for each in probes):
            assert server.http.post("/flush_cache").status_code == 200
            server.http.post("/abort_request", json={"abort_all": True})
    assert [each.result() for each in probes] == [{200}] * 6


def test_a_sweep_reports_what_the_server_did(server, tmp_path, capsys):
    before = total(scrape(server), "generation_tokens_total")
    line = f"--base-url {server.url} --concurrency 1 4 --rounds 2 --input-len 40 --output-len 10 --vocab-size 500"
    assert serving.main([*line.split(), "--json", f"{tmp_path}/out.json", "--plot", f"{tmp_path}/out.svg"]) == 0
    levels = json.loads((tmp_path / "out.json").read_text())["levels"]
    assert [(level["concurrency"], level["num_requests"], level["cached_tokens"]) for level in levels] == [
        (1, 2, 0),
        (4, 8, 0),
    ]
    num_tokens = sum(level["output_tokens_per_second"] * level["seconds"] for level in levels)
    assert total(scrape(server), "generation_tokens_total") - before == round(num_tokens) + serving.WARM_UP_TOKENS
    for level in levels:
        assert level["e2e_ms"]["mean"] == pytest.approx(level["ttft_ms"]["mean"] + 9 * level["itl_ms"]["mean"])
        assert level["e2e_ms"]["median"] >= 10 * counter.STEP_SECONDS * 1e3
    assert "Time to first token" in (tmp_path / "out.svg").read_text()
    assert len(capsys.readouterr().out.splitlines()) == 4
    with pytest.raises(ServerError, match=r"answered 400.*input_ids"):
        serving.main([*line.split(), "--vocab-size", "99999"])


def test_each_kind_of_traffic_is_measured_and_leaves_the_server_idle(server, tmp_path, capsys):
    line = f"--base-url {server.url} --input-len 200 --output-len 20 --vocab-size 500 --streams 2"
    line += f" --json {tmp_path}/out.json --workloads traffic-4 burst-2 cached-99999 cached-1024 beside-1024"
    assert load_command.main(line.split()) == 1
    steady, burst, too_long, cached, beside = json.loads((tmp_path / "out.json").read_text())["workloads"].values()
    for row in (steady, burst):
        assert row["input_tokens_per_second"] / row["output_tokens_per_second"] == pytest.approx(10, rel=0.3)
    assert "answered 400" in too_long["error"] and 800 < cached["cached_tokens"] <= 1024
    assert beside["slowdown"] == pytest.approx(beside["ttft_ms"]["mean"] / beside["ttft_alone_ms"])
    assert len(capsys.readouterr().out.splitlines()) == 7
    wait_until(lambda: server.http.post("/flush_cache").status_code == 200)


def test_a_streams_gaps_are_those_that_end_within_the_measured_time():
    stream = loads.Stream(0, arrivals=[(1, 1), (2, 2), (8, 5), (9, 6), (20, 7)])
    assert stream.gaps(2, 9) == [2, 2, 2, 1]


def test_a_preset_that_cannot_start_gives_the_cause():
    with pytest.raises(ServerError, match=r"did not start.*--page-size"):
        load_command.main(["--preset", "v41-slice", "--page-sise", "16"])


def test_the_tokens_of_one_event_share_its_time_and_a_short_reply_is_an_error(monkeypatch):
    class Speculating:
        async def stream(self, path, body):
            for count in (1, 1, 4, 5):
                yield {"meta_info": {"completion_tokens": count, "spec_verify_ct": 2}}

    ticks = iter([0, 1, 2, 7, 8] * 2)
    monkeypatch.setattr(traffic.time, "perf_counter", lambda: next(ticks))
    assert asyncio.run(traffic.trace_request(Speculating(), 5, [1])) == traffic.Trace(1, [2, 2, 2, 1], 8, 5, 0, 2)
    with pytest.raises(ServerError, match="after 5 of its 6 tokens"):
        asyncio.run(traffic.trace_request(Speculating(), 6, [1]))


@pytest.mark.slow
def test_the_tokenizer_process_streams_20000_tokens_a_second():
    subprocess.run([sys.executable, ROOT / "benchmark/tokenizer.py"], check=True)


if __name__ == "__main__":
    run_tests(__file__)
