"""Random arrivals, aborts, flushes and steps on small pools. The simulation checks pages, outputs and endings."""

import math
import sys
from collections import Counter
from functools import partial
from itertools import product
from random import Random

import hypothesis
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from msgspec.structs import replace

from finback.config.speculation import SpeculativeConfig
from finback.config.window import WindowShape
from finback.messages.hashes import PageHashes
from finback.scheduler import main_pool, plain
from finback.scheduler.group import GroupScheduler
from finback.scheduler.host_cache import CopyQueue, HostCache
from finback.scheduler.kv_cache import KVCacheManager
from finback.scheduler.window_pool import WindowPool
from support.register import register_cpu_ci, run_tests
from support.simulation import POISON, Simulation, make_config, prompt

register_cpu_ci(est_time=15)

SPECULATIONS = [
    None,
    SpeculativeConfig(drafter="dspark", num_drafts=5, full_verify_rows=7),
    SpeculativeConfig(drafter="mtp", num_drafts=3),
    None,
    SpeculativeConfig(drafter="mtp", num_drafts=1),
    SpeculativeConfig(drafter="dspark", num_drafts=2),
]


@pytest.fixture(autouse=True)
def small_instalments(monkeypatch):
    """So that admissions to these small pools are spread over steps too, and short outputs fill their rows."""
    monkeypatch.setattr(main_pool, "PAGES_AT_ONCE", 3)
    monkeypatch.setattr(plain, "SPARE_TOKENS", 3)


