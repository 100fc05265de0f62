"""What is asked of the store, and what routers are told. The simulation checks what every page holds."""

from random import Random

import msgspec
import pytest

from finback.config.flags import KvEventsFlags
from finback.config.speculation import SpeculativeConfig
from finback.config.window import Pool
from finback.messages.hashes import join_salts
from finback.messages.identity import CacheIdentity
from finback.messages.requests import ExtraKey
from finback.messages.storage import CancelRead, Found, Read
from finback.scheduler import storage
from finback.scheduler.kv_events import block_hashes
from support.register import register_cpu_ci, run_tests
from support.simulation import prompt
from support.stores import StoreSimulation
from support.subscriber import Index

register_cpu_ci(est_time=5)

LENGTH = 30 * 16
IDS = prompt(0, LENGTH + 5)
MTP = {"speculation": SpeculativeConfig(drafter="mtp", num_drafts=2)}
KINDS = [{}, {"window": 0}, {"window": 40}, {"decoder_replay": True}, {"encoder_replay": True}, MTP]


def hit(simulation, ids, **fields):
    return simulation.run(ids, 1, **fields).last.cached_tokens


def filled(**fields):
    entries = {}
    hit(StoreSimulation(entries, **fields), IDS)
    return entries


def reading(simulation):
    """Submits `IDS`, and returns once its pages have been found and not yet read."""
    client = simulation.submit(IDS, 1)
    simulation.step()
    assert isinstance(simulation.asked[0], Read)
    return client


@pytest.mark.parametrize("fields", KINDS)
def test_a_second_server_hits_as_far_as_the_first(fields):
    first = StoreSimulation(entries := {}, **fields)
    assert hit(first, IDS) == 0
    assert hit(StoreSimulation(entries, **fields), IDS) == hit(first, IDS) > LENGTH - 32
    assert hit(StoreSimulation(entries, **fields), IDS, salt="other") == 0
    assert hit(StoreSimulation(entries, **fields), IDS, extra_keys=(ExtraKey(3, 9, b"an image"),)) == 0
    assert hit(StoreSimulation(entries, "other weights", **fields), IDS) == 0


def test_an_answer_that_comes_once_the_steps_have_stopped_starts_no_copy():
    """The pools' memory may be released by then."""
    simulation = StoreSimulation(filled())
    simulation.submit(IDS, 1)
    simulation.step(answers=False)
    simulation.scheduler.retract_all()
    simulation.answer()
    assert [type(message) for message in simulation.group.storage.take_messages()] == [CancelRead]
    simulation.drain()


def test_the_place_where_prompts_part_becomes_a_hit_for_all():
    entries, shared = filled(), 15 * 16
    hits = [hit(StoreSimulation(entries), IDS[:shared] + prompt(seed, 50)) for seed in (1, 2)]
    assert 0 < hits[0] < hits[1] == shared


def test_a_missing_page_ends_the_hit_and_is_saved_again():
    entries = filled(window=0)
    del entries[list(entries)[20]]
    assert [hit(StoreSimulation(entries, window=0), IDS) for _ in range(2)] == [20 * 16, LENGTH]


def test_a_burst_reads_its_prefix_once_and_does_not_fill_the_queue():
    simulation = StoreSimulation(filled(), max_queued_requests=1)
    clients = [simulation.submit(IDS + prompt(seed, 3), 1) for seed in range(4)]
    simulation.drain()
    assert [client.last.cached_tokens for client in clients] == [LENGTH] * 4 and simulation.num_reads == 1


def test_a_small_host_tier_takes_what_fits():
    assert hit(StoreSimulation(filled(window=0), window=0, host_pages=(10, 0)), IDS) == 10 * 16


def test_a_short_gain_is_not_asked_for():
    simulation = StoreSimulation(filled(), settings={"prefetch_threshold": LENGTH + 1})
    assert hit(simulation, IDS) == simulation.state()["storage"]["num_lookups"] == 0


