"""What the host tier keeps and when steps wait for it. The simulation checks what every page holds."""

import pytest

from finback.messages.plans import Direction
from support.register import register_cpu_ci, run_tests
from support.simulation import Simulation, ints, prompt

register_cpu_ci(est_time=3)

LENGTH = 40 * 16


def hit(simulation, ids, **fields):
    return simulation.run(ids, 1, **fields).last.cached_tokens


def tiered(host_pages=(200, 100), **fields):
    """The device holds one prompt of `LENGTH` and a little more."""
    return Simulation(pages=48, window_pages=32, host_pages=host_pages, **fields)


def host_pool(simulation, name="main"):
    return simulation.state()["host_pools"][name]


@pytest.mark.parametrize(
    "fields", [{}, {"window": 0}, {"window": 40}, {"decoder_replay": True}, {"encoder_replay": True}]
)
def test_an_evicted_prefix_hits_as_far_as_it_did_on_the_device(fields):
    simulation, ids = tiered(**fields), prompt(0, LENGTH + 5)
    _, on_device = hit(simulation, ids), hit(simulation, ids)
    for seed in (1, 2):
        hit(simulation, prompt(seed, LENGTH))
    assert hit(simulation, ids, salt="other") == 0
    assert hit(simulation, ids) == on_device == 16 * host_pool(simulation)["num_loaded"] > LENGTH - 32
    assert bool(host_pool(simulation, "window")["num_loaded"]) == (
        "encoder_replay" not in fields and fields != {"window": 0}
    )


def test_a_branch_resumes_from_a_checkpoint_on_the_host():
    simulation, middle = tiered(), LENGTH // 2 + 40
    for seed in range(3):
        hit(simulation, prompt(seed, LENGTH))
    spacing = simulation.state()["window_checkpoint_tokens"]
    assert hit(simulation, prompt(0, LENGTH)[:middle] + prompt(9, 50)) == middle // spacing * spacing > 0


def test_a_full_tier_drops_the_oldest_sequence_from_its_end_and_a_flush_drops_all():
    simulation = tiered((60, 0), window=0)
    for seed in range(3):
        hit(simulation, prompt(seed, LENGTH + 1))
    assert 0 < hit(simulation, prompt(0, LENGTH + 1)) < LENGTH
    assert simulation.scheduler.flush_cache() and host_pool(simulation)["free"] == 60
    assert [hit(simulation, prompt(seed, LENGTH + 1)) for seed in (2, 1)] == [0, 0]


def test_a_page_that_is_computed_again_replaces_the_hosts():
    """Its rounding may differ, and a later hit must give the same bits from either place."""
    simulation, ids = tiered(window=0), prompt(0, LENGTH + 1)
    worker = simulation.workers[0]

    def writes():
        assert hit(simulation, ids) == LENGTH
        request = worker.requests[simulation.plans[-1].admits[0].req_index]
        return [request.seen["main", position] for position in range(LENGTH)]

    for each in (ids, prompt(1, LENGTH), prompt(2, LENGTH)):
        hit(simulation, each)
    assert hit(simulation, ids, prompt_from=1) == 0
    on_device = writes()
    for seed in (3, 4):
        hit(simulation, prompt(seed, LENGTH))
    assert writes() == on_device


@pytest.mark.parametrize("num_groups", [1, 2])
def test_decoding_goes_on_while_a_prefix_comes_back(num_groups):
    simulation = Simulation(pages=96, host_pages=(400, 200), tp_size=num_groups, attn_dp_size=num_groups)
    for seed in range(4):
        hit(simulation, prompt(seed, LENGTH + 1), dp_rank=0)
    decoding = simulation.submit(prompt(9, 3), 60, dp_rank=num_groups - 1)
    for _ in range(4):
        simulation.step()
    stream, first = simulation.workers[0].copy_stream, len(simulation.plans)
    stream.num_reported, stream.progress = (before := stream.num_launched), min  # from here on, no copy ends
    returning = simulation.submit(prompt(0, LENGTH + 1), 1, dp_rank=0)
    for _ in range(40):
        simulation.step()
    assert len(decoding.token_ids) > 40 and not returning.last
    assert Direction.LOAD in [copy.direction for copy in simulation.plans[first].copies.copies]
    assert all(plan.copies.wait_for <= before for plan in simulation.plans[first:])
    stream.progress = max
    for _ in range(3):
        simulation.step()
    assert returning.last.cached_tokens == LENGTH and not decoding.finish


def test_an_idle_server_loads_and_prefills_in_one_step():
    simulation = tiered()
    for seed in (0, 1, 2):
        hit(simulation, prompt(seed, LENGTH + 1))
    first = len(simulation.plans)
    assert hit(simulation, prompt(0, LENGTH + 1)) == LENGTH
    (plan,) = simulation.plans[first:]
    loads = [copy for copy in plan.copies.copies if copy.direction == Direction.LOAD]
    assert [len(ints(copy.device_pages)) for copy in loads] == [1, 40] and plan.copies.wait_for == loads[-1].number


def test_pages_are_stored_ahead_of_the_decode_steps_that_evict_them():
    simulation = tiered(window=0)
    hit(simulation, prompt(0, 48 * 16 - 1))
    first = len(simulation.plans)
    simulation.run(prompt(1, 1), 30 * 16)
    storing = [plan.copies for plan in simulation.plans[first:] if plan.copies and plan.copies.copies]
    assert len(storing) == 5 and all(each.wait_for < each.copies[0].number for each in storing[1:])


def test_plans_carry_nothing_without_the_tier_or_before_an_eviction():
    off, roomy = tiered((0, 0)), Simulation(host_pages=(100, 100))
    for simulation in (off, roomy):
        for seed in range(3):
            hit(simulation, prompt(seed, LENGTH))
        assert not any(plan.copies for plan in simulation.plans)
    assert off.state()["num_evicted_tokens"] and "host_pools" not in off.state()


if __name__ == "__main__":
    run_tests(__file__)
