"""Batching, admission, retraction and aborts. The simulation checks every output and page on the way."""

import pytest

from finback.config.speculation import SpeculativeConfig
from finback.errors import StartupError
from finback.messages.plans import SegmentKind
from support.register import register_cpu_ci, run_tests
from support.simulation import POISON, Simulation, ints, prompt

register_cpu_ci(est_time=10)


@pytest.mark.parametrize("chunk", [1, 2, 5, 64])
@pytest.mark.parametrize("window", [0, 16])
def test_any_chunk_size_makes_progress(chunk, window):
    simulation = Simulation(chunk=chunk, window=window)
    clients = [simulation.submit(prompt(length, length), 20) for length in (1, 15, 16, 17, 70)]
    simulation.drain()
    assert [len(client.token_ids) for client in clients] == [20] * 5
    assert (
        any({SegmentKind.DECODE, SegmentKind.CHUNK} <= set(ints(plan.kinds)) for plan in simulation.plans)
        or chunk == 64
    )


@pytest.mark.parametrize(("disabled", "steps"), [(False, 2), (True, 1)])
def test_steps_in_flight(disabled, steps):
    simulation = Simulation(disable_overlap_schedule=disabled)
    simulation.submit(prompt(0, 5), 10)
    simulation.send()
    assert len(simulation.in_flight) == steps
    simulation.drain()
    assert len(simulation.plans) == 10


def test_only_confirmed_pages_are_shared():
    simulation = Simulation()
    first = simulation.submit(prompt(0, 60))
    simulation.send()
    simulation.abort(first)
    assert simulation.state()["pools"]["main"]["free"] == 256 - 4
    assert simulation.run(prompt(0, 60)).last.cached_tokens == 0


def test_a_request_for_no_tokens_scores_and_samples_nothing():
    simulation = Simulation(chunk=16)
    client = simulation.run(prompt(0, 40), 0, prompt_from=3)
    assert (client.token_ids, client.finish.kind, len(client.prompt_logprobs)) == ([], "length", 37)
    assert {kind for plan in simulation.plans for kind in ints(plan.kinds)} == {SegmentKind.CHUNK}


@pytest.mark.parametrize("speculation", [None, SpeculativeConfig(drafter="dspark", num_drafts=2)])
@pytest.mark.parametrize("steps", range(9))
def test_abort_in_every_state(steps, speculation):
    simulation = Simulation(max_num_reqs=2, chunk=16, speculation=speculation)
    neighbour, running, queued = (simulation.submit(prompt(seed, 40), 30) for seed in range(3))
    for _ in range(steps):
        simulation.step()
    simulation.send()
    simulation.abort(running, queued, running)
    assert running.finish.kind == queued.finish.kind == "abort"
    sent = len(simulation.plans)
    simulation.drain()
    assert neighbour.finish.kind == "length"
    assert all(len(ints(plan.req_indices)) == 1 for plan in simulation.plans[sent:])


def test_abort_of_a_retracted_request():
    simulation = Simulation(pages=8)
    older, younger = (simulation.submit(prompt(seed, 30), 90) for seed in range(2))
    while not simulation.state()["num_retractions"]:
        simulation.step()
    simulation.abort(younger)
    simulation.drain()
    assert (older.finish.kind, younger.finish.kind, younger.last.num_retractions) == ("length", "abort", 1)


def test_queue_overflow_counts_only_requests_without_a_row():
    simulation = Simulation(max_num_reqs=2, max_queued_requests=1)
    clients = [simulation.submit(prompt(0, 50)) for _ in range(5)]
    simulation.drain()
    assert [client.finish.status_code for client in clients] == [None, None, None, 503, 503]


@pytest.mark.parametrize("is_same_prompt", [True, False])
def test_samples_that_await_a_long_prefill_block_nobody(is_same_prompt):
    simulation = Simulation(max_num_reqs=4, chunk=32)
    samples = [simulation.submit([*prompt(0, 800), 7 if is_same_prompt else 7 + n]) for n in range(12)]
    short = simulation.submit(prompt(1, 5))
    salted = simulation.submit(prompt(0, 40), salt="own")
    while not (short.finish and salted.finish):
        simulation.step()
    assert not any(sample.token_ids for sample in samples)
    simulation.drain()
    assert [sample.last.cached_tokens for sample in samples] == [0] + [800] * 11


def test_a_router_that_knows_only_some_groups_is_warned_of(caplog):
    for ranks, is_warned in (([0], True), ([0, 1], False)):
        simulation = Simulation(tp_size=2, attn_dp_size=2)
        caplog.clear()
        for number in range(300):
            simulation.submit([5], dp_rank=ranks[number % len(ranks)])
        assert caplog.text.count("--enable-dp-attention") == is_warned


def test_logits_that_are_not_finite_end_one_request_and_cache_nothing():
    simulation = Simulation()
    healthy, poisoned = simulation.submit(prompt(0, 9)), simulation.submit([*prompt(1, 40), POISON])
    simulation.drain()
    assert healthy.finish.kind == "length"
    assert poisoned.finish.kind == "abort" and "not finite" in poisoned.finish.message
    assert simulation.run(prompt(1, 40)).last.cached_tokens == 0


