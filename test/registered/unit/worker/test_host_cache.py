"""The host tier with the real scheduler and real models in one process, and its copy stream by itself."""

from collections import deque
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from finback.config.window import Pool
from finback.messages.plans import Capacity, Copies, Copy, Direction
from finback.messages.requests import Generate, LogprobParams, Sampling, pack_ids
from finback.models.kv_cache import KVCache
from finback.scheduler.core import Scheduler
from finback.worker import host_cache
from finback.worker.layout import int32s
from finback.worker.worker import Worker
from support.families import FAMILIES, family_flags
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import DEVICES, tiny_config
from support.simulation import packed

register_cpu_ci(est_time=5)
register_cuda_ci(est_time=240)

CPU = torch.device("cpu")


class Server:
    def __init__(self, config):
        self.config, self.worker = config, Worker(config)
        self.scheduler, self.num_requests = Scheduler(config, self.worker.capacity), 0

    def run(self, seed, length, num_new=0):
        """Returns the hit, the bytes of its pages, and every step's result: tokens, logprobs, drafts, confidences."""
        ids = np.random.default_rng(seed).integers(3, self.config.model.vocab_size, length).tolist()
        self.num_requests += 1
        sampling = Sampling(max_new_tokens=num_new, temperature=0.0)
        self.scheduler.submit(Generate(self.num_requests, pack_ids(ids), sampling, LogprobParams(num_top=8)))
        (replica,), plans, in_flight, results = self.scheduler.replicas, [], deque(), []
        while self.scheduler.has_requests or in_flight:
            while planned := replica.plan():
                plans += planned
                in_flight.append(self.worker.runner.launch(planned[0]))
            replica.absorb(0, result := in_flight.popleft().result())
            results.append(replace(result, num_copies_done=0))
        hit = self.scheduler.take_outputs().items[0].cached_tokens
        return hit, self._read(Pool.MAIN, plans[0].pages, hit), results

    def _read(self, pool, triples, hit):
        cache, device = self.worker.runner.kv_cache, self.worker.device
        pages = [
            page for _, index, page in int32s(triples).reshape(-1, 3).tolist() if index < hit // self.config.page_size
        ]
        found = torch.empty(len(pages), cache.page_bytes(pool), dtype=torch.uint8, device=device)
        if pages:
            cache.read_pages(pool, torch.tensor(pages, device=device), found)
        return found.cpu().numpy().tobytes()


def cases():
    """A drafter's run covers its target's pages too, so only those and the family without one run unasked."""
    for name in FAMILIES:
        is_usual = "-" in name or name == "gqa"
        yield pytest.param(name, "cpu", "bfloat16", marks=() if is_usual else pytest.mark.slow)
        yield pytest.param(name, "cpu", "float32", marks=pytest.mark.slow)
        yield pytest.param(name, "cuda", "bfloat16", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("name", "device", "dtype"), list(cases()))
def test_a_host_hit_gives_the_bits_of_a_device_hit(name, device, dtype, tmp_path):
    flags = family_flags(name, tmp_path)
    size, num_pages = flags["page_size"], 2 if name.startswith("v4-") or name == "v4" else 5
    flags |= {"dtype": dtype, "max_total_tokens": num_pages * size, "enable_hierarchical_cache": True}
    flags |= {"cuda_graph_bs_decode": [1], "cuda_graph_bs_prefill": [32]} if device == "cuda" else {}
    server, length = Server(tiny_config(device, **flags)), (num_pages - 1) * size + 2
    server.run(0, length)
    on_device = server.run(0, length, 3)
    server.run(1, length)
    host = server.scheduler.groups[0].host_cache
    if device == "cuda":
        torch.cuda.synchronize()
    server.worker.runner.kv_cache.zero()
    assert server.run(0, length, 3) == on_device
    assert on_device[0] == size * host.main.counts()["num_loaded"] > 0
    assert bool(host.window.counts()["num_loaded"]) == bool(server.config.model.window)


def small_cache(device, num_pages=40):
    def declare(pools):
        return [pools.main(layer).tensor(2, width, dtype=torch.uint8) for layer, width in enumerate((3, 8, 1))]

    cache = KVCache.allocate(declare, 2, num_pages + 1, 0, device)
    return cache, host_cache.HostCache(cache, Capacity(1, num_pages, 0, num_pages), device)


