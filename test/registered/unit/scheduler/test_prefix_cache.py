"""Which prefixes hit. The simulation checks that every hit brings the right main and window pages."""

import gc
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from finback.config.speculation import SpeculativeConfig
from finback.messages.requests import ExtraKey
from finback.scheduler.main_pool import NODES_AT_ONCE
from finback.scheduler.plain import SPARE_TOKENS
from finback.scheduler.radix import Node
from support.register import register_cpu_ci, run_tests
from support.simulation import Simulation, ints, prompt

register_cpu_ci(est_time=10)


def hit(simulation, ids, *args, **kwargs):
    return simulation.run(ids, *args, **kwargs).last.cached_tokens


@pytest.mark.parametrize("window", [0, 16, 40])
def test_a_hit_leaves_the_rows_whose_logits_are_needed(window):
    simulation = Simulation(window=window)
    ids = prompt(0, 96)
    assert hit(simulation, ids) == 0
    assert hit(simulation, ids) == 80
    assert hit(simulation, [*ids, 5]) == 96
    assert hit(simulation, ids, prompt_from=49) == 48
    assert hit(simulation, ids, prompt_from=48) == 32


def test_decoder_replay_hits_stop_at_the_floor():
    simulation = Simulation(decoder_replay=True, chunk=32)
    ids = prompt(0, 100)
    assert hit(simulation, ids) == 0
    assert [ints(plan.tail_counts) for plan in simulation.plans[:4]] == [[0], [0], [12], [4]]
    assert hit(simulation, ids) == 80
    assert hit(simulation, ids[:95]) == 64
    assert hit(simulation, ids, prompt_from=100) == 80
    assert hit(simulation, ids, prompt_from=99) == 0


@pytest.mark.parametrize("decoder_replay", [False, True])
def test_encoder_replay_rebuilds_the_window_beside_the_owner(decoder_replay):
    simulation = Simulation(window=6, page_size=2, encoder_replay=True, decoder_replay=decoder_replay)
    ids = prompt(0, 40)
    owner = simulation.submit(ids, 60)
    simulation.step()
    hits = [4, 6, 8, 10, 32]
    for length in hits:
        simulation.submit(ids[:length] + prompt(length, 7))
    simulation.send()
    admits = [(a.length, a.write_from, a.body_floor, a.tail_floor) for a in simulation.plans[-1].admits]
    assert admits == [(max(0, p - 6), p, max(0, p - 6), p + 1 if decoder_replay else max(0, p - 6)) for p in hits]
    simulation.drain()
    assert [client.last.cached_tokens for client in simulation.clients] == [0, *hits]
    assert len(owner.token_ids) == 60
    assert simulation.state()["pools"]["window"]["evictable"] == 0


def test_long_outputs_are_cached_whole_when_checkpoints_are_far_apart():
    simulation = Simulation(2, 2000, 24, window=16, page_size=4)
    assert simulation.state()["window_checkpoint_tokens"] > 2 * SPARE_TOKENS
    prompts = [prompt(seed, 8) for seed in range(2)]
    clients = [simulation.submit(ids, 1001) for ids in prompts]
    simulation.drain()
    for ids, client in zip(prompts, clients, strict=True):
        assert hit(simulation, [*ids, *client.token_ids]) == 1008


def test_salts_flushes_and_the_disabled_cache():
    simulation, ids = Simulation(), prompt(0, 40)
    assert [hit(simulation, ids, salt=salt) for salt in ("", "a", "", "a")] == [0, 0, 32, 32]
    assert simulation.scheduler.flush_cache()
    assert hit(simulation, ids) == 0
    simulation = Simulation(disable_radix_cache=True)
    assert [hit(simulation, ids), hit(simulation, ids)] == [0, 0]


@pytest.mark.parametrize(("speculation", "before"), [(None, 32), (SpeculativeConfig(drafter="mtp", num_drafts=1), 16)])
def test_equal_ids_part_where_their_extra_keys_do(speculation, before):
    """An MTP row at position 31 has read position 32."""
    simulation, ids = Simulation(window=0, speculation=speculation), prompt(0, 100)
    one, other, longer = ExtraKey(32, 50, b"one"), ExtraKey(32, 50, b"other"), ExtraKey(32, 51, b"one")
    keys = [(one,), (), (other,), (longer,), (one,), (one, ExtraKey(70, 75, b"one"))]
    assert [hit(simulation, ids, extra_keys=each) for each in keys] == [0, before, before, before, 96, 64]
    together = [simulation.submit(prompt(1, 100), extra_keys=(key,)) for key in (one, one, other)]
    simulation.drain()
    assert [client.last.cached_tokens for client in together] == [0, 96, before]


