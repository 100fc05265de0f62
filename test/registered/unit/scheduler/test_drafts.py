"""Planning with a drafter. The simulation checks every page, token and score besides."""

from random import Random

import pytest

from finback.config.speculation import SpeculativeConfig
from finback.messages.requests import Finish, Generate, Logprobs, Sampling, pack_ids
from finback.scheduler.draft_policy import DraftChoice, DraftPolicy
from finback.scheduler.request import NOT_FINITE, Request
from support.register import register_cpu_ci, run_tests
from support.simulation import Simulation, ints, make_config, prompt

register_cpu_ci(est_time=5)

DSPARK = SpeculativeConfig(drafter="dspark", num_drafts=5)
MTP = SpeculativeConfig(drafter="mtp", num_drafts=3)


def accepting(num_right, speculation=DSPARK, **fields):
    simulation = Simulation(speculation=speculation, **fields)
    simulation.workers[0].num_right = lambda _: num_right
    return simulation


@pytest.mark.parametrize("num_right", range(6))
def test_every_step_gives_its_run_and_is_counted(num_right):
    simulation = accepting(num_right, cuda_graph_bs_decode=(1, 4))
    assert "avg_spec_accept_length" not in simulation.state()
    clients = [simulation.submit(prompt(seed, 6), 1 + 10 * (num_right + 1)) for seed in range(2)]
    simulation.drain()
    assert [client.accepted for client in clients] == [[num_right] * 10] * 2
    assert {(plan.decode_bucket, plan.draft_bucket) for plan in simulation.plans[1:]} == {(24, 4)}
    state = simulation.state()
    assert state["avg_spec_accept_length"] == num_right + 1
    assert (state["spec_verify_ct"], state["spec_num_correct_drafts"]) == (20, 20 * num_right)
    assert state["spec_num_tried_by_depth"] == [20 * (depth <= num_right) for depth in range(5)]
    assert state["spec_num_correct_by_depth"] == [20 * (depth < num_right) for depth in range(5)]
    assert simulation.scheduler.flush_cache()
    assert "avg_spec_accept_length" not in simulation.state() and simulation.state()["spec_verify_ct"] == 20


def test_the_next_step_is_planned_before_a_run_is_known():
    simulation = accepting(0)
    simulation.submit(prompt(0, 6), 9)
    simulation.step()
    simulation.send()
    assert [(ints(plan.counts), plan.max_context) for plan in simulation.in_flight] == [([6], 12), ([6], 18)]
    simulation.drain()
    assert len(simulation.plans) == 9


@pytest.mark.parametrize(
    ("run", "max_new_tokens", "kept", "finish", "num_accepted"),
    [
        ([1, 2, 9, 4, 5, 6], 5, 3, Finish("stop"), 3),
        ([1, 2, 9, 4, 5, 6], 3, 3, Finish("stop"), 3),
        ([1, 2, 9, 4, 5, 6], 2, 2, Finish("length"), 2),
        ([1, 2, 9], 5, 3, Finish("stop"), 2),
        ([1, 2, -1], 5, 2, NOT_FINITE, 2),
        ([1, 9, -1], 5, 2, Finish("stop"), 2),
    ],
)
def test_a_run_is_cut_at_the_first_ending(run, max_new_tokens, kept, finish, num_accepted):
    request = Request(
        Generate(0, pack_ids([7]), Sampling(max_new_tokens=max_new_tokens, stop_token_ids=(9,))), make_config()
    )
    entries = [Logprobs(token_id, [], [], []) for token_id in run]
    output = request.emit(run, entries, verified=True)
    assert (output.token_ids, output.output_logprobs) == (run[:kept], entries[:kept])
    assert (output.finish, output.num_accepted) == (finish, num_accepted)


@pytest.mark.parametrize("limits", [{"context_length": 64}, {"pages": 4}], ids=["context", "pool"])
@pytest.mark.parametrize("num_right", [0, 2, 5])
def test_drafts_stop_at_the_limit(limits, num_right):
    simulation = accepting(num_right, **limits)
    for length in range(50, 64):
        client = simulation.run(prompt(length, length), 64 - length)
        assert len(client.token_ids) == 64 - length and not client.last.num_retractions
    assert max(plan.max_context for plan in simulation.plans) == 64


def test_what_was_accepted_after_the_end_is_not_cached():
    simulation = accepting(5)
    simulation.run(prompt(0, 12), 3)
    assert simulation.state()["pools"]["main"]["evictable"] == 0
    first = simulation.run(prompt(1, 12), 5)
    assert simulation.run([*prompt(1, 12), *first.token_ids]).last.cached_tokens == 16


def test_an_mtp_page_is_shared_only_with_the_token_after_it():
    simulation, ids = Simulation(speculation=MTP), prompt(0, 33)
    simulation.run(ids)
    assert simulation.run(ids).last.cached_tokens == 32
    assert simulation.run([*ids[:32], ids[32] + 1]).last.cached_tokens == 16


@pytest.mark.parametrize("speculation", [DSPARK, MTP], ids=["dspark", "mtp"])
def test_drafts_of_any_length_follow_each_other_on_all_groups(speculation, monkeypatch):
    """Pages run short, and steps of different depths are in flight together."""
    random, depths = Random(0), range(4) if speculation is MTP else (0, 5)
    monkeypatch.setattr(DraftPolicy, "choose", lambda *_: DraftChoice(random.choice(depths), random.randrange(20)))
    simulation = Simulation(pages=20, speculation=speculation, tp_size=2, attn_dp_size=2, cuda_graph_bs_decode=(2, 8))
    clients = [simulation.submit(prompt(seed, 20), 100) for seed in range(8)]
    simulation.drain()
    assert all(len(client.token_ids) == 100 for client in clients)
    state = simulation.state()
    assert 0 < state["spec_num_verified_drafts"] < state["spec_num_proposed_drafts"] and state["num_retractions"]
    assert state["spec_num_proposed_drafts"] < 0.7 * state["spec_verify_ct"] * speculation.num_drafts


@pytest.mark.parametrize("speculation", [DSPARK, MTP], ids=["dspark", "mtp"])
def test_retraction_is_bounded_with_drafts(speculation):
    simulation = Simulation(pages=20, speculation=speculation)
    clients = [simulation.submit(prompt(seed, 20), 130) for seed in range(8)]
    simulation.drain()
    assert all(len(client.token_ids) == 130 for client in clients)
    state = simulation.state()
    assert 0 < state["num_retractions"] <= 16 and state["num_evicted_tokens"] > 0
    assert sum(state["queue_times"]["counts"]) == 8


if __name__ == "__main__":
    run_tests(__file__)