def copy(number, direction, device_pages=(1,), host_pages=(1,)):
    return Copy(number, Pool.MAIN, direction, packed(device_pages), packed(host_pages))


def launch(host, copies, step=lambda: None):
    host.before_step(copies)
    step()
    return host.after_step(copies)


@pytest.mark.parametrize("device", DEVICES)
def test_scattered_pages_cross_in_pieces_of_the_staging_buffer(device, monkeypatch):
    monkeypatch.setattr(host_cache, "STAGING_BYTES", 7 * 24)
    monkeypatch.setattr(host_cache, "DMA_BYTES", 3 * 24)
    cache, host = small_cache(torch.device(device))
    before = [paged.pages.random_().clone() for paged in cache.declared]
    sources, places, targets = (np.random.default_rng(seed).permutation(40)[:30] + 1 for seed in range(3))
    copies = [copy(1, Direction.STORE, sources, places), copy(2, Direction.LOAD, targets, places)]
    pending = launch(host, Copies(copies, wait_for=2))
    for paged, expected in zip(cache.declared, before, strict=True):
        expected[targets] = expected[sources]
        assert torch.equal(paged.pages, expected)
    assert pending.num_done() == 2


def test_a_long_copy_is_spread_over_steps_until_one_waits_for_it(monkeypatch):
    monkeypatch.setattr(host_cache, "STEP_BYTES", 4 * 24)
    cache, host = small_cache(CPU)
    pages = cache.declared[1].pages.random_(1, 256)
    pages[21:] = 0
    places = range(1, 11)
    copies = [copy(1, Direction.STORE, places, places), copy(2, Direction.LOAD, range(21, 31), places)]
    done = [launch(host, Copies(copies if step == 0 else [], wait_for=0)).num_done() for step in range(4)]
    assert done == [0, 0, 1, 1] and pages[21:31].any(dim=1).tolist() == [True] * 4 + [False] * 6
    host.before_step(Copies([], wait_for=2))
    assert torch.equal(pages[21:31], pages[1:11])


def test_the_order_of_stream_operations(monkeypatch):
    """With stand-ins for CUDA's streams and events."""

    class Event:
        done = False

        def query(self):
            return self.done

    class Stream:
        def wait_stream(self, other):
            log.append((self, "waits for", other))

        wait_event = wait_stream

        def record_event(self):
            events.append(Event())
            return events[-1]

    @contextmanager
    def on(stream):
        log.append(stream)
        yield

    log, events, steps, side = [], [], Stream(), Stream()
    _, host = small_cache(CPU)
    host._stream = side
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: steps)
    pending = launch(
        host, Copies([copy(1, Direction.STORE), copy(2, Direction.LOAD)], wait_for=1), lambda: log.append("step")
    )
    assert log == [(side, "waits for", steps), side, (steps, "waits for", events[0]), "step", side]
    assert pending.num_done() == 0
    events[0].done = True
    log.clear()
    assert launch(host, Copies([], wait_for=1)).num_done() == pending.num_done() == 1 and not log
    pending = launch(host, Copies([copy(3, Direction.STORE)], wait_for=2))
    assert log == [(side, "waits for", steps), (steps, "waits for", events[1]), side]
    events[1].done = events[2].done = True
    assert pending.num_done() == 3


@pytest.mark.gpu
def test_a_load_waits_for_earlier_steps_and_its_step_for_the_load_without_the_host():
    cache, host = small_cache(torch.device("cuda"))
    pages = cache.declared[1].pages
    pages[3].fill_(1).clone()  # loading a kernel may wait for the device
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.cuda._sleep(10**9)
        pages[1].fill_(7)
        pending = launch(host, Copies([copy(1, Direction.STORE), copy(2, Direction.LOAD, [2])], wait_for=2))
        seen = pages[2].clone()
        assert pending.num_done() == 0
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert seen.eq(7).all().item() and pending.num_done() == 2


if __name__ == "__main__":
    run_tests(__file__)
