"""Several attention groups: where requests go, and what the groups of a replica agree on in a step."""

import runpy
from pathlib import Path

import pytest

from support.register import register_cpu_ci, run_tests
from support.simulation import Simulation, prompt

register_cpu_ci(est_time=5)

GROUPS = {"tp_size": 2, "attn_dp_size": 2}
BUCKETS = {"cuda_graph_bs_decode": (1, 4), "cuda_graph_bs_prefill": (16, 64), "cuda_graph_bs_tail": (8, 16)}


def dp_ranks(clients):
    return [client.last.dp_rank for client in clients]


@pytest.mark.parametrize("layout", [GROUPS, {"dp_size": 2}])
@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("replay", [True, False])
def test_conversations_keep_their_group_and_a_system_prompt_attracts_no_crowd(layout, together, replay):
    simulation = Simulation(pages=512, window_pages=512, decoder_replay=replay, **layout)
    system = prompt(0, 128)
    simulation.run([*system, 1])
    histories, homes = [system] * 7, None
    for turn in range(4):
        send = simulation.submit if together else simulation.run
        clients = [send(ids + prompt(100 + 7 * turn + index, 24), 12) for index, ids in enumerate(histories)]
        simulation.drain()
        homes = homes or dp_ranks(clients)
        assert dp_ranks(clients) == homes and min(homes.count(0), homes.count(1)) >= 2
        assert turn == 0 or all(
            c.last.cached_tokens >= len(ids) - 16 for c, ids in zip(clients, histories, strict=True)
        )
        histories = [client.message.prompt_ids() + client.token_ids for client in clients]


def test_new_prompts_go_by_load_and_then_by_turn():
    simulation = Simulation(pages=512, chunk=16, **GROUPS)
    assert dp_ranks([simulation.run(prompt(seed, 20)) for seed in range(4)]) == [0, 1, 0, 1]
    long = simulation.submit(prompt(9, 3000), dp_rank=1)
    simulation.send()
    short = [simulation.submit(prompt(seed, 20)) for seed in range(10, 15)]
    for _ in range(12):
        simulation.step()
    simulation.abort(long, *short)
    assert dp_ranks(short) == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("prefix_tokens", "num_busy", "max_num_reqs", "stays"),
    [(64, 4, 16, True), (64, 5, 16, False), (2100, 5, 16, True), (64, 1, 2, True), (64, 2, 2, False)],
)
def test_a_hit_is_given_up_for_an_overloaded_group_unless_it_is_long(prefix_tokens, num_busy, max_num_reqs, stays):
    simulation = Simulation(max_num_reqs, pages=512, chunk=512, **GROUPS)
    prefix = prompt(0, prefix_tokens)
    simulation.run(prefix, dp_rank=1)
    for seed in range(num_busy):
        simulation.submit(prompt(seed + 1, 5), dp_rank=1)
    client = simulation.run([*prefix, 1, 2])
    assert (client.last.dp_rank, client.last.cached_tokens > 0) == (int(stays), stays)


def test_only_a_pinned_request_meets_a_full_queue_while_another_has_room():
    simulation = Simulation(1, max_queued_requests=1, **GROUPS)
    pinned = [simulation.submit(prompt(seed, 5), dp_rank=0) for seed in range(3)]
    free = [simulation.submit(prompt(seed, 5)) for seed in range(3, 6)]
    simulation.drain()
    assert [client.finish.status_code for client in pinned + free] == [None, None, 503] * 2


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ((8, 60), ((8, 60), (8, 16), 64, 16)),
        ((0, 8), ((0, 8), (0, 8), 16, 8)),
        ((70, 8), ((70, 8), (16, 8), 0, 16)),
        ((200, 0), ((100, 0), (0, 0), 0, 0)),
        ((200, 3), ((100, 3), (0, 3), 0, 8)),
    ],
)
def test_buckets_hold_the_largest_group(lengths, expected):
    simulation = Simulation(chunk=100, decoder_replay=True, **GROUPS, **BUCKETS)
    for dp_rank, length in enumerate(lengths):
        if length:
            simulation.submit(prompt(dp_rank, length), dp_rank=dp_rank)
    simulation.drain()
    for plan in simulation.steps[0]:
        assert (plan.group_tokens, plan.group_tail_tokens, plan.body_bucket, plan.tail_bucket) == expected
    assert all(plan.decoding and plan.decode_bucket == 1 for plan in simulation.steps[-1])


def test_one_groups_prefill_or_long_context_decides_for_all():
    simulation = Simulation(cuda_graph_max_seq_len_prefill=12, **GROUPS, **BUCKETS)
    simulation.submit(prompt(0, 4), 30, dp_rank=0)
    for expected_bucket in (16, 0):
        for _ in range(5):
            simulation.step()
        simulation.submit(prompt(1, 3), 1, dp_rank=1)
        simulation.send()
        decoder, _ = simulation.steps[-1]
        assert (decoder.group_tokens, decoder.decoding, decoder.body_bucket) == ((1, 3), False, expected_bucket)
    simulation.drain()


def test_a_replica_waits_for_its_own_groups_only():
    simulation = Simulation(dp_size=2, **GROUPS)
    held, free = simulation.submit(prompt(0, 5), 9, dp_rank=0), simulation.submit(prompt(1, 5), 9, dp_rank=3)
    for _ in range(9):
        simulation.step(0, 2, 3)
    assert (len(held.token_ids), len(free.token_ids)) == (0, 9)
    assert not simulation.scheduler.flush_cache()
    simulation.drain()


@pytest.mark.slow
def test_a_decode_step_of_8_ranks_takes_under_a_millisecond():
    benchmark = runpy.run_path(Path(__file__).parents[4] / "benchmark/scheduler.py")
    assert min(benchmark["time_scheduling"](*benchmark["make_config"](8, 128, 64, 0))) <= 1


if __name__ == "__main__":
    run_tests(__file__)