def test_a_stuck_store_delays_one_request_and_is_used_again_once_it_answers(monkeypatch):
    now = 0.0
    monkeypatch.setattr(storage.time, "monotonic", lambda: now)
    simulation = StoreSimulation(filled())
    waiting, short = reading(simulation), simulation.submit([1, 2, 3], 5)
    while not short.finish:
        simulation.step(answers=False)
    assert waiting.last is None
    for seed in (1, 2):
        now += 2e3
        other = simulation.submit(prompt(seed, 100), 1)
        while not (waiting.finish and other.finish):
            simulation.step(answers=False)
    assert waiting.last.cached_tokens == 0 and len(simulation.asked) == simulation.state()["storage"]["num_timeouts"]
    simulation.answer()
    simulation.drain()
    assert simulation.scheduler.flush_cache() and hit(simulation, IDS) == LENGTH


def test_a_store_that_fails_is_left_alone_for_a_while():
    simulation = StoreSimulation(filled())
    client = reading(simulation)
    simulation.group.take_found(Found(simulation.asked.pop().number, has_failed=True))
    assert hit(simulation, prompt(1, 100)) == client.last.cached_tokens == 0
    assert simulation.state()["storage"]["num_lookups"] == 1
    assert simulation.scheduler.flush_cache() and simulation.state()["host_pools"]["main"]["cached"] == 0


def test_a_read_that_began_before_a_weight_update_brings_nothing():
    simulation = StoreSimulation(entries := filled())
    client, old = reading(simulation), set(entries)
    simulation.scheduler.identity = new = CacheIdentity("second", "", "", "")
    assert simulation.scheduler.flush_cache(may_wait=True)
    simulation.answer()  # which the rank had finished before it heard of the flush
    simulation.drain()
    assert client.last.cached_tokens == 0
    assert {(identity, pool) for identity, pool, _ in set(entries) - old} == {(new.digest(), pool) for pool in Pool}


def test_no_two_pairs_of_salts_are_joined_alike():
    parts = ["", "a", "('a', '')", "('', 'a')", "\ud800", "('\\ud800', '')"]
    assert len({join_salts(salt, key).encode() for salt in parts for key in parts}) == len(parts) ** 2


def cached_blocks(node):
    return {*block_hashes(node.hashes), *(block for child in node.children.values() for block in cached_blocks(child))}


@pytest.mark.parametrize("fields", [KINDS[2], *(pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS[3:])])
def test_two_busy_servers_stay_right_and_their_events_rebuild_their_trees(fields):
    """Answers come late and out of order, entries vanish, and requests are aborted, evicted and retracted."""
    random, entries = Random(1), {}
    sizes = {"pages": 24, "host_pages": (24, 12), "kv_events": KvEventsFlags(), "max_num_reqs": 4}
    servers = [(StoreSimulation(entries, **sizes, **fields), Index()) for _ in range(2)]
    for turn in range(600):
        simulation, index = random.choice(servers)
        if random.random() < 0.2 and simulation.group.num_requests < 6:
            ids = prompt(random.randrange(4), 200)[: random.randrange(200)] + prompt(random.randrange(6), 40)
            simulation.submit(ids, random.randrange(1, 20), salt=random.choice(["", "", "salt"]))
        if simulation.clients and random.random() < 0.03:
            simulation.abort(simulation.clients[-1])
        if entries and random.random() < 0.1:
            del entries[random.choice(list(entries))]
        simulation.step(answers=False)
        if simulation.asked and random.random() < 0.5:
            simulation.answer(random.randrange(len(simulation.asked)))
        if turn % 300 == 299:
            simulation.drain()
            assert simulation.scheduler.flush_cache()
        for event in msgspec.msgpack.decode(msgspec.msgpack.encode(simulation.group.events.take())):
            index.apply(event)
        assert set(index.blocks) == cached_blocks(simulation.group._kv_cache.main.root)
    for simulation, index in servers:
        simulation.drain()
        assert index.num_removed and simulation.state()["storage"]["num_read_tokens"]
        while simulation.asked:
            simulation.answer()
        kv_cache, nodes = simulation.group._kv_cache, [simulation.group._kv_cache.main.root]
        for node in nodes:
            nodes += node.children.values()
        pools = simulation.state()["host_pools"]
        assert pools["main"]["cached"] == sum(len(node.host_pages or ()) for node in nodes)
        assert pools["window"]["cached"] == len(kv_cache.window._on_host)


if __name__ == "__main__":
    run_tests(__file__)