class Traffic(RuleBasedStateMachine):
    def __init__(self, seen):
        super().__init__()
        self.simulation, self.seen = None, seen

    @initialize(
        window=st.sampled_from([8, 4, 5, 11, 0]),
        page_size=st.sampled_from([4, 2, 8]),
        chunk=st.sampled_from([7, 1, 2, 16, 200]),
        replays=st.tuples(st.booleans(), st.sampled_from([False, False, True])),
        pool_tokens=st.sampled_from([64, 96, 400]),
        window_requests=st.sampled_from([3, 1, 2, 5, 30]),
        spare_window_pages=st.integers(0, 3),
        overlap=st.sampled_from([True, True, False]),
        caching=st.sampled_from([True, True, True, False]),
        groups=st.sampled_from([(1, 1), (1, 1), (2, 1), (3, 1), (2, 2)]),
        speculation=st.sampled_from(SPECULATIONS),
    )
    def start(
        self,
        window,
        page_size,
        chunk,
        replays,
        pool_tokens,
        window_requests,
        spare_window_pages,
        overlap,
        caching,
        groups,
        speculation,
    ):
        fields = dict(
            window=window,
            page_size=page_size,
            chunk=chunk,
            decoder_replay=replays[0] and window > 0,
            encoder_replay=replays[1] and window > 0,
            disable_overlap_schedule=not overlap,
            disable_radix_cache=not caching,
            speculation=speculation,
            tp_size=groups[0],
            attn_dp_size=groups[0],
            dp_size=groups[1],
            cuda_graph_bs_decode=(1, 4),
            cuda_graph_bs_prefill=(4, 16),
            cuda_graph_bs_tail=(2, 8),
        )
        window_pages = window_requests * WindowShape.of(make_config(**fields)).pages_per_request + spare_window_pages
        self.simulation = self.simulate(pool_tokens // page_size, window_pages, fields)

    def simulate(self, pages, window_pages, fields):
        return Simulation(5, pages, window_pages, **fields)

    @rule(
        parent=st.integers(0, 50),
        shared=st.integers(0, 70),
        fresh=st.integers(0, 25),
        max_new_tokens=st.sampled_from([30, 0, 1, 2, 9, 45]),
        prompt_from=st.none() | st.none() | st.integers(1, 40),
        salt=st.sampled_from(["", "", "", "tenant"]),
        ending=st.sampled_from(["length", "length", "length", "stop", "poison"]),
        copies=st.integers(1, 3),
    )
    def submit(self, parent, shared, fresh, max_new_tokens, prompt_from, salt, ending, copies):
        clients = self.simulation.clients
        earlier = clients[parent % len(clients)] if clients else None
        ids = [*earlier.message.prompt_ids(), *earlier.token_ids][:shared] if earlier else []
        ids += prompt(len(clients), fresh if ids else fresh + 1) + [POISON] * (ending == "poison")
        stops = tuple(range(100)) if ending == "stop" else ()
        for _ in range(copies):
            self.simulation.submit(ids, max_new_tokens, prompt_from and min(prompt_from, len(ids)), salt, stops)

    @rule(seed=st.integers(0, 1000))
    def crowd(self, seed):
        """Outputs that outgrow a small pool together, from prompts that part where a page ends."""
        random, page_size = Random(seed), self.simulation.config.page_size
        for _ in range(3 + len(self.simulation.workers)):
            self.submit(-1, page_size * random.randint(0, 2), random.randint(1, 9), 36, None, "", "length", 1)
            self.step(random.randint(0, 2), send=False)
        self.step(random.randint(0, 12), send=True)
        self.abort(random.randint(0, 5))

    @rule(count=st.sampled_from([1, 2, 3, 10, 40]), send=st.booleans())
    def step(self, count, send):
        for _ in range(count):
            self.simulation.step()
        if send:
            self.simulation.send()

    @rule(index=st.integers(0, 11))
    def one_group_answers_early(self, index):
        self.simulation.step(index % len(self.simulation.workers))

    @precondition(lambda self: self.simulation.clients)
    @rule(back=st.integers(0, 5))
    def abort(self, back):
        client = self.simulation.clients[-1 - back % len(self.simulation.clients)]
        self.note(aborts_before_a_token=not client.last, aborts_after_a_token=bool(client.last and not client.finish))
        self.simulation.abort(client)
        assert client.finish

    @rule()
    def flush(self):
        busy = self.simulation.scheduler.has_requests or bool(self.simulation.in_flight)
        assert self.simulation.scheduler.flush_cache() != busy

    def note(self, **counts):
        speculation = self.simulation.config.speculation
        self.seen.update({(speculation and speculation.drafter, event): count for event, count in counts.items()})

    def teardown(self):
        if self.simulation and not sys.exception():  # a rule's failure must not be hidden by what follows from it
            self.simulation.drain()
            self.note(hits=sum(client.last.cached_tokens > 0 for client in self.simulation.clients))
            for state in map(GroupScheduler.state, self.simulation.scheduler.groups):
                self.note(retractions=state["num_retractions"], evictions=state["num_evicted_tokens"] > 0)
                self.note(**{f"{name}_loads": pool["num_loaded"] for name, pool in state.get("host_pools", {}).items()})
            assert self.simulation.scheduler.flush_cache()
            for group in self.simulation.scheduler.groups:
                pools = [*group.state()["pools"].values(), *group.state().get("host_pools", {}).values()]
                assert all(pool["free"] == pool["size"] for pool in pools)


class TieredTraffic(Traffic):
    """With a host tier of this many times the device's pools, whose copies end as early or as late as they may."""

    def __init__(self, seen, ratio=2, speculation=None):
        super().__init__(seen)
        self.ratio, self.speculation = ratio, speculation

    def simulate(self, pages, window_pages, fields):
        fields |= {"disable_radix_cache": False, "speculation": self.speculation}
        window_pages = max(window_pages, WindowShape.of(make_config(**fields)).pages_per_request)
        host_pages = [math.ceil(count * self.ratio) for count in (pages, window_pages)]
        return Simulation(5, pages, window_pages, host_pages, **fields)

    @rule(seed=st.integers(0, 1000))
    def come_back(self, seed):
        """Conversations that push each other off the device, and go on beside a decoding request."""
        random, simulation = Random(seed), self.simulation
        turns = [simulation.submit(prompt(seed + n, random.randint(20, 40)), 2, dp_rank=0) for n in range(4)]
        self.step(random.choice([5, 30, 60]), send=False)
        simulation.submit(prompt(seed, 1), 12)
        for turn in turns:
            simulation.submit([*turn.message.prompt_ids(), *turn.token_ids, *prompt(seed, 12)], 2)
            self.step(random.randint(0, 3), send=False)
        self.abort(random.randint(0, 5))


class RankedTraffic(Traffic):
    """With priorities, on one pipeline stage or several."""

    def __init__(self, seen, pp_size):
        super().__init__(seen)
        self.pp_size = pp_size

    def simulate(self, pages, window_pages, fields):
        simulation = Simulation(3, pages, window_pages, enable_priority_scheduling=True, pp_size=self.pp_size, **fields)
        submit, random = simulation.submit, Random(pages)
        simulation.submit = lambda *given: submit(*given, priority=random.choice([None, 0, 5, 20, 40]))
        return simulation

    def teardown(self):
        super().teardown()
        for group in self.simulation.scheduler.groups if self.simulation else ():
            self.note(preemptions=group.state()["num_preemptions"])


SETTINGS = settings(
    max_examples=100,
    stateful_step_count=30,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def explore(machines, num_examples, wanted):
    """Hypothesis's examples come in clumps, so this goes on with new seeds until every wanted event has been seen."""
    seen = Counter()
    for number in range(8):
        for machine in machines:
            seeded = hypothesis.seed(number)(partial(machine, seen))
            run_state_machine_as_test(seeded, settings=settings(SETTINGS, max_examples=num_examples))
        if all(seen[event] for event in wanted):
            return
    pytest.fail(f"some of {wanted} never happened: {seen}")


@pytest.mark.parametrize("num_examples", [40, pytest.param(100, marks=pytest.mark.slow)])
def test_traffic(num_examples):
    events = ("aborts_before_a_token", "aborts_after_a_token", "hits", "retractions", "evictions")
    explore([Traffic], num_examples, list(product((None, "dspark", "mtp"), events)))


@pytest.mark.slow
def test_traffic_with_priorities():
    machines = [partial(RankedTraffic, pp_size=pp_size) for pp_size in (1, 3)]
    explore(machines, 30, list(product((None, "dspark", "mtp"), ["preemptions"])))


@pytest.mark.parametrize("num_examples", [4, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("speculation", SPECULATIONS[:3], ids=["plain", "dspark", "mtp"])
def test_traffic_with_a_host_tier(speculation, num_examples):
    machines = [partial(TieredTraffic, ratio=ratio, speculation=speculation) for ratio in (0.3, 3)]
    explore(
        machines, num_examples, list(product([speculation and speculation.drafter], ("main_loads", "window_loads")))
    )


def leak_a_page(release, kv_cache, running):
    del running.pages[running.num_cached + 1 :]
    release(kv_cache, running)


def share_across_salts(init, hashes, config, tokens, salt, *others):
    init(hashes, config, tokens, "", *others)


def hit_another_window(acquire, pool, keys):
    return [page % pool.size + 1 for page in acquire(pool, keys)]


def share_mtp_pages_whatever_follows(init, hashes, config, *arguments):
    init(hashes, config, *arguments)
    hashes._lookahead = 0


def wait_for_no_copy(plan, cache, *pages):
    return plan(cache, bytearray(), bytearray())


def load_before_storing(take, queue):
    copies = take(queue)
    loads_first = sorted(copies, key=lambda copy: -copy.direction)
    return [replace(copy, number=place.number) for copy, place in zip(loads_first, copies, strict=True)]


def end_twice(abort, group, keys, finish):
    abort(group, keys, finish)
    group._outputs += group._outputs[-1:]


def lose_a_retracted_request(retract, group):
    retract(group)
    del group._waiting[next(iter(group._waiting))]


@pytest.mark.parametrize(
    ("owner", "name", "fault", "words"),
    [
        (KVCacheManager, "release", leak_a_page, None),
        (PageHashes, "__init__", share_across_salts, "another sequence"),
        (WindowPool, "acquire", hit_another_window, "another sequence"),
        (PageHashes, "__init__", share_mtp_pages_whatever_follows, "draft position"),
        (HostCache, "plan", wait_for_no_copy, "position"),
        (CopyQueue, "take", load_before_storing, "position"),
        (GroupScheduler, "abort", end_twice, "after the end"),
        (GroupScheduler, "_retract", lose_a_retracted_request, None),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, owner, name, fault, words):
    right = vars(owner)[name]
    monkeypatch.setattr(owner, name, lambda *arguments: fault(right, *arguments))
    traffic = TieredTraffic if owner in (HostCache, CopyQueue) else Traffic
    unshrunk = settings(SETTINGS, max_examples=500, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises(AssertionError, match=words):
        run_state_machine_as_test(partial(traffic, Counter()), settings=unshrunk)


if __name__ == "__main__":
    run_tests(__file__)