@pytest.mark.parametrize("decoder_replay", [False, True])
def test_the_least_window_pool_serves_whatever_fits_the_main_pool(decoder_replay):
    simulation = Simulation(pages=32, window_pages=3 + decoder_replay, decoder_replay=decoder_replay)
    long = simulation.submit(prompt(0, 320))
    continuation = simulation.submit(prompt(0, 320) + prompt(1, 150), 42)
    oversized = simulation.submit(prompt(2, 513), 0)
    assert oversized.finish.status_code == 400 and "512" in oversized.finish.message
    short = simulation.submit(prompt(3, 5))
    simulation.drain()
    assert [client.finish.kind for client in (long, continuation, short)] == ["length"] * 3


def test_a_window_pool_below_one_request_is_refused():
    with pytest.raises(StartupError, match="swa-full-tokens-ratio"):
        Simulation(window_pages=2)


def test_a_large_request_is_not_starved_by_a_stream_of_small_ones():
    simulation = Simulation(pages=16)
    simulation.submit(prompt(0, 20), 10)
    large = simulation.submit(prompt(1, 250), 6)
    for seed in range(2, 30):
        simulation.submit(prompt(seed, 20), 10)
        simulation.step()
    assert large.finish
    simulation.drain()


@pytest.mark.parametrize("replays", [{}, {"decoder_replay": True}, {"encoder_replay": True}, {"window": 0}])
def test_retraction_is_bounded(replays):
    simulation = Simulation(pages=42, **replays)
    clients = [simulation.submit(prompt(seed, 30), 300, prompt_from=5 if seed % 2 else None) for seed in range(8)]
    simulation.drain()
    assert all(len(client.token_ids) == 300 for client in clients)
    retractions = [client.last.num_retractions for client in clients]
    assert retractions[0] == 0 and 0 < max(retractions) <= 3
    assert sum(retractions) == simulation.state()["num_retractions"]


def test_a_long_queue_on_a_small_pool_does_not_thrash():
    simulation = Simulation(max_num_reqs=16, pages=48)
    for seed in range(60):
        simulation.submit(prompt(seed, 30), 60 + seed * 37 % 90)
    simulation.drain()
    assert 0 < simulation.state()["num_retractions"] <= 30  # over 100 if admission leaves no headroom


@pytest.mark.parametrize("chunk", [2, 8, 64])
def test_a_long_prefill_holds_up_nobody(chunk):
    simulation = Simulation(chunk=chunk)
    stream = simulation.submit(prompt(0, 1), 2000)
    simulation.step()
    long = [simulation.submit(prompt(seed, 25 * chunk)) for seed in (1, 2)]
    simulation.step()
    short, arrival = simulation.submit(prompt(3, 10)), len(simulation.plans)
    while not all(client.finish for client in long):
        simulation.step()
    assert short.first_step - arrival <= 2 + 20 / (chunk - 1)
    assert len(stream.token_ids) == len(simulation.plans) - len(simulation.in_flight)


@pytest.mark.parametrize("chunk", [16, 64])
@pytest.mark.parametrize("spare", [0, 2, 40])
def test_a_long_prefill_that_borrows_the_window_pool_lets_a_short_prompt_in(chunk, spare):
    simulation = Simulation(chunk=chunk, window_pages=2 * 4 + spare, decoder_replay=True)
    long = simulation.submit(prompt(0, 800))
    for _ in range(4):
        simulation.step()
    simulation.send()
    short, arrival = simulation.submit(prompt(1, 10)), len(simulation.plans)
    simulation.drain()
    assert short.first_step - arrival <= 3 and short.first_step < long.first_step


def test_a_short_prompt_that_shares_a_page_with_a_stalled_prefill_does_not_wait_for_it():
    simulation = Simulation(chunk=32)
    simulation.submit(prompt(0, 1000))
    simulation.submit(prompt(1, 2000))
    short = simulation.submit(prompt(1, 16) + prompt(2, 4))
    simulation.drain()
    assert short.last.cached_tokens == 16 and short.first_step <= 4


def test_short_prompts_do_not_starve_a_long_one():
    simulation = Simulation(chunk=16, max_num_reqs=64, window_pages=400)
    long = simulation.submit(prompt(0, 160), 1)
    for seed in range(1, 22):
        simulation.submit(prompt(seed, 15), 1)
        simulation.step()
    assert long.finish


def test_buckets():
    buckets = {"cuda_graph_bs_decode": (2,), "cuda_graph_bs_prefill": (16, 48), "cuda_graph_bs_tail": (8, 16)}
    simulation = Simulation(decoder_replay=True, cuda_graph_max_seq_len_prefill=200, chunk=64, **buckets)

    def buckets_of(*lengths):
        sent = len(simulation.plans)
        for length in lengths:
            simulation.submit(prompt(len(simulation.clients), length), 2)
        simulation.drain()
        return [(plan.decode_bucket, plan.body_bucket, plan.tail_bucket) for plan in simulation.plans[sent:]]

    assert buckets_of(5) == [(0, 16, 8), (2, 0, 0)]
    assert buckets_of(17) == [(0, 48, 16), (2, 0, 0)]
    assert buckets_of(7, 7, 7) == [(0, 48, 0), (0, 0, 0)]
    assert buckets_of(132) == [(0, 0, 0), (0, 0, 16), (0, 16, 8), (2, 0, 0)]
    assert buckets_of(201)[-2:] == [(0, 0, 0), (2, 0, 0)]


if __name__ == "__main__":
    run_tests(__file__)
