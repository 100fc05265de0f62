"""The steps of warm-up and the start-up checks are those that serving would plan for the same segments."""

import pytest
from msgspec.structs import replace

from finback.config.speculation import SpeculativeConfig
from finback.messages.plans import Capacity
from finback.scheduler.manual import ManualBatch
from support.register import register_cpu_ci, run_tests
from support.simulation import Simulation, Worker, ints, make_config, prompt

register_cpu_ci(est_time=2)

BUCKETS = {"cuda_graph_bs_decode": (2,), "cuda_graph_bs_prefill": (8, 32), "cuda_graph_bs_tail": (4, 32)}


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("drafter", [None, "dspark", "mtp"])
def test_the_segments_of_served_steps_give_their_plans_and_results(replay, drafter):
    speculation = drafter and SpeculativeConfig(drafter=drafter, num_drafts=3)
    flags = {"decoder_replay": replay, "speculation": speculation, "disable_overlap_schedule": True}
    served = Simulation(chunk=24, **flags, **BUCKETS)
    for seed, length in enumerate((150, 3, 70)):
        served.submit(prompt(seed, length), 60, prompt_from=5 if seed == 2 else None)
    served.drain()

    small = Capacity(8, 64, 16)  # so that window pages are used again
    batch, messages = ManualBatch(served.config, small, from_top=False), [client.message for client in served.clients]
    requests = dict(enumerate((batch.add(each.input_ids, each.logprob_params, each.sampling) for each in messages), 1))
    worker, reference = (Worker(served.config, size, served.clients) for size in (small, served.workers[0].capacity))
    for plan in served.plans:
        segments = list(zip(map(requests.get, ints(plan.req_indices)), ints(plan.counts), strict=True))
        own = batch.plan(segments)
        assert replace(own, pages=plan.pages, window_pages=plan.window_pages) == plan
        result = worker.run(own)
        assert result == reference.run(plan)
        num_accepted = ints(result.runs.num_accepted) if result.runs else ()
        for (request, count), accepted in zip(segments, num_accepted, strict=False):
            batch.settle(request, count - 1, accepted)
    assert {plan.decoding for plan in served.plans} == {False, True}


def test_a_first_request_gets_the_highest_indices_and_no_graph_unless_bucketed():
    batch = ManualBatch(make_config(**BUCKETS), Capacity(8, 64, 16))
    request = batch.add(prompt(0, 9))
    first, second = batch.plan([(request, 4)], bucketed=False), batch.plan([(request, 5)])
    assert (ints(first.pages), ints(first.window_pages)) == ([8, 0, 64], [8, 0, 16])
    assert (first.body_bucket, second.body_bucket) == (0, 8)


if __name__ == "__main__":
    run_tests(__file__)
