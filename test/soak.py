"""Overloads a server of the tiny V4.1 model for minutes, and exits 1 if it errs, leaks or does not stop cleanly.

python test/soak.py --seconds 600
python test/soak.py --seconds 180 --device cuda --gpu-id-step 0
"""

import argparse
import asyncio
import json
import sys
import time
from random import Random
from statistics import median

import httpx
import psutil

from support.processes import assert_nothing_left, children_of
from support.server import TINY_V41, launch_server
from support.soak_clients import NUM_TOKENS, Clients, Prompt

# Each group has 8 rows and 320 tokens, and a request takes up to 200.
FLAGS = """
    --tp-size 2 --attn-dp-size 2 --moe-a2a-backend megamoe --speculative-algorithm DSPARK
    --speculative-full-verify-rows 16 --engram-config {"placement":"cpu"} --page-size 16 --context-length 1024
    --max-total-tokens 320 --mem-fraction-static 0.99 --max-running-requests 16 --max-queued-requests 6
    --chunked-prefill-size 192 --cuda-graph-bs-decode 2 4 --cuda-graph-bs-prefill 64 --cuda-graph-bs-tail 32
    --watchdog-timeout 120
""".split()  # noqa: SIM905
NUM_CLIENTS = 16
NUM_SAMPLES = 60
MIB = 2**20
# The most by which a process's median in the run's last quarter may exceed that in its second.
MAX_GROWTH = {"resident MiB": 16, "GPU MiB": 32, "descriptors": NUM_CLIENTS, "threads": 8}
STEP_KINDS = ("decode_graph", "draft_graph", "prefill_graph", "tail_graph", "prefill_eager")


def draw_prompts(count, *, screened):
    """The same on every run. About half begin like an earlier one, so that they share its pages."""
    random, prompts = Random(0), []
    if screened:
        from support.near_ties import SoloRuns  # imports torch

        solo = SoloRuns()
    while len(prompts) < count:
        ids = random.choice(prompts).ids[: random.randint(16, 80)] if prompts and random.random() < 0.5 else []
        ids += [random.randrange(2, 1000) for _ in range(random.randint(1, 64))]
        if not screened:
            prompts.append(Prompt(ids))
        elif reply := solo.run(ids, NUM_TOKENS):
            prompts.append(Prompt(ids, *reply))
    return prompts


async def group_states(http):
    return (await http.get("/server_info")).json()["internal_states"]


async def watch(http, processes, seconds):
    """Samples what each process holds. The server must be healthy throughout."""
    samples, loop = [], asyncio.get_running_loop()
    until = loop.time() + seconds
    while loop.time() < until or len(samples) < 4:
        sample = {}
        for name, process in processes.items():
            sample[name, "resident MiB"] = process.memory_info().rss / MIB
            sample[name, "descriptors"], sample[name, "threads"] = process.num_fds(), process.num_threads()
        for state in await group_states(http):
            sample[f"finback.worker {state['dp_rank']}", "GPU MiB"] = state["memory_usage"]["peak_bytes"] / MIB
        samples.append(sample)
        assert (await http.get("/health")).status_code == 200, "the server was unhealthy"
        await asyncio.sleep(seconds / NUM_SAMPLES)
    return samples


async def overload(server, processes, prompts, arguments):
    """Returns the clients, the samples, and the groups' states once the cache has been flushed."""
    limits = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=server.url, timeout=120, limits=limits, trust_env=False) as http:
        clients, until = Clients(http, prompts, Random(arguments.seed)), asyncio.get_running_loop().time()
        asking = [clients.keep_asking(until + arguments.seconds) for _ in range(NUM_CLIENTS)]
        samples, *_ = await asyncio.gather(watch(http, processes, arguments.seconds), *asking)
        assert (await http.post("/flush_cache?timeout=10")).status_code == 200, "work outlived its clients"
        return clients, samples, await group_states(http)


def levels(samples):
    """By process and measure, the medians of the second quarter and the last."""
    quarter = len(samples) // 4
    parts = samples[quarter : 2 * quarter], samples[-quarter:]
    return {key: [round(median(sample[key] for sample in part), 1) for part in parts] for key in samples[0]}


def judge(clients, samples, states):
    """Prints the figures, and returns what was wrong."""
    totals = {key: sum(state[key] for state in states) for key in ("num_retractions", "num_evicted_tokens")}
    totals |= {"accepted_drafts": sum(state["spec_num_correct_drafts"] for state in states), **clients.totals}
    totals |= {kind: states[0]["step_counts"][kind] for kind in STEP_KINDS}
    totals |= {f"verified_by_group_{state['dp_rank']}": state["spec_verify_ct"] for state in states}
    totals |= {exchange.__name__: 0 for exchange in clients.weights} | dict(clients.outcomes)
    print(f"{clients.outcomes.total()} requests on {states[0]['device_name']}:", json.dumps(totals, indent=1))
    if "equal_to_solo" in totals:
        print(f"largest difference from a solo run's logprob: {clients.worst_error:.1e}")

    failures = clients.failures + [f"the run was too short to see any {key}" for key, n in totals.items() if not n]
    for (name, measure), (early, late) in levels(samples).items():
        if late:
            print(line := f"{name}: {early:g} then {late:g} {measure}")
            failures += [line] * (late - early > MAX_GROWTH[measure])
    for state in states:
        print(line := f"group {state['dp_rank']} ends with the pools {state['pools']}")
        failures += [line] * any(pool["free"] != pool["size"] for pool in state["pools"].values())
        failures += ["kernels were compiled while serving"] * bool(state["compilations_since_ready"])
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600, help="of load, after start-up")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cpu also compares with solo runs")
    parser.add_argument("--prompts", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0, help="of the clients' choices")
    arguments, server_flags = parser.parse_known_args()

    is_exact = arguments.device == "cpu"
    prompts, started = draw_prompts(arguments.prompts, screened=is_exact), time.monotonic()
    numerics = ["--device", arguments.device, "--dtype", "float32" if is_exact else "bfloat16"]
    with launch_server(TINY_V41, *FLAGS, *numerics, *server_flags, timeout=600) as server:
        print(f"ready after {time.monotonic() - started:.0f} s", flush=True)
        children, folder = children_of(server.process)
        processes = {"tokenizer": psutil.Process(server.process.pid), **children}
        try:
            failures = judge(*asyncio.run(overload(server, processes, prompts, arguments)))
            server.process.terminate()
            failures += ["SIGTERM did not give status 0"] * bool(server.process.wait(60))
            assert_nothing_left(children, folder)
        except Exception as error:
            failures = [repr(error)]
        failures += ["the log has a traceback"] * ("Traceback" in server.log())
        if failures:
            print(server.log()[-6000:])
    print("\n".join(f"FAILED: {failure[:3000]}" for failure in failures) or "passed")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
