"""Priority scheduling against simulated workers, which check every page and every output."""

import pytest

from finback.config.window import Pool
from finback.messages.requests import Room
from finback.scheduler.group import QUEUE_FULL, GroupScheduler
from finback.scheduler.priorities import DISPLACED, MAX_OVERTAKEN
from support.register import register_cpu_ci, run_tests
from support.simulation import Simulation, prompt

register_cpu_ci(est_time=1)


def ranked(max_num_reqs=1, **fields):
    return Simulation(max_num_reqs, enable_priority_scheduling=True, **fields)


def submit(simulation, priority, max_new_tokens=4, length=5, **fields):
    return simulation.submit(prompt(len(simulation.clients), length), max_new_tokens, priority=priority, **fields)


def step(simulation, count):
    for _ in range(count):
        simulation.step()


def retractions(*clients):
    return [client.last.num_retractions for client in clients]


@pytest.mark.parametrize(("is_low_first", "expected"), [(False, [5, 2, 4, 0, 3, 1]), (True, [3, 0, 2, 4, 5, 1])])
def test_admission_goes_by_priority_and_then_by_arrival(is_low_first, expected):
    simulation = ranked(schedule_low_priority_values_first=is_low_first)
    clients = [submit(simulation, priority) for priority in (0, None, 7, -(2**63), 7, 2**63 - 1)]
    simulation.drain()
    assert sorted(range(6), key=lambda index: clients[index].first_step) == expected


def test_without_the_flag_no_code_for_priorities_runs():
    assert type(Simulation().scheduler.groups[0]) is GroupScheduler


@pytest.mark.parametrize("pp_size", [1, 3])
def test_an_urgent_request_takes_the_place_of_the_least_urgent(pp_size):
    simulation = ranked(3, pp_size=pp_size)
    others = [submit(simulation, priority, 60) for priority in (0, 0, 5)]
    step(simulation, 10)
    urgent = submit(simulation, 20, 1)
    step(simulation, 2 * simulation.config.max_steps_in_flight + 1)
    assert urgent.finish
    simulation.drain()
    assert retractions(*others) == [0, 1, 0] and simulation.state()["num_preemptions"] == 1


@pytest.mark.parametrize(
    ("priority", "fields", "expected"),
    [
        (10, {}, 0),
        (11, {}, 1),
        (1, {"priority_scheduling_preemption_threshold": 0}, 1),
        (0, {"priority_scheduling_preemption_threshold": 0}, 0),
        (-11, {"schedule_low_priority_values_first": True}, 1),
        (11, {"schedule_low_priority_values_first": True}, 0),
        (1000, {"disable_priority_preemption": True}, 0),
    ],
)
def test_the_threshold(priority, fields, expected):
    simulation = ranked(**fields)
    first = submit(simulation, 0, 30)
    step(simulation, 3)
    submit(simulation, priority)
    simulation.drain()
    assert retractions(first) == [expected]


@pytest.mark.parametrize(("length", "expected"), [(20, [0, 0, 0]), (60, [0, 0, 1]), (100, [0, 1, 1]), (180, [0, 0, 0])])
def test_as_many_are_preempted_as_the_pages_need_and_none_in_vain(length, expected):
    simulation = ranked(8, pages=12, chunk=256)
    others = [submit(simulation, priority, 12, 34) for priority in (50, 1, 0)]  # three pages each
    step(simulation, 3)
    submit(simulation, 50, 2, length)
    simulation.drain()
    assert retractions(*others) == expected


def test_a_full_pool_retracts_the_least_urgent_however_old():
    simulation = ranked(2, pages=6)
    old = submit(simulation, 0, 60)
    step(simulation, 3)
    young = submit(simulation, 1, 60)
    simulation.drain()
    assert retractions(old, young) == [1, 0]


def test_an_urgent_prompt_is_prefilled_before_shorter_ones():
    simulation = ranked(4, chunk=16)
    oldest = submit(simulation, 0, 1, 600)
    simulation.step()
    shorter, urgent = submit(simulation, 0, 1, 80), submit(simulation, 5, 1, 100)
    simulation.drain()
    assert urgent.first_step < shorter.first_step < oldest.first_step


def test_a_victim_stays_out_while_the_urgent_request_waits_for_a_prefix():
    simulation = ranked(2, chunk=16)
    victim = submit(simulation, 0, 80)
    simulation.submit(prompt(9, 200), 40, priority=50)
    step(simulation, 3)
    second = simulation.submit(prompt(9, 210), 2, priority=50)
    simulation.drain()
    assert retractions(victim) == [1] and second.last.cached_tokens == 192


@pytest.mark.parametrize("length", [5, 150], ids=["short", "most of the pool"])
def test_an_endless_flood_of_urgent_requests_starves_nobody(length):
    simulation = ranked(2, pages=12)
    patient = [submit(simulation, priority, 20, length) for priority in (0, None, -5)]
    step(simulation, 3)
    urgent = []
    while not all(client.finish for client in patient):
        while sum(not client.finish for client in urgent) < 6:
            urgent.append(submit(simulation, 100, 4, 40))
        simulation.step()
        assert len(urgent) < len(patient) * 2 * MAX_OVERTAKEN
    assert len(urgent) > len(patient) * MAX_OVERTAKEN


def test_an_old_backlog_does_not_hold_up_urgent_requests():
    simulation = ranked(3)
    backlog = [submit(simulation, 0, 2000) for _ in range(8)]
    for _ in range(4 * MAX_OVERTAKEN):
        step(simulation, 2)
        urgent = submit(simulation, 100, 1)
        step(simulation, 5)
        assert urgent.finish
    simulation.abort(*backlog)
    simulation.drain()


def test_a_full_queue_turns_away_the_least_urgent_that_has_not_begun():
    simulation = ranked(max_queued_requests=2)
    preempted = submit(simulation, 0, 30)
    step(simulation, 3)
    submit(simulation, 50, 30)
    step(simulation, 5)
    clients = [submit(simulation, priority) for priority in (1, 1, 1, 2)]
    assert [client.finish for client in clients] == [None, DISPLACED, QUEUE_FULL, None]
    simulation.drain()
    assert preempted.finish.kind == "length" and retractions(preempted) == [1]


@pytest.mark.parametrize("mode", ["prefill", "decode"])
def test_a_hand_over_is_not_interrupted(mode):
    simulation = ranked(disaggregation_mode=mode)
    (group,) = simulation.scheduler.groups
    submit(simulation, 0, 0, 40, room=Room("127.0.0.1", 1, 1, 0))
    simulation.send()
    (half,) = group.take_changed_halves()
    submit(simulation, 100)
    if simulation.in_flight:
        simulation.step()
    simulation.send()
    assert not (simulation.state()["num_retractions"] or simulation.in_flight)
    if mode == "decode":  # once its pages are all there, it is a request like any other
        group.pages_to_fill(half, Pool.WINDOW, 1, 3)
        half.num_pins += 1
        group.resume(half, 0, [])
        assert group.prepare(is_awaited=False) and not simulation.state()["num_retractions"]
        group.unpin(half)
        assert group.prepare(is_awaited=False) and simulation.state()["num_preemptions"] == 1


if __name__ == "__main__":
    run_tests(__file__)