def test_eviction_is_least_recently_used_and_from_the_end():
    simulation = Simulation(window=0, pages=10)
    first, second = prompt(0, 65), prompt(1, 65)
    for ids in (first, second, first, prompt(2, 60)):
        simulation.run(ids, 1)
    assert [hit(simulation, ids, 1) for ids in (first, second)] == [64, 32]


def test_an_admission_beside_a_stream_evicts_a_little_at_each_step_and_keeps_its_hit():
    simulation, history = Simulation(window=0, pages=124, page_size=4, chunk=512), prompt(0, 40)
    for ids in (history, *(prompt(seed, 4) for seed in range(1, 113))):
        simulation.run(ids, 1)
    stream = simulation.submit([5], 7)
    simulation.step()
    long, evicted = simulation.submit(history + prompt(999, 400), 1), [simulation.state()["num_evicted_tokens"]]
    while not long.finish:
        simulation.step()
        evicted.append(simulation.state()["num_evicted_tokens"])
    assert max(after - before for before, after in pairwise(evicted)) <= 4 * (NODES_AT_ONCE + 1) < evicted[-1] / 2
    assert long.last.cached_tokens == 40 and len(stream.token_ids) == len(evicted)


def test_the_tree_has_no_node_for_each_page_and_needs_no_collector():
    """The scheduler's process runs no full collections, so whatever it dropped in a cycle would stay."""

    def num_nodes():
        return sum(type(each) is Node for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        simulation, before = Simulation(pages=64, window_pages=24, host_pages=(64, 24)), num_nodes()
        simulation.run(prompt(0, 600), 200)
        assert num_nodes() == before + 1
        for seed in range(8):
            simulation.run(prompt(seed % 3, 300 + 40 * seed), 20)
        assert simulation.scheduler.flush_cache()
        while simulation.scheduler.sweep():
            pass
        assert num_nodes() == before
        assert gc.collect() == 0
    finally:
        gc.enable()


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    simulation = Simulation()
    clients = [simulation.submit(prompt(0, 200) + prompt(seed, 20)) for seed in range(1, 6)]
    simulation.drain()
    assert [client.last.cached_tokens for client in clients] == [0, 192, 192, 192, 192]


def test_a_recomputed_prefix_is_not_charged_twice():
    simulation = Simulation(pages=16)
    simulation.run(prompt(0, 240))
    assert simulation.run(prompt(0, 240), 16, prompt_from=1).last.num_retractions == 0


@pytest.mark.parametrize("chunk", [64, 4096])
@pytest.mark.parametrize("decoder_replay", [False, True])
@pytest.mark.parametrize(("window", "page_size"), [(16, 16), (32, 16), (16, 32)])
def test_long_conversations_keep_their_hits_in_a_small_window_pool(chunk, decoder_replay, window, page_size):
    length = 64 * page_size
    shape = {"window": window, "page_size": page_size, "decoder_replay": decoder_replay}
    simulation = Simulation(pages=4 * 64, window_pages=56, chunk=chunk, **shape)
    turns = [simulation.run(prompt(seed, length + 3), 40) for seed in (0, 1)]
    for turn in turns:
        history = turn.message.prompt_ids() + turn.token_ids
        assert len(history) - hit(simulation, [*history, 1, 2]) <= page_size + window * decoder_replay

    middle = length // 2 + 5 * page_size
    spacing = simulation.state()["window_checkpoint_tokens"]
    assert spacing < middle
    assert middle - hit(simulation, prompt(0, length)[:middle] + prompt(2, 200)) < spacing
    simulation.run(prompt(3, length))
    assert hit(simulation, prompt(0, length)[:middle] + prompt(4, 200)) == middle


@pytest.mark.slow
def test_a_turn_after_a_million_tokens_in_a_full_cache_is_no_long_pause():
    script = Path(__file__).parents[4] / "benchmark/prefix_cache.py"
    command = [sys.executable, script, "--tokens", "6000000", "--hicache-ratio", "2"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    turns = re.findall(r"(?:next turn|on the host) +([\d.]+) +(\d+) tokens were cached", printed)
    assert len(turns) == 4 and all(float(pause) < 20 and int(hit) > 120_000 for pause, hit in turns), printed


if __name__ == "__main__":
    run_tests(__file__)
